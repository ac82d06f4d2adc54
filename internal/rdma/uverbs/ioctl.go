package uverbs

import (
	"encoding/binary"
	"fmt"
	"math"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

const (
	rdmaVerbsIoctl = 0xc0181b01
	attrMandatory  = 1
	maxAttrs       = 16
)

// Attr is one argument of a method.
type Attr struct {
	wire   abi.Attr
	buf    []byte  // what wire.Data is to point to
	result *uint32 // where a new handle or descriptor goes
}

func newAttr(id, length uint16, data uint64) Attr {
	return Attr{wire: abi.Attr{AttrID: id, Len: length, Flags: attrMandatory, Data: data}}
}

// In passes bytes to the kernel.
func In(id uint16, b []byte) Attr {
	if len(b) > 8 {
		return Out(id, b) // both are passed by address
	}
	var inline [8]byte
	copy(inline[:], b)
	return newAttr(id, uint16(len(b)), binary.NativeEndian.Uint64(inline[:]))
}

// Out passes a buffer for the kernel to fill.
func Out(id uint16, b []byte) Attr {
	a := newAttr(id, uint16(len(b)), 0)
	a.buf = b
	return a
}

// Uint32 passes a 4-byte input, or flags.
func Uint32(id uint16, v uint32) Attr { return In(id, abi.Bytes(&v)) }

// Uint64 passes an 8-byte input, or what the kernel calls a constant.
func Uint64(id uint16, v uint64) Attr { return newAttr(id, 8, v) }

// Handle passes an existing object's handle or descriptor.
func Handle(id uint16, handle uint32) Attr { return newAttr(id, 0, uint64(handle)) }

// New receives the handle or descriptor of the object that the method creates.
func New(id uint16, handle *uint32) Attr {
	a := newAttr(id, 0, 0)
	a.result = handle
	return a
}

// Command is an encoded method call. Running it again allocates nothing.
type Command struct {
	ctx *Context
	// Keeping the buffers here puts them on the heap, where addresses are
	// stable, and keeps them alive.
	buffers [maxAttrs][]byte
	wire    struct {
		hdr   abi.IoctlHdr
		attrs [maxAttrs]abi.Attr
	}
}

// prepare must not be inlined: that could let the command, and with it the
// buffers, live on a stack, which moves.
//
//go:noinline
func (c *Context) prepare(object, method uint16, attrs []Attr) *Command {
	cmd := &Command{ctx: c}
	cmd.wire.hdr = abi.IoctlHdr{
		Length:   uint16(abi.Size[abi.IoctlHdr]() + len(attrs)*abi.Size[abi.Attr]()),
		ObjectID: object, MethodID: method, NumAttrs: uint16(len(attrs)), DriverID: uint32(c.driver),
	}
	for i, a := range attrs {
		cmd.wire.attrs[i], cmd.buffers[i] = a.wire, a.buf
		if len(a.buf) > 0 {
			cmd.wire.attrs[i].Data = mem.Addr(a.buf)
		}
	}
	return cmd
}

// Run makes the call. An error is a bare [unix.Errno].
func (cmd *Command) Run() error {
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(cmd.ctx.fd.Load()), rdmaVerbsIoctl, uintptr(unsafe.Pointer(&cmd.wire)))
		runtime.KeepAlive(cmd)
		if errno == 0 {
			return nil
		} else if errno != unix.EINTR {
			return errno
		}
	}
}

// Call invokes a method of an object type. The kernel's refusal is a bare
// [unix.Errno]; outputs that it wrote before failing are kept.
func (c *Context) Call(object, method uint16, attrs ...Attr) error {
	if len(attrs) > maxAttrs {
		return fmt.Errorf("%d attributes in one call; the most is %d", len(attrs), maxAttrs)
	}
	for _, a := range attrs {
		if len(a.buf) > math.MaxUint16 {
			return fmt.Errorf("attribute %#x has %d bytes; the kernel takes at most %d", a.wire.AttrID, len(a.buf), math.MaxUint16)
		}
	}
	cmd := c.prepare(object, method, attrs)
	if err := cmd.Run(); err != nil {
		return err
	}
	for i, a := range attrs {
		if a.result != nil {
			*a.result = uint32(cmd.wire.attrs[i].Data)
		}
	}
	return nil
}

// DriverData is the driver's private part of a command and of its response.
// Either may be empty.
type DriverData struct{ In, Out []byte }

func (d DriverData) appendTo(attrs []Attr) []Attr {
	const driverIn, driverOut = 0x1000, 0x1001
	if len(d.In) > 0 {
		attrs = append(attrs, In(driverIn, d.In))
	}
	if len(d.Out) > 0 {
		attrs = append(attrs, Out(driverOut, d.Out))
	}
	return attrs
}

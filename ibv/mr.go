package ibv

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/iova"
	"github.com/gouct/gouct/internal/rdma/uverbs"
)

// Access says what may be done to a memory region, beyond local reads.
type Access uint32

// The access rights. RemoteWrite and RemoteAtomic imply LocalWrite.
const (
	LocalWrite Access = 1 << iota // needed to receive or read into the region
	RemoteWrite
	RemoteRead
	RemoteAtomic
	// WindowBind lets memory windows give peers parts of the region: see [MW].
	WindowBind
	// OnDemand locks no pages, so the region does not count against the locked-memory
	// limit. The device has the kernel page them in when it needs them, which delays
	// the first access. It needs [DeviceAttr.OnDemand].
	OnDemand Access = 1 << 6
	// RelaxedOrdering lets the device reorder its writes to memory, which is
	// faster on some machines. Do not poll such memory for a message's end.
	RelaxedOrdering Access = 1 << 20

	remoteAccess = RemoteWrite | RemoteRead | RemoteAtomic
)

func (a Access) complete() (uint32, error) {
	if unknown := a &^ (LocalWrite | remoteAccess | WindowBind | OnDemand | RelaxedOrdering); unknown != 0 {
		return 0, invalid("unknown access rights %#x", uint32(unknown))
	}
	if a&(RemoteWrite|RemoteAtomic) != 0 {
		a |= LocalWrite
	}
	return uint32(a), nil
}

// MemlockError reports that registering memory would pass the locked-memory
// Limit, given what is Pinned and what the call would Need, all in bytes.
type MemlockError = uverbs.MemlockError

// MR is a memory region: bytes that the device may access.
type MR struct {
	obj        object
	pd         *PD
	access     Access
	size       uint64
	addr       uint64
	shift      uint64 // from the address of memory to the region's
	lkey, rkey uint32
	pin        runtime.Pinner
}

// Register registers exactly the bytes of b, which may be any Go slice or mapped
// memory. Go memory stays in place until Close; a mapping must outlive the
// region. Nothing is cached: each call makes a new region.
//
// A region with WindowBind or any remote right gets a random address, which keeps
// out peers that were not told it. Name its bytes with [MR.SGE] and [MR.Remote].
func (pd *PD) Register(b []byte, access Access) (*MR, error) {
	addr := mem.Addr(b)
	if access&(remoteAccess|WindowBind) != 0 {
		addr = iova.Random(addr, uint64(len(b)))
	}
	return pd.RegisterAt(b, addr, access)
}

// RegisterAt is Register with the region's address chosen by the caller, for a
// protocol in which peers know memory by some other address. addr must have the
// same offset in its page as b. Huge pages are mapped as such only if that holds
// for them too.
func (pd *PD) RegisterAt(b []byte, addr uint64, access Access) (*MR, error) {
	rights, err := access.complete()
	if err != nil {
		return nil, err
	}
	if len(b) == 0 {
		return nil, invalid("cannot register an empty buffer")
	}
	c, mr := pd.obj.ctx, &MR{pd: pd, access: Access(rights), addr: addr, size: uint64(len(b))}
	if access&OnDemand != 0 && !c.attr.OnDemand {
		return nil, c.lacks("on-demand paging")
	}
	mr.pin.Pin(&b[0])
	mr.shift = addr - mem.Addr(b)
	if mr.shift%uint64(os.Getpagesize()) != 0 || addr+uint64(len(b)) < addr {
		mr.pin.Unpin()
		return nil, invalid("the address %#x must have the buffer's offset in its page, and room for %d bytes", addr, len(b))
	}
	mr.obj.release = func() error { mr.pin.Unpin(); return nil }
	err = c.create(&mr.obj, kindMR, []*object{&pd.obj}, func() error {
		resp, err := c.kernel.RegMR(pd.obj.handle, mem.Addr(b), uint64(len(b)), addr, rights)
		mr.obj.handle, mr.lkey, mr.rkey = resp.MRHandle, resp.LKey, resp.RKey
		if errors.Is(err, unix.EFAULT) {
			return fmt.Errorf("%w: the memory is unmapped, read-only, or a shared mapping of a file on disk", err)
		}
		return err
	})
	if err != nil {
		mr.pin.Unpin()
	}
	return made(mr, err)
}

// RegisterDMABuf registers size bytes at offset in a dma-buf, such as a GPU's
// memory. The region's addresses are offsets in the dma-buf. fd may be closed
// afterwards.
func (pd *PD) RegisterDMABuf(fd int, offset, size uint64, access Access) (*MR, error) {
	return pd.RegisterDMABufAt(fd, offset, size, offset, access)
}

// RegisterDMABufAt is RegisterDMABuf with the region's address chosen by the caller.
// addr must have the same offset in its page as offset. A random one keeps out peers
// that were not told it.
func (pd *PD) RegisterDMABufAt(fd int, offset, size, addr uint64, access Access) (*MR, error) {
	rights, err := access.complete()
	if err != nil {
		return nil, err
	}
	if fd < 0 || size == 0 {
		return nil, invalid("cannot register %d bytes of descriptor %d", size, fd)
	}
	if access&(WindowBind|OnDemand) != 0 || (addr-offset)%uint64(os.Getpagesize()) != 0 {
		return nil, invalid("a dma-buf takes neither WindowBind nor OnDemand, and its address %#x must agree with offset %#x within a page", addr, offset)
	}
	c, mr := pd.obj.ctx, &MR{pd: pd, access: Access(rights), addr: addr, size: size}
	return made(mr, c.create(&mr.obj, kindMR, []*object{&pd.obj}, func() error {
		resp, err := c.kernel.RegDMABuf(pd.obj.handle, fd, offset, size, addr, rights)
		mr.obj.handle, mr.lkey, mr.rkey = resp.MRHandle, resp.LKey, resp.RKey
		return err
	}))
}

// Addr returns the address by which the device knows the region's first byte.
func (mr *MR) Addr() uint64 { return mr.addr }

// LKey returns the key for local use of the region.
func (mr *MR) LKey() uint32 { return mr.lkey }

// SGE describes b, a part of the slice that was registered. The device refuses
// any other bytes with [StatusLocalProtection].
func (mr *MR) SGE(b []byte) SGE {
	keepOffStack(b)
	return SGE{Addr: mem.Addr(b) + mr.shift, Length: uint32(min(len(b), math.MaxUint32)), LKey: mr.lkey}
}

// locate returns the region's address for b, if b is a part of it.
func (mr *MR) locate(b []byte) (uint64, error) {
	addr := mr.SGE(b).Addr
	if offset := addr - mr.addr; len(b) == 0 || offset > mr.size || uint64(len(b)) > mr.size-offset {
		return 0, invalid("a buffer of %d bytes is empty, or lies outside its region", len(b))
	}
	return addr, nil
}

// Remote returns what a peer needs to access the region from offset on.
func (mr *MR) Remote(offset uint64) Remote { return Remote{Addr: mr.addr + offset, Key: mr.rkey} }

// Close ends all access to the region, by the device and by peers.
func (mr *MR) Close() error { return mr.obj.close() }

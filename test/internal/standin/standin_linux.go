// Package standin is a device whose memory is files in the host's. With it, tests check how
// ucp and ucx move memory that the CPU cannot touch. It says nothing about CUDA.
//
// Touching its addresses crashes the program, as touching a GPU's does. Its dma-bufs are real
// ones, from Linux's udmabuf, and so exist only where that does.
package standin

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/internal/mem"
)

// A Device is a device.Device. Its zero value is ready.
type Device struct {
	// NoDMABufs makes it refuse to export them, and Full to allocate.
	NoDMABufs, Full atomic.Bool
	// Used is how many bytes it has mapped, and Stagings how many stages it has lent.
	Used, Stagings atomic.Int64

	mu     sync.Mutex
	blocks mem.Index[*mem.Block]
}

// untouchable is a bit that turns one of the host's addresses into one of a Device's.
const untouchable = 1 << 54

func bytesAt(address uint64, n int) []byte { return mem.At(address&^untouchable, n) }

// Ordinal implements device.Device, as do the methods up to ExportDMABuf.
func (*Device) Ordinal() int { return 0 }

// Copy copies with the CPU.
func (*Device) Copy(copies []device.Copy) error {
	for _, c := range copies {
		copy(bytesAt(c.To, int(c.Len)), bytesAt(c.From, int(c.Len)))
	}
	return nil
}

var idleStages = make(chan []byte, 64)

// Stage lends memory that is not pinned.
func (d *Device) Stage() ([]byte, error) {
	d.Stagings.Add(1)
	select {
	case stage := <-idleStages:
		return stage, nil
	default:
		return unix.Mmap(-1, 0, device.StageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	}
}

// Unstage keeps a stage for later.
func (*Device) Unstage(stage []byte) { idleStages <- stage }

// Allocate makes a file of whole pages.
func (d *Device) Allocate(size int) (*device.Region, error) {
	if d.Full.Load() {
		return nil, syscall.ENOMEM
	}
	page := os.Getpagesize()
	block, err := mem.NewSegment("stand-in", (size+page-1)/page*page, true)
	if err != nil {
		return nil, err
	}
	region := d.regionOf(block, size)
	region.Export = func() (*os.File, error) {
		fd, err := unix.FcntlInt(uintptr(block.FD()), unix.F_DUPFD_CLOEXEC, 0)
		return os.NewFile(uintptr(fd), "stand-in"), err
	}
	return region, nil
}

// Import maps another process's file.
func (d *Device) Import(file *os.File, size int) (*device.Region, error) {
	block, err := mem.MapPeer(int(file.Fd()), size, true)
	if err != nil {
		return nil, err
	}
	return d.regionOf(block, size), nil
}

// ExportDMABuf has udmabuf make one of an allocation's file.
func (d *Device) ExportDMABuf(address uint64, size int) (*os.File, error) {
	pages := bytesAt(address, size)
	d.mu.Lock()
	defer d.mu.Unlock()
	block := d.blocks.Find(pages)
	if block == nil || d.NoDMABufs.Load() {
		return nil, errors.New("the stand-in exports no dma-buf of that")
	}
	fd, err := UDMABuf(block.FD(), mem.Addr(pages)-mem.Addr(block.Bytes()), uint64(size))
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "dma-buf"), nil
}

func (d *Device) regionOf(block *mem.Block, size int) *device.Region {
	d.mu.Lock()
	defer d.mu.Unlock()
	entry := d.blocks.Add(block.Bytes(), block)
	d.Used.Add(int64(size))
	return &device.Region{Device: d, Address: mem.Addr(block.Bytes()) | untouchable, Len: size, Free: func() error {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.blocks.Remove(entry)
		d.Used.Add(-int64(size))
		return block.Close()
	}}
}

// UDMABuf returns a dma-buf of some whole pages of a memfd that is sealed against shrinking.
func UDMABuf(memfd int, offset, size uint64) (fd int, err error) {
	const create, closeOnExec = 0x40187542, 1
	maker, err := unix.Open("/dev/udmabuf", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("open /dev/udmabuf", err)
	}
	request := struct {
		memfd, flags uint32
		offset, size uint64
	}{uint32(memfd), closeOnExec, offset, size}
	made, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(maker), create, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		err = os.NewSyscallError("UDMABUF_CREATE", errno)
	}
	return int(made), errors.Join(err, unix.Close(maker))
}

// A Buffer is to a Device what a cuda.Buffer is to a GPU.
type Buffer struct{ *device.Region }

// NewBuffer is Allocate for a Buffer.
func (d *Device) NewBuffer(size int) (*Buffer, error) {
	region, err := d.Allocate(size)
	return &Buffer{region}, err
}

// Adopt returns a part of another Buffer.
func (d *Device) Adopt(pointer uintptr, size int) *Buffer {
	return &Buffer{&device.Region{Device: d, Address: uint64(pointer), Len: size}}
}

// Take implements device.Buffer.
func (b *Buffer) Take() (*device.Region, error) { return b.Region, nil }

// Pointer returns the address of the first byte.
func (b *Buffer) Pointer() uintptr { return uintptr(b.Address) }

// Contents returns the memory itself, for the test to set and check.
func (b *Buffer) Contents() []byte { return bytesAt(b.Address, b.Len) }

// ReadAt copies from the buffer.
func (b *Buffer) ReadAt(p []byte, offset int64) (int, error) {
	return copy(p, b.Contents()[offset:]), nil
}

// WriteAt copies into the buffer.
func (b *Buffer) WriteAt(p []byte, offset int64) (int, error) {
	return copy(b.Contents()[offset:], p), nil
}

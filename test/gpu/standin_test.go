//go:build linux && !gpu

package gpu

import (
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/internal/mem"
)

// longest crosses every limit on the size of a piece but the relay's.
const longest = 2*device.StageSize + 12345

// standIn is a device whose memory is files in the host's.
type standIn struct{}

var standInUsed, standInFull atomic.Int64

func allocate(size int) (gpuBuffer, error) {
	region, err := standIn{}.Allocate(size)
	return &standInBuffer{region}, err
}

func adopt(pointer uintptr, size int) (gpuBuffer, error) {
	return &standInBuffer{&device.Region{Device: standIn{}, Address: uint64(pointer), Len: size}}, nil
}

func usedMemory() int { return int(standInUsed.Load()) }

func fillGPU(t *testing.T) {
	standInFull.Add(1)
	t.Cleanup(func() { standInFull.Add(-1) })
}

func at(address, n uint64) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), n)
}

func (standIn) Ordinal() int { return 0 }

func (standIn) Copy(copies []device.Copy) error {
	for _, c := range copies {
		copy(at(c.To, c.Len), at(c.From, c.Len))
	}
	return nil
}

var idleStages = make(chan []byte, 64)

func (standIn) Stage() ([]byte, error) {
	select {
	case stage := <-idleStages:
		return stage, nil
	default:
		return unix.Mmap(-1, 0, device.StageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	}
}

func (standIn) Unstage(stage []byte) { idleStages <- stage }

func (standIn) Allocate(size int) (*device.Region, error) {
	if standInFull.Load() > 0 {
		return nil, syscall.ENOMEM
	}
	block, err := mem.NewSegment("stand-in", size, true)
	if err != nil {
		return nil, err
	}
	region := regionOf(block, size)
	region.Export = func() (*os.File, error) {
		fd, err := unix.FcntlInt(uintptr(block.FD()), unix.F_DUPFD_CLOEXEC, 0)
		return os.NewFile(uintptr(fd), "stand-in"), err
	}
	return region, nil
}

func (standIn) Import(file *os.File, size int) (*device.Region, error) {
	block, err := mem.MapPeer(int(file.Fd()), size, true)
	if err != nil {
		return nil, err
	}
	return regionOf(block, size), nil
}

func regionOf(block *mem.Block, size int) *device.Region {
	standInUsed.Add(int64(size))
	return &device.Region{Device: standIn{}, Address: mem.Addr(block.Bytes()), Len: size, Free: func() error {
		standInUsed.Add(-int64(size))
		return block.Close()
	}}
}

type standInBuffer struct{ *device.Region }

func (b *standInBuffer) Take() (*device.Region, error) { return b.Region, nil }
func (b *standInBuffer) Pointer() uintptr              { return uintptr(b.Address) }

func (b *standInBuffer) ReadAt(p []byte, offset int64) (int, error) {
	return copy(p, at(b.Address, uint64(b.Len))[offset:]), nil
}

func (b *standInBuffer) WriteAt(p []byte, offset int64) (int, error) {
	return copy(at(b.Address, uint64(b.Len))[offset:], p), nil
}

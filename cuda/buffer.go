package cuda

import (
	"fmt"
	"io"
	"sync"
	"unsafe"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/ucs"
)

// A Buffer is memory on a GPU. It is safe for any number of goroutines.
type Buffer struct {
	gpu    *gpu
	region *device.Region

	mu    sync.Mutex
	taken bool
}

var (
	_ device.Buffer = (*Buffer)(nil)
	_ io.ReaderAt   = (*Buffer)(nil)
	_ io.WriterAt   = (*Buffer)(nil)
)

// Allocate returns size zeroed bytes on the GPU with the given index. It allocates whole
// pages, which are usually 2 MiB. If the GPU is full, the error matches syscall.ENOMEM.
func Allocate(index, size int) (*Buffer, error) {
	g, err := findGPU(index)
	if err != nil {
		return nil, err
	}
	if size <= 0 {
		return nil, fmt.Errorf("cuda: %w: a Buffer cannot have %d bytes", ucs.ErrInvalid, size)
	}
	region, err := g.Allocate(size)
	if err != nil {
		return nil, fmt.Errorf("cuda: allocate %d bytes on GPU %d: %w", size, index, err)
	}
	return &Buffer{gpu: g, region: region}, nil
}

// Pointer returns the address of the first byte, for kernels and other libraries.
func (b *Buffer) Pointer() uintptr { return uintptr(b.region.Address) }

// Len returns the size of the buffer.
func (b *Buffer) Len() int { return b.region.Len }

// Device describes the GPU that the buffer is on.
func (b *Buffer) Device() Device { return b.gpu.Device }

// ReadAt copies from the buffer to p. It stops at the end of the buffer, with io.EOF.
func (b *Buffer) ReadAt(p []byte, offset int64) (int, error) {
	if offset >= int64(b.Len()) {
		return 0, io.EOF
	}
	n := min(len(p), b.Len()-int(max(offset, 0)))
	if err := b.copy(p[:n], offset, false); err != nil {
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// WriteAt copies p into the buffer.
func (b *Buffer) WriteAt(p []byte, offset int64) (int, error) {
	if err := b.copy(p, offset, true); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (b *Buffer) copy(p []byte, offset int64, toGPU bool) error {
	if offset < 0 || offset > int64(b.Len()-len(p)) {
		return fmt.Errorf("cuda: %w: %d bytes at offset %d do not fit a Buffer of %d", ucs.ErrInvalid, len(p), offset, b.Len())
	}
	if !b.region.Enter() {
		return device.ErrClosed
	}
	defer b.region.Leave()
	if len(p) == 0 {
		return nil
	}
	return b.gpu.copyHost(uintptr(unsafe.Pointer(&p[0])), b.region.Address+uint64(offset), len(p), toGPU)
}

var errTaken = fmt.Errorf("cuda: the Buffer is %w by a Memory, whose Close closes it", ucs.ErrBusy)

// Take is how RegisterGPU takes the buffer over. Programs do not call it.
func (b *Buffer) Take() (*device.Region, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.region.Enter() {
		return nil, device.ErrClosed
	}
	defer b.region.Leave()
	if b.taken {
		return nil, errTaken
	}
	b.taken = true
	return b.region, nil
}

// Close frees a buffer that came from Allocate. While a Memory has the buffer, Close returns
// an error that matches ucs.ErrBusy. Closing twice does nothing.
func (b *Buffer) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.taken && b.region.Enter() {
		b.region.Leave()
		return errTaken
	}
	return b.region.Close()
}

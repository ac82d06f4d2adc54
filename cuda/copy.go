package cuda

import (
	"cmp"
	_ "embed"
	"unsafe"

	"github.com/gouct/gouct/internal/device"
)

// Each of the driver's copies costs microseconds of the CPU's time, however short it is. So
// a long list of short ones goes into a table, which one launch of a kernel works through.

//go:embed copy.ptx
var kernelSource string

const (
	// maxStreams is how many lists one GPU copies at a time. Further callers wait.
	maxStreams = 8
	// A list of up to fewCopies is left to the driver, and so is any copy from longCopy on.
	// Between host and GPU, those use the copy engines, which no kernel competes for.
	fewCopies = 4
	longCopy  = 8 << 20
	// A row of the table has up to rowBytes, and is copied by one block of threads.
	rowBytes     = 32 << 10
	tableRows    = 16 << 10
	blockThreads = 256
)

// A stream is a CUstream with its table. Both are made when they are first needed.
type stream struct {
	handle uintptr
	table  []device.Copy // pinned
	rows   int
}

func newStreams() chan *stream {
	streams := make(chan *stream, maxStreams)
	for range maxStreams {
		streams <- new(stream)
	}
	return streams
}

// onStream lets queue put work on a stream, in the GPU's context, and waits for that work.
func (g *gpu) onStream(queue func(*stream) error) error {
	s := <-g.streams
	defer func() { g.streams <- s }()
	return g.inContext(func() error {
		if err := s.open(); err != nil {
			return err
		}
		err := queue(s)
		return cmp.Or(err, cuStreamSynchronize.call(s.handle)) // even after an error
	})
}

func (s *stream) open() (err error) {
	if s.handle != 0 {
		return nil
	}
	var highest int32
	if err := cuCtxGetStreamPriorityRange.call(0, uintptr(unsafe.Pointer(&highest))); err != nil {
		return err
	}
	s.handle, err = cuStreamCreateWithPriority.get(streamNonBlocking, uintptr(highest))
	return err
}

func (s *stream) copy(c device.Copy) error {
	return cuMemcpyAsync.call(uintptr(c.To), uintptr(c.From), uintptr(c.Len), s.handle)
}

// copyHost copies between the GPU and host memory that need not be pinned.
//
//go:uintptrescapes
func (g *gpu) copyHost(host uintptr, address uint64, n int, toGPU bool) error {
	return g.onStream(func(s *stream) error { return s.copy(device.Between(address, uint64(host), n, toGPU)) })
}

func (g *gpu) Copy(copies []device.Copy) error {
	if len(copies) == 0 {
		return nil
	}
	return g.onStream(func(s *stream) (err error) {
		s.rows = 0
		for _, c := range copies {
			if len(copies) <= fewCopies || c.Len >= longCopy {
				err = s.copy(c)
			} else {
				err = g.addRows(s, c)
			}
			if err != nil {
				return err
			}
		}
		return g.launch(s)
	})
}

func (g *gpu) addRows(s *stream, c device.Copy) (err error) {
	if s.table == nil {
		s.table, err = allocatePinned[device.Copy](tableRows)
	}
	for at := uint64(0); at < c.Len && err == nil; at += rowBytes {
		s.table[s.rows] = device.Copy{To: c.To + at, From: c.From + at, Len: min(rowBytes, c.Len-at)}
		s.rows++
		if s.rows == tableRows {
			err = cmp.Or(g.launch(s), cuStreamSynchronize.call(s.handle))
		}
	}
	return err
}

// launch has the kernel copy the rows of the table, which it reads as it runs.
func (g *gpu) launch(s *stream) error {
	if s.rows == 0 {
		return nil
	}
	blocks := uintptr(s.rows)
	s.rows = 0
	kernel, err := g.loadKernel()
	if err != nil {
		return err
	}
	parameters := [1]*[]device.Copy{&s.table} // a slice starts with its address
	return cuLaunchKernel.call(kernel, blocks, 1, 1, blockThreads, 1, 1, 0, s.handle, uintptr(unsafe.Pointer(&parameters)), 0)
}

// loadKernel has the driver compile the kernel, once. It needs the context.
func (g *gpu) loadKernel() (uintptr, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.kernel != 0 {
		return g.kernel, nil
	}
	source, name := []byte(kernelSource+"\x00"), []byte("copy_rows\x00")
	module, err := cuModuleLoadData.get(uintptr(unsafe.Pointer(&source[0])))
	if err != nil {
		return 0, err
	}
	g.kernel, err = cuModuleGetFunction.get(module, uintptr(unsafe.Pointer(&name[0])))
	return g.kernel, err
}

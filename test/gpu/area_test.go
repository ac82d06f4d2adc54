//go:build linux

package gpu

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/ucp"
)

// A gpuBuffer is a cuda.Buffer, or the stand-in's.
type gpuBuffer interface {
	device.Buffer
	io.ReaderAt
	io.WriterAt
	io.Closer
	Pointer() uintptr
}

// A kind is a way of getting memory.
type kind string

const (
	host     kind = "host"
	gpu      kind = "gpu"
	adopted  kind = "adopted"   // from the middle of a larger allocation
	readOnly kind = "read-only" // on the GPU
)

const readWrite = ucp.RemoteRead | ucp.RemoteWrite

// An area is a Memory whose bytes the test can set and check.
type area struct {
	*ucp.Memory
	buffer gpuBuffer // nil in host memory
	bytes  []byte    // nil on the GPU
	parent gpuBuffer // of an adopted one
}

// newArea returns memory that holds the pattern of a seed.
func newArea(k kind, size int, seed uint64) (a *area, err error) {
	a = new(area)
	access := readWrite
	switch k {
	case host:
		a.Memory, err = ucp.Allocate(size, access)
	case adopted:
		const margin = 4096
		a.parent, err = allocate(size + 2*margin)
		if err == nil {
			a.buffer, err = adopt(a.parent.Pointer()+margin, size)
		}
	case readOnly:
		access = ucp.RemoteRead
		fallthrough
	case gpu:
		a.buffer, err = allocate(size)
	}
	if err == nil && k != host {
		a.Memory, err = ucp.RegisterGPU(watched{a.buffer}, access)
	}
	if err != nil {
		return nil, err
	}
	a.bytes = a.Bytes()
	return a, a.write(stretch{Len: size, Seed: seed})
}

func (a *area) close() error {
	if err := a.Close(); err != nil || a.parent == nil {
		return err
	}
	return a.parent.Close()
}

// stagings counts the times that this process has put GPU memory through the host's.
var stagings atomic.Int64

type (
	watched       struct{ gpuBuffer }
	watchedDevice struct{ device.Device }
)

func (w watched) Take() (*device.Region, error) {
	region, err := w.gpuBuffer.Take()
	if err == nil {
		region.Device = watchedDevice{region.Device}
	}
	return region, err
}

func (w watchedDevice) Stage() ([]byte, error) {
	stagings.Add(1)
	return w.Device.Stage()
}

// A stretch is Len bytes at an Offset that hold the pattern of a Seed, from its byte From on.
type stretch struct {
	Offset, Len int
	Seed        uint64
	From        int
}

// pattern returns the stretch's bytes. They do not repeat, not even after 4 GiB.
func (s stretch) pattern() []byte {
	b := make([]byte, s.Len+16)
	for i := 0; i+8 <= len(b); i += 8 {
		z := (s.Seed<<40 + uint64(s.From/8+i/8) + 1) * 0x9e3779b97f4a7c15
		binary.LittleEndian.PutUint64(b[i:], (z^z>>29)*0xbf58476d1ce4e5b9)
	}
	return b[s.From%8:][:s.Len]
}

// inPieces spreads long stretches over the cores.
func inPieces(stretches []stretch, do func(stretch) error) error {
	const piece = 8 << 20
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, s := range stretches {
		for at := 0; at < s.Len; at += piece {
			group.Go(func() error { return do(stretch{s.Offset + at, min(piece, s.Len-at), s.Seed, s.From + at}) })
		}
	}
	return group.Wait()
}

func (a *area) write(stretches ...stretch) error {
	return inPieces(stretches, func(s stretch) error {
		if a.buffer == nil {
			copy(a.bytes[s.Offset:], s.pattern())
			return nil
		}
		_, err := a.buffer.WriteAt(s.pattern(), int64(s.Offset))
		return err
	})
}

func (a *area) check(stretches ...stretch) error {
	return inPieces(stretches, func(s stretch) (err error) {
		got := make([]byte, s.Len)
		if a.buffer == nil {
			copy(got, a.bytes[s.Offset:])
		} else {
			_, err = a.buffer.ReadAt(got, int64(s.Offset))
		}
		if !bytes.Equal(got, s.pattern()) {
			err = errors.Join(err, fmt.Errorf("wrong bytes in %+v", s))
		}
		return err
	})
}

// withGaps adds, to stretches in the order of their offsets, the rest of size bytes that
// began as the pattern of a seed.
func withGaps(stretches []stretch, size int, seed uint64) (all []stretch) {
	at := 0
	for _, s := range stretches {
		all = append(all, stretch{at, s.Offset - at, seed, at}, s)
		at = s.Offset + s.Len
	}
	return append(all, stretch{at, size - at, seed, at})
}

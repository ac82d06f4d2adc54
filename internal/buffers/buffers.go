// Package buffers lends byte slices for data that has arrived before anybody asked
// for it. The garbage collector takes back the ones that go unused.
package buffers

import (
	"math/bits"
	"sync"
)

const (
	minClass = 6  // 64 B
	maxClass = 26 // 64 MiB; longer buffers are not kept
)

var pools [maxClass + 1]sync.Pool

// A Buffer holds a borrowed slice.
type Buffer struct {
	// Bytes has the length that was asked for, and up to twice that capacity. It
	// starts with whatever its last user left in it.
	Bytes []byte
}

func classOf(size int) int { return max(minClass, bits.Len(uint(max(size, 1)-1))) }

// Get returns a buffer of size bytes.
func Get(size int) *Buffer {
	class := classOf(size)
	if class > maxClass {
		return &Buffer{make([]byte, size)}
	}
	if b, ok := pools[class].Get().(*Buffer); ok {
		b.Bytes = b.Bytes[:size]
		return b
	}
	return &Buffer{make([]byte, size, 1<<class)}
}

// Release gives the buffer back. Releasing a nil Buffer does nothing.
func (b *Buffer) Release() {
	if b == nil {
		return
	}
	if class := classOf(cap(b.Bytes)); class <= maxClass {
		pools[class].Put(b)
	}
}

//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
)

// A ring carries frames from one writer to one reader. A frame is a word of
//
//	stamp:32 length:24 kind:8
//
// and then its bytes. The reader polls the word itself, so a small message costs
// one cache line. The stamp names the lap; the writer clears any stale word that
// would pass for the next frame before it publishes this one. The last frame of
// a lap runs on into spare bytes, so every frame is contiguous.
//
// Positions count bytes from the start of the first lap, and only their
// differences are compared.
const (
	ringSize   = 256 << 10
	maxMessage = 32 << 10
	wordSize   = 8
	frameAlign = 16
	ringBytes  = ringSize + maxMessage + frameAlign
)

func frameSize(length int) uint64 {
	return (uint64(length) + wordSize + frameAlign - 1) &^ (frameAlign - 1)
}

// A cursor is the place of the next frame.
type cursor struct {
	data   *[ringBytes]byte
	offset uint64 // within the lap
	stamp  uint64 // in place in a word
	lap    uint64 // the position of offset zero
}

func (c *cursor) position() uint64 { return c.lap + c.offset }

func (c *cursor) startLap(lap uint64) {
	// The top bit keeps a page of zeros empty in every lap.
	c.lap, c.offset, c.stamp = lap, 0, 1<<63|lap/ringSize<<32
}

func (c *cursor) advance(length int) {
	if c.offset += frameSize(length); c.offset >= ringSize {
		c.startLap(c.lap + ringSize)
	}
}

func (c *cursor) word(offset uint64) *uint64 {
	offset %= ringSize
	return mem.Uint64(c.data[offset : offset+wordSize])
}

// stamped reports whether word starts a frame of this lap.
func (c *cursor) stamped(word uint64) bool { return (word^c.stamp)>>32 == 0 }

// body returns the bytes of the next frame.
func (c *cursor) body(length int) []byte {
	return c.data[c.offset%ringSize+wordSize:][:length:length]
}

type writer struct {
	cursor
	// A frame that ends before this offset fits, and does not end the lap.
	limit    uint64
	tail     uint64 // the reader's position, when last seen
	readerAt *uint64
}

// fits reports whether a frame fits for certain. If not, reserve may find room.
func (w *writer) fits(length int) bool { return w.offset+frameSize(length) < w.limit }

// reserve reports whether there is room for a frame and the word after it.
func (w *writer) reserve(length int) (bool, error) {
	end := w.lap + min(w.offset+frameSize(length), ringSize)
	if end-w.tail >= ringSize {
		tail := atomic.LoadUint64(w.readerAt)
		if tail-w.tail > w.position()-w.tail {
			return false, violation("a read position outside what was written")
		}
		w.tail = tail
	}
	w.limit = min(w.tail+ringSize-w.lap, ringSize)
	return end-w.tail < ringSize, nil
}

// readerMoved reports whether reserve would learn anything new.
func (w *writer) readerMoved() bool { return atomic.LoadUint64(w.readerAt) != w.tail }

// drained reports whether the reader has finished with every frame.
func (w *writer) drained() bool { return atomic.LoadUint64(w.readerAt) == w.position() }

// publish hands over a frame whose bytes are in place.
func (w *writer) publish(kind uint8, length int) {
	word, value := w.word(w.offset), w.stamp|uint64(length)<<8|uint64(kind)
	if w.offset += frameSize(length); w.offset >= ringSize {
		w.startLap(w.lap + ringSize)
		w.limit = 0
	}
	if next := w.word(w.offset); w.stamped(*next) {
		*next = 0
	}
	raceSent()
	storeRelease(word, value)
}

type reader struct {
	cursor
	readerAt *uint64
}

// peek returns the word at the cursor, and whether it starts a frame.
func (r *reader) peek() (uint64, bool) {
	word := atomic.LoadUint64(r.word(r.offset))
	return word, r.stamped(word)
}

// take moves past the frame that peek found. Its bytes stay valid until release.
func (r *reader) take(word uint64) (kind uint8, body []byte, ok bool) {
	length := int(uint32(word) >> 8)
	if length > maxMessage {
		return 0, nil, false
	}
	body = r.body(length)
	r.advance(length)
	return uint8(word), body, true
}

// release lets the writer reuse all that was taken.
func (r *reader) release() { storeRelease(r.readerAt, r.position()) }

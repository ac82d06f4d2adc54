//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
)

// A ring carries frames from one writer to one reader. A frame is a header word
// and then a body. The reader polls the header itself, so a small message costs
// one cache line, and the writer zeroes the next header before it stores this
// one. The last frame of a lap runs on into spare bytes, so that every frame is
// contiguous.
//
// Positions count bytes from the start of the first lap, and only their
// differences are compared.
const (
	ringSize   = 256 << 10
	maxMessage = 32 << 10
	ringBytes  = ringSize + maxMessage + maxPadding

	wordSize   = 8
	frameAlign = 16
	cacheLine  = 64
	// From minWide bytes on, copying is faster by more than alignment wastes.
	minWide    = 512
	wideAlign  = 32
	maxPadding = 2 * cacheLine
)

// A header is
//
//	offset:32 length:24 wide:1 present:1 kind:6
//
// where offset is the frame's own, by which a reader tells a header from garbage.
type header uint64

const (
	kindMask header = 1<<6 - 1
	present  header = 1 << 6
	// wide aligns the body to wideAlign, and the next frame to a cache line.
	wide header = 1 << 7
)

func newHeader(offset uint64, kind uint8, length int) header {
	return header(offset<<32|uint64(length)<<8|uint64(kind)) | present
}

func (h header) kind() uint8 { return uint8(h & kindMask) }
func (h header) length() int { return int(uint32(h) >> 8) }

func (h header) validAt(offset uint64) bool {
	return uint64(h>>32) == offset && h&present != 0 && h.length() <= maxMessage
}

// shape returns the wide bit for a frame of up to size bytes.
func shape(size int) header {
	if size >= minWide {
		return wide
	}
	return 0
}

// layout returns the offsets of the body of a frame at offset, and of the next frame.
func layout(offset uint64, h header, length int) (body, next uint64) {
	if h&wide == 0 {
		return offset + wordSize, (offset + wordSize + uint64(length) + frameAlign - 1) &^ (frameAlign - 1)
	}
	body = offset&^(wideAlign-1) + wideAlign
	return body, (body + uint64(length) + cacheLine - 1) &^ (cacheLine - 1)
}

// A cursor is the place of the next frame.
type cursor struct {
	data   *[ringBytes]byte
	offset uint64 // within the lap
	lap    uint64 // the position of offset zero
}

func (c *cursor) position() uint64 { return c.lap + c.offset }

func (c *cursor) moveTo(offset uint64) {
	if c.offset = offset; offset >= ringSize {
		c.lap, c.offset = c.lap+ringSize, 0
	}
}

// word returns the word at the cursor.
func (c *cursor) word() *uint64 {
	offset := c.offset % ringSize // which spares a bounds check
	return mem.Uint64(c.data[offset : offset+wordSize])
}

type writer struct {
	cursor
	// A frame that ends before this offset fits.
	limit     uint64
	tail      uint64 // the reader's position, when last seen
	refusedAt uint64 // tail, when reserve last found no room
	readerAt  *uint64
}

// fits reports whether a frame with the given end fits for certain, and does not
// end the lap. If not, reserve may find room.
func (w *writer) fits(next uint64) bool { return next < w.limit }

// reserve reports whether there is room for a frame with the given end, and for
// the header after it.
func (w *writer) reserve(next uint64) (bool, error) {
	end := w.lap + min(next, ringSize)
	if end-w.tail >= ringSize {
		tail := atomic.LoadUint64(w.readerAt)
		if tail-w.tail > w.position()-w.tail {
			return false, violation("a read position outside what was written")
		}
		w.tail = tail
	}
	w.limit = w.freeUntil()
	if end-w.tail >= ringSize {
		w.refusedAt = w.tail
		return false, nil
	}
	return true, nil
}

// freeUntil returns the offset at which this lap's known free space ends.
func (w *writer) freeUntil() uint64 { return min(w.tail+ringSize-w.lap, ringSize) }

// readerMoved reports whether the reader has made room since reserve last refused.
func (w *writer) readerMoved() bool { return atomic.LoadUint64(w.readerAt) != w.refusedAt }

// drained reports whether the reader has finished with every frame.
func (w *writer) drained() bool { return atomic.LoadUint64(w.readerAt) == w.position() }

// publish hands over a frame whose body is in place.
func (w *writer) publish(h header, next uint64) {
	word := w.word()
	if w.moveTo(next); w.offset == 0 {
		w.limit = 0
	}
	*w.word() = 0
	raceSent()
	storeRelease(word, uint64(h))
}

type reader struct {
	cursor
	readerAt *uint64
}

// peek returns the header at the cursor, or zero if there is none yet.
func (r *reader) peek() header { return header(atomic.LoadUint64(r.word())) }

// take moves past the frame of a valid header. Its body stays until release.
func (r *reader) take(h header) []byte {
	body, next := layout(r.offset, h, h.length())
	r.moveTo(next)
	return r.data[body:][:h.length():h.length()]
}

// release lets the writer reuse all that was taken.
func (r *reader) release() { storeRelease(r.readerAt, r.position()) }

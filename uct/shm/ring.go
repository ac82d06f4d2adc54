//go:build linux

package shm

import (
	"sync/atomic"
	"unsafe"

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
//	offset:32 length:16 kind:8 shape:8
//
// where offset is the frame's own, by which a reader tells a header from garbage.
type header uint64

// The shapes. None is zero, and the low bits of each are a mask that aligns the next
// frame.
const (
	packed header = frameAlign - 1
	lined  header = cacheLine - 1
	// wide also aligns the body to wideAlign.
	wide = lined | cacheLine
)

func newHeader(offset uint64, kind uint8, length int, shape header) header {
	return header(offset<<32|uint64(length)<<16|uint64(kind)<<8) | shape
}

func (h header) kind() uint8 { return uint8(h >> 8) }
func (h header) length() int { return int(uint32(h) >> 16) }

func (h header) validAt(offset uint64) bool {
	return uint64(h>>32) == offset && h.length() <= maxMessage
}

// bodyAt returns the offset of the body of a frame at offset.
func (h header) bodyAt(offset uint64) uint64 {
	if h&cacheLine != 0 {
		return offset&^(wideAlign-1) + wideAlign
	}
	return offset + wordSize
}

// after returns the offset of the next frame, given the end of this one's body.
func (h header) after(end uint64) uint64 { return (end - 1) | uint64(h&lined|packed) + 1 }

// A cursor is the place of the next frame.
type cursor struct {
	data   *[ringBytes]byte
	offset uint64 // within the lap
	lap    uint64 // the position of offset zero
}

func (c *cursor) position() uint64 { return c.lap + c.offset }

// at returns the address of an offset that is known to lie in the ring: one within
// the lap, or in a frame of up to maxMessage bytes that starts there.
func (c *cursor) at(offset uint64) unsafe.Pointer { return unsafe.Add(unsafe.Pointer(c.data), offset) }

// word returns the word at the cursor.
func (c *cursor) word() *uint64 { return (*uint64)(c.at(c.offset)) }

// span returns the body of a frame at the cursor.
func (c *cursor) span(body uint64, length int) []byte {
	return (*[maxMessage]byte)(c.at(body))[:length:length]
}

type writer struct {
	cursor
	// A frame that ends before this offset fits.
	limit     uint64
	shape     header // of frames that are not wide
	tail      uint64 // the reader's position, when last seen
	refusedAt uint64 // tail, when reserve last found no room
	readerAt  *uint64
}

// shapeFor returns the shape for a frame of up to size bytes.
func (w *writer) shapeFor(size int) header {
	if size >= minWide {
		return wide
	}
	return w.shape
}

// A shortFrame is a frame that is not wide, as far as a short message can reach.
type shortFrame struct {
	header, first, second uint64
	rest                  [mem.MaxShort]byte
}

func (w *writer) shortFrame() *shortFrame { return (*shortFrame)(w.at(w.offset)) }

// afterFirst is for a message with a header of one word.
func (f *shortFrame) afterFirst() *[mem.MaxShort]byte {
	return (*[mem.MaxShort]byte)(unsafe.Pointer(&f.second))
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
	if next >= ringSize {
		w.lap, w.limit, next = w.lap+ringSize, 0, 0
	}
	w.publishInLap(h, next)
}

// publishInLap is publish for a frame that fits.
func (w *writer) publishInLap(h header, next uint64) {
	word := w.word()
	*(*uint64)(w.at(next)) = 0
	raceSent()
	storeRelease(word, uint64(h))
	w.offset = next
}

type reader struct {
	cursor
	batchEnd uint64 // the offset up to which frames are taken in one go
	readerAt *uint64
}

// peek returns the header at the cursor, or zero if there is none yet.
func (r *reader) peek() header { return header(atomic.LoadUint64(r.word())) }

// take moves past the frame of a valid header, and returns the offset of its body,
// which stays until release.
func (r *reader) take(h header) (body uint64) {
	body = h.bodyAt(r.offset)
	if r.offset = h.after(body + uint64(h.length())); r.offset >= ringSize {
		r.lap, r.offset, r.batchEnd = r.lap+ringSize, 0, 0
	}
	return body
}

func (r *reader) inBatch() bool { return r.offset < r.batchEnd }

// release lets the writer reuse all that was taken.
func (r *reader) release() { storeRelease(r.readerAt, r.position()) }

//go:build linux

package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/gouct/gouct/internal/mem"
)

// A ring carries frames from one writer to one reader. A frame is a header word and
// then a body. The reader polls the header itself, so a small message moves one cache
// line between the cores. A frame that would wrap runs on into spare bytes instead, so
// that every frame is contiguous.
//
// Positions count bytes from the start of the first lap, and only their
// differences are compared.
const (
	ringSize   = 256 << 10
	maxMessage = 32 << 10
	ringBytes  = ringSize + maxMessage + cacheLine

	wordSize   = 8
	frameAlign = 16
	cacheLine  = 64
	// maxShort is the longest message that a shortFrame holds. The body of a longer one
	// is aligned to longAlign, for the processor's widest moves.
	maxShort  = 2*wordSize + mem.MaxShort
	longAlign = 32
)

// A header is, from its high bits down,
//
//	size:16 length:16 kind:6 body:6 stamp:20
//
// where size is the room that the frame takes, and body is where in it the length bytes
// start. The stamp comes from the frame's position, and tells a header from what the
// last lap has left there. No value of a field takes the reader outside the ring.
type header uint64

const stampBits = 1<<20 - 1

// stampAt is never zero, as a new page is.
func stampAt(position uint64) uint64 { return position&stampBits + 1 }

func newHeader(position, size, body uint64, kind uint8, length int) header {
	return header((size-frameAlign)<<48 | uint64(length)<<32 | uint64(kind)<<26 | body<<20 | stampAt(position))
}

func (h header) size() uint64 { return uint64(h>>48)&^(frameAlign-1) + frameAlign }
func (h header) length() int  { return int(uint16(h >> 32)) }
func (h header) kind() uint8  { return uint8(uint32(h) >> 26) }
func (h header) body() uint64 { return uint64(h>>20) % cacheLine }

// A cursor is the place of the next frame.
type cursor struct {
	data     *[ringBytes]byte
	position uint64
	readAt   *uint64 // where the reader publishes its position
}

func (c *cursor) offset() uint64 { return c.position % ringSize }

// word returns the word at a position.
func (c *cursor) word(position uint64) *uint64 {
	return (*uint64)(unsafe.Add(unsafe.Pointer(c.data), position%ringSize))
}

// span returns the body of a frame at the cursor.
func (c *cursor) span(body uint64, length int) []byte {
	return (*[maxMessage]byte)(unsafe.Add(unsafe.Pointer(c.data), c.position%ringSize+body))[:length:length]
}

type writer struct {
	cursor
	// A frame that ends before this position fits.
	limit     uint64
	padding   uint64 // one less than what the end of a frame is aligned to
	tail      uint64 // the reader's position, when last seen
	refusedAt uint64 // tail, when reserve last found no room
}

// bodyFor returns where a body of up to length bytes starts in the next frame.
func (w *writer) bodyFor(length int) uint64 {
	if length > maxShort {
		return longAlign - w.position%longAlign
	}
	return wordSize
}

// sizeOf returns the room that the next frame takes.
func (w *writer) sizeOf(body uint64, length int) uint64 {
	return (w.position + body + uint64(length) - 1) | w.padding + 1 - w.position
}

// A shortFrame is a frame whose body follows its header.
type shortFrame struct {
	header, first, second uint64
	rest                  [mem.MaxShort]byte
}

func (w *writer) shortFrame() *shortFrame { return (*shortFrame)(unsafe.Pointer(w.word(w.position))) }

// afterFirst is for a message with a header of one word.
func (f *shortFrame) afterFirst() *[mem.MaxShort]byte {
	return (*[mem.MaxShort]byte)(unsafe.Pointer(&f.second))
}

// fits reports whether a frame of size bytes fits for certain. If not, reserve may
// find room.
func (w *writer) fits(size uint64) bool { return int64(w.position+size-w.limit) < 0 }

// reserve reports whether there is room for a frame of size bytes, and for the header
// after it.
func (w *writer) reserve(size uint64) (bool, error) {
	if size >= w.free() {
		tail := atomic.LoadUint64(w.readAt)
		if tail-w.tail > w.position-w.tail {
			return false, violation("a read position outside what was written")
		}
		w.tail = tail
	}
	if size >= w.free() {
		w.refusedAt = w.tail
		return false, nil
	}
	return true, nil
}

// free returns how many bytes are known to be free.
func (w *writer) free() uint64 { return w.tail + ringSize - w.position }

// readerMoved reports whether the reader has made room since reserve last refused.
func (w *writer) readerMoved() bool { return atomic.LoadUint64(w.readAt) != w.refusedAt }

// drained reports whether the reader has finished with every frame.
func (w *writer) drained() bool { return atomic.LoadUint64(w.readAt) == w.position }

// publish hands over a frame of size bytes whose body is in place.
func (w *writer) publish(h header, size uint64) {
	word := w.word(w.position)
	w.position += size
	// Old bytes that look like the next header are rare, and writing to their line
	// every time would hold this frame up.
	if next := w.word(w.position); *next&stampBits == stampAt(w.position) {
		*next = 0
	}
	raceSent()
	storeRelease(word, uint64(h))
}

type reader struct{ cursor }

// peek returns the header at the cursor, if there is one yet.
func (r *reader) peek() (header, bool) {
	h := atomic.LoadUint64(r.word(r.position))
	return header(h), h&stampBits == stampAt(r.position)
}

func (r *reader) hasFrame() bool {
	_, ok := r.peek()
	return ok
}

// take moves past a frame of at most maxMessage bytes, and returns its body, which
// stays until release.
func (r *reader) take(h header) []byte {
	body := r.span(h.body(), h.length())
	r.position += h.size()
	return body
}

// release lets the writer reuse all that was taken.
func (r *reader) release() { storeRelease(r.readAt, r.position) }

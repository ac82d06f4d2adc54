//go:build linux

package ring

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// A ring holds records, each of which starts on a cache line:
//
//	header:8 bytes...
//
// The header is the number of bytes or, with skipFlag, the distance to the next
// record. It is written last, and the reader polls it, so a short message costs one
// cache line. A header that has not been written yet must be zero, and so the writer
// clears each header before it publishes the record in front of it. With alignedFlag the
// bytes start on the next line, because long copies are fastest between whole lines.
//
// A position counts all bytes that the ring has ever held. Its offset in the ring is
// that modulo ringSize.
const (
	ringSize    = 256 << 10
	lineSize    = 64
	pageSize    = 4 << 10
	headerSize  = 8
	skipFlag    = 1 << 32
	alignedFlag = 1 << 33
	// maxRecord lets the reader copy one record out while the writer copies the next in.
	maxRecord = 16 << 10
	// slack is more than the headers and padding of a ringful of records.
	slack = 4 << 10
)

// A half is one direction's part of the segment. The peer can write to all of it.
type half struct {
	data []byte
	// head is the position of the first record that has not been read whole.
	head *uint64
	// readerAsleep is set by a reader that wants to be woken by the next record.
	readerAsleep *uint64
	// writerAwaits is set by a writer that wants to be woken when head gets this far.
	writerAwaits *uint64
}

func (h *half) header(position uint64) *uint64 { return mem.Uint64(h.data[position%ringSize:]) }

func roundUp(n uint64) uint64 { return (n + lineSize - 1) &^ (lineSize - 1) }

// extent returns where the bytes of the record at a position or offset start, and its length.
func extent(header, at uint64) (start, length uint64) {
	if header&alignedFlag != 0 {
		return at + lineSize, header & (skipFlag - 1)
	}
	return at + headerSize, header & (skipFlag - 1)
}

// A reader is the receiving end of a ring.
type reader struct {
	half
	position uint64 // of the next record, or the one after rest
	rest     []byte // of the record that is being read
	wake     func()
}

func (r *reader) readable() bool {
	return len(r.rest) > 0 || atomic.LoadUint64(r.header(r.position)) != 0
}

// read copies from at most one record.
func (r *reader) read(p []byte) (int, error) {
	for skips := 0; len(r.rest) == 0; skips++ {
		header, offset := atomic.LoadUint64(r.header(r.position)), r.position%ringSize
		start, length := extent(header, offset)
		switch {
		case header == 0:
			return 0, nil
		case header&skipFlag == 0 && 0 < length && length <= min(maxRecord, ringSize-start):
			r.rest = r.data[start:][:length]
			r.position += roundUp(start+length) - offset
		case header&skipFlag != 0 && length%lineSize == 0 && length <= ringSize-offset && skips < 2:
			r.position += length
		default:
			return 0, wire.Violation("the record header %#x", header)
		}
	}
	n := mem.Copy(p, r.rest)
	r.rest = r.rest[n:]
	if len(r.rest) == 0 {
		atomics.StoreFenced(r.head, r.position)
		if awaited := atomic.LoadUint64(r.writerAwaits); awaited != 0 && awaited <= r.position && atomic.SwapUint64(r.writerAwaits, 0) != 0 {
			r.wake()
		}
	}
	return n, nil
}

// A writer is the sending end of a ring.
//
// When the reader has caught up, the writer skips back to the start of the ring. Light
// traffic then stays in the first pages, which stay in the cache, and the others are
// never touched. The reader may be slow to take that skip, so the writer does not wait
// for it: it counts the whole ring as free but for the line that holds the skip.
type writer struct {
	half
	tail    uint64 // position of the next record
	free    uint64 // position before which the reader has read everything, or is about to skip it
	hole    uint64 // position of the line that still holds that skip, or zero
	cleared uint64 // the headers from tail up to here are zero
	look    uint64 // position at which to see next whether the reader has caught up
	spread  bool   // pages beyond the first two have been touched
	wake    func()
}

// refresh looks at how far the reader has got.
func (w *writer) refresh() {
	if head := atomic.LoadUint64(w.head); w.free <= head && head <= w.tail {
		w.free, w.hole = head, 0
	}
}

func (w *writer) used() int { return int(w.tail - w.free) }

func (w *writer) room(want int) int {
	if w.tail >= w.look || want > ringSize-slack-w.used() {
		w.refresh()
		w.look = w.tail&^(pageSize-1) + pageSize
		if offset := w.tail % ringSize; w.used() == 0 && offset >= uint64(max(pageSize, min(want, ringSize/2)+pageSize/4)) {
			w.rewind()
		}
	}
	return max(ringSize-slack-w.used(), 0)
}

// rewind skips to the start of the ring, which is empty.
func (w *writer) rewind() {
	distance := ringSize - w.tail%ringSize
	if distance < slack {
		return
	}
	w.hole = w.tail + ringSize
	w.publish(skipFlag|distance, w.tail+distance)
	w.free, w.look = w.tail, w.tail+pageSize/2
}

// write adds bytes that fit the room.
func (w *writer) write(head, body []byte) {
	for len(head)+len(body) > 0 {
		if w.tail+lineSize == w.hole {
			w.publish(skipFlag|2*lineSize, w.hole+lineSize)
		}
		end := w.tail - w.tail%ringSize + ringSize
		if w.tail < w.hole {
			end = w.hole - lineSize
		}
		start, header, source := w.tail+headerSize, uint64(0), body
		switch long := len(body) >= pageSize; {
		case long && len(head) > 0:
			source = nil
		case long && end-w.tail > lineSize:
			start, header = w.tail+lineSize, alignedFlag
		}
		record := w.data[start%ringSize:][:min(end-start, maxRecord)]
		fromHead := min(len(head), len(record))
		fromBody := min(len(source), len(record)-fromHead)
		// The header's line is written last. The reader polls it, and would take it away
		// between any two stores that have to wait for other lines.
		inLine := min(max(lineSize-int(start-w.tail)-fromHead, 0), fromBody)
		mem.Copy(record[fromHead+inLine:], source[inLine:fromBody])
		copy(record[copy(record, head):], source[:inLine])
		head, body = head[fromHead:], body[fromBody:]
		length := uint64(fromHead + fromBody)
		w.publish(header|length, roundUp(start+length))
		atomics.Fence() // or this could miss a reader that goes to sleep without seeing the record
		if atomic.LoadUint64(w.readerAsleep) != 0 && atomic.SwapUint64(w.readerAsleep, 0) != 0 {
			w.wake()
		}
	}
	w.spread = w.spread || w.tail%ringSize > 2*pageSize || w.used() > 2*pageSize
	w.clearAhead()
}

// publish writes the header at the tail.
func (w *writer) publish(header, next uint64) {
	if next >= w.cleared {
		*w.header(next), w.cleared = 0, next+lineSize
	}
	atomics.StoreRelease(w.header(w.tail), header)
	w.tail = next
}

// clearAhead clears the next few headers now, so that a short message need not wait
// for a second cache line before it can be published.
func (w *writer) clearAhead() {
	if w.cleared >= w.tail+4*lineSize {
		return
	}
	end := min(w.tail+pageSize/4, w.free+ringSize)
	if w.tail < w.hole {
		end = min(end, w.hole)
	}
	for ; w.cleared < end; w.cleared += lineSize {
		*w.header(w.cleared) = 0
	}
}

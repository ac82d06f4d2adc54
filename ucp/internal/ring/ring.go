//go:build linux

package ring

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/cpu/prefetch"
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
// bytes start on the next line, because long copies are fastest between whole lines. A few
// more, the lead, may then come before them in the header's line, which has their number too.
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
	leadShift   = 40
	maxLead     = lineSize - headerSize
	// maxRecord lets the reader copy one record out while the writer copies the next in.
	maxRecord = 32 << 10
	// A writer goes back to the start only after this many records, since the way back costs
	// about as much as two of them.
	hotRecords = 8
	// slack is more than the headers and padding of a ringful of records.
	slack = 4 << 10
)

// A half is one direction's part of the segment. The peer can write to all of it.
type half struct {
	data []byte
	// head is the position of the first record that has not been read whole.
	head *uint64
	// milestone is what head was when it last entered another page. A writer that waits for
	// room polls this, since polling head would cost the reader a cache miss for each record.
	milestone *uint64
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

func leadOf(header uint64) uint64 { return header >> leadShift & (lineSize - 1) }

// A reader is the receiving end of a ring.
type reader struct {
	half
	position uint64 // of the next record, or the one after rest
	rest     []byte // of the record that is being read, or of its lead
	then     []byte // what follows that lead
	page     uint64 // of the milestone
	wake     func()
}

func (r *reader) readable() bool {
	return len(r.rest) > 0 || atomic.LoadUint64(r.header(r.position)) != 0
}

// read copies from at most one record.
func (r *reader) read(p []byte) (int, error) {
	if len(r.rest) == 0 {
		err := r.open()
		if len(r.rest) == 0 {
			return 0, err
		}
	}
	n := mem.Copy(p, r.rest)
	switch {
	case n < len(r.rest):
		r.rest = r.rest[n:]
	case r.then != nil:
		r.rest, r.then = r.then, nil
	default:
		r.finish()
	}
	return n, nil
}

// open starts on the next record, if there is one.
func (r *reader) open() error {
	for skips := 0; ; skips++ {
		header, offset := atomic.LoadUint64(r.header(r.position)), r.position%ringSize
		start, length := extent(header, offset)
		switch lead := leadOf(header); {
		case header == 0:
			return nil
		case header&skipFlag == 0 && 0 < length && length <= min(maxRecord, ringSize-start) && offset+headerSize+lead <= start:
			r.rest = r.data[start:][:length]
			if lead > 0 {
				r.rest, r.then = r.data[offset+headerSize:][:lead], r.rest
			}
			r.position += roundUp(start+length) - offset
			return nil
		case header&skipFlag != 0 && length%lineSize == 0 && length <= ringSize-offset && skips < 2:
			r.position += length
		default:
			return wire.Violation("the record header %#x", header)
		}
	}
}

// finish frees the record. A writer sleeps only on a full ring and waits for half of it, so
// it is enough to look for one at each page, and to make sure of that look at each quarter.
func (r *reader) finish() {
	const quarter = ringSize / 4
	r.rest, r.then = nil, nil
	atomics.StoreRelease(r.head, r.position)
	if r.position/pageSize == r.page {
		return
	}
	atomics.StoreRelease(r.milestone, r.position)
	if r.position/quarter != r.page*pageSize/quarter {
		atomics.Fence()
	}
	r.page = r.position / pageSize
	if awaited := atomic.LoadUint64(r.writerAwaits); awaited != 0 && awaited <= r.position && atomic.SwapUint64(r.writerAwaits, 0) != 0 {
		r.wake()
	}
}

// A writer is the sending end of a ring.
//
// When the reader has caught up, the writer skips back to the start of the ring. Light
// traffic then stays in the first pages, which stay in the cache, and the others are
// never touched. The reader may be slow to take that skip, so the writer does not wait
// for it: it counts the whole ring as free but for the line that holds the skip.
type writer struct {
	half
	tail    uint64  // position of the next record
	free    uint64  // position before which the reader has read everything, or is about to skip it
	hole    uint64  // position of the line that still holds that skip, or zero
	claimed uint64  // the tail at the last claimAhead
	answers *uint64 // the head of the ring that comes back
	heard   uint64  // what that was at the last claimAhead
	looked  uint64  // the tail when it last asked whether the reader had caught up
	spread  bool    // pages beyond the first two have been touched
	wake    func()
}

// refresh looks at how far the reader has got.
func (w *writer) refresh() {
	if head := atomic.LoadUint64(w.head); w.free <= head && head <= w.tail {
		w.free, w.hole = head, 0
	}
}

func (w *writer) used() int { return int(w.tail - w.free) }

// room looks at the reader only when that may change something, since each look is a cache miss.
func (w *writer) room(want int) int {
	hot := uint64(max(pageSize, min(hotRecords*want, ringSize/2)+pageSize/4))
	switch room := ringSize - slack - w.used(); {
	case room < pageSize && atomic.LoadUint64(w.milestone) <= w.free:
	case w.tail-w.looked >= hot || want > room:
		w.refresh()
		if w.used() == 0 && w.tail%ringSize >= hot {
			w.rewind()
		}
		w.looked = w.tail
	case w.hole != 0 && w.tail+uint64(want)+pageSize/4 >= w.hole: // which would cut the record in two
		w.refresh()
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
	w.free = w.tail
}

// write adds bytes that fit the room.
func (w *writer) write(head, body []byte) {
	size := uint64(len(head) + len(body))
	for len(head)+len(body) > 0 {
		if w.tail+lineSize == w.hole {
			w.publish(skipFlag|2*lineSize, w.hole+lineSize)
		}
		end := w.tail - w.tail%ringSize + ringSize
		if w.tail < w.hole {
			end = w.hole - lineSize
		}
		if len(body) >= mem.MinString && len(head) <= maxLead && end-w.tail > lineSize {
			n := min(uint64(len(body)), end-w.tail-lineSize, maxRecord)
			w.addAligned(head, body[:n])
			head, body = nil, body[n:]
		} else {
			head, body = w.addPacked(head, body, min(end-w.tail-headerSize, maxRecord))
		}
		if len(head)+len(body) == 0 {
			atomics.Fence() // or this could miss a reader that goes to sleep without seeing the record
		}
		if atomic.LoadUint64(w.readerAsleep) != 0 && atomic.SwapUint64(w.readerAsleep, 0) != 0 {
			w.wake()
		}
	}
	w.spread = w.spread || w.tail%ringSize > 2*pageSize || w.used() > 2*pageSize
	if size < mem.MinString && w.tail-w.claimed >= claimStep {
		w.claimAhead(size)
	}
}

// In both kinds of record the header's line is written last. The reader polls it, and would
// take it away between any two stores that have to wait for other lines.

func (w *writer) addAligned(lead, body []byte) {
	record := w.data[w.tail%ringSize:]
	mem.HandOver(record[lineSize:], body)
	copy(record[headerSize:], lead)
	w.publish(alignedFlag|uint64(len(lead))<<leadShift|uint64(len(body)), roundUp(w.tail+lineSize+uint64(len(body))))
}

// addPacked adds a record of at most limit bytes, and returns what is left. A long body is left
// whole, to be aligned.
func (w *writer) addPacked(head, body []byte, limit uint64) (restOfHead, restOfBody []byte) {
	record := w.data[w.tail%ringSize+headerSize:][:limit]
	fromHead := min(len(head), len(record))
	fromBody := min(len(body), len(record)-fromHead)
	if len(body) >= mem.MinString && fromHead > 0 {
		fromBody = 0
	}
	inLine := min(max(maxLead-fromHead, 0), fromBody)
	if inLine < fromBody {
		copy(record[fromHead+inLine:], body[inLine:fromBody])
	}
	copy(record[copy(record, head):], body[:inLine])
	length := uint64(fromHead + fromBody)
	w.publish(length, roundUp(w.tail+headerSize+length))
	return head[fromHead:], body[fromBody:]
}

// publish writes the header at the tail.
func (w *writer) publish(header, next uint64) {
	*w.header(next) = 0
	atomics.StoreRelease(w.header(w.tail), header)
	w.tail = next
}

// claimStep is how often, in bytes, a writer claims lines. The reader's prefetcher keeps taking
// the nearest ones back.
const claimStep = 8 * lineSize

// claimAhead fetches the lines for the next records of some size. The reader has them from the
// last time, and each record would wait for its own in turn. A string move does not need this,
// and in a conversation of short records it would only hold up the answer.
func (w *writer) claimAhead(size uint64) {
	offset, heard := w.tail%ringSize, atomic.LoadUint64(w.answers)
	n := min(2*max(size, 2*claimStep), w.free+ringSize-w.tail, ringSize-offset)
	if n > lineSize && (size >= claimStep || heard == w.heard) {
		prefetch.ToWrite(w.data[offset+lineSize : offset+n]) // all but the line that the reader polls
	}
	w.claimed, w.heard = w.tail, heard
}

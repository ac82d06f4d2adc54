package mlx5sim

import "hash/maphash"

// sendQueue is a ring of send entries, and the device's notes on those that
// software has rung and not yet been told about.
type sendQueue struct {
	ring    region
	logSize uint8
	posted  word

	fetched  uint16 // the ring's counter after the last entry in entries
	released uint16 // and after the last entry that a CQE gave back

	// entries[:retired] are done but unsignaled, so still the device's, and
	// entries[retired:issued] are under way.
	entries         fifo[sendEntry]
	retired, issued int
	awaited         int  // responses that have not arrived
	detoured        int  // writes that have not
	halted          bool // an issued entry failed
}

type sendEntry struct {
	control  control
	index    uint16
	checksum uint64

	status   syndrome
	length   int
	awaiting bool   // a response
	detoured bool   // a write that adaptive routing keeps on its way
	due      uint64 // the pass in which either may arrive
	old      uint64 // what an atomic found
}

var checksumSeed = maphash.MakeSeed()

func (sq *sendQueue) start(counter uint16) {
	*sq = sendQueue{ring: sq.ring, logSize: sq.logSize, posted: sq.posted, fetched: counter, released: counter}
}

func (sq *sendQueue) offset(index uint16) uint64 {
	return uint64(index&(1<<sq.logSize-1)) * blockSize
}

// read copies the start of the entry at index, following it round the ring.
func (sq *sendQueue) read(dst []byte, index uint16) {
	off := sq.offset(index)
	n := min(uint64(len(dst)), sq.ring.size-off)
	sq.ring.read(dst[:n], off)
	sq.ring.read(dst[n:], 0)
}

// load copies an entry into r, and returns its checksum.
func (sq *sendQueue) load(r *request, e *sendEntry) uint64 {
	b := r.raw[:max(segmentSize, e.control.size())]
	sq.read(b, e.index)
	return maphash.Bytes(checksumSeed, b)
}

// intact loads an entry and checks that it is as it was when it was rung.
func (q *qp) intact(e *sendEntry) bool {
	if q.sq.load(&q.adapter.fabric.request, e) == e.checksum {
		return true
	}
	q.adapter.violate("QP %#x: send entry %#x changed between its doorbell and its completion", q.num, e.index)
	return false
}

// hasPosts reports whether the doorbell record shows new entries. Where doorbells
// are heard it is they that start a fetch, unless all is to be flushed.
func (q *qp) hasPosts() bool {
	sq := &q.sq
	return q.fetching && (q.polled || q.isFlushing()) && uint16(sq.posted.load()) != sq.fetched
}

// fetch notes the entries up to the doorbell record.
func (q *qp) fetch() bool {
	if !q.hasPosts() {
		return false
	}
	q.fetchUpTo(uint16(q.sq.posted.load()))
	return true
}

func (q *qp) fetchUpTo(posted uint16) {
	sq := &q.sq
	if used, size := posted-sq.released, 1<<sq.logSize; int(used) > size || used < sq.fetched-sq.released {
		q.abandon("its send queue of %d blocks overran: the doorbell record says %#x, and completions have released up to %#x",
			size, posted, sq.released)
		return
	}
	if q.adapter.faults.RetireOnly && sq.entries.len() == 0 && !q.isFlushing() {
		q.skipUpTo(posted)
		return
	}
	for sq.fetched != posted {
		e := sendEntry{index: sq.fetched}
		sq.read(e.control[:], e.index)
		if e.control.blocks() > posted-sq.fetched {
			q.abandon("the doorbell record, %#x, points inside send entry %#x", posted, e.index)
			return
		}
		e.checksum = sq.load(&q.adapter.fabric.request, &e)
		*sq.entries.push() = e
		sq.fetched += e.control.blocks()
	}
}

// skipUpTo completes entries unseen, for [Faults.RetireOnly].
func (q *qp) skipUpTo(posted uint16) {
	sq := &q.sq
	var run []byte // the ring from the next entry to the end of its page
	for sq.fetched != posted {
		if len(run) == 0 {
			off := sq.offset(sq.fetched)
			run = sq.ring.at(off, int(sq.ring.size-off))
		}
		c, index := (*control)(run), sq.fetched
		blocks := min(c.blocks(), posted-index)
		sq.fetched += blocks
		run = run[min(len(run), int(blocks)*blockSize):]
		q.adapter.stats.Retired++
		if c.signaled() {
			sq.released = sq.fetched
			q.completeRequest(&cqe{}, cqeRequest, c.opcode(), index)
		}
	}
}

// abandon gives up on a send queue that no longer makes sense.
func (q *qp) abandon(format string, args ...any) {
	q.adapter.violate("QP %#x: "+format, append([]any{q.num}, args...)...)
	q.raise(eventQPFatal)
	q.enterError()
	q.fetching = false
}

// releaseRetired gives the retired entries back to software.
func (q *qp) releaseRetired() {
	sq := &q.sq
	for i := range sq.retired - 1 { // the last has just been checked
		q.intact(sq.entries.at(i))
	}
	last := sq.entries.at(sq.retired - 1)
	sq.released = last.index + last.control.blocks()
	sq.entries.drop(sq.retired)
	sq.issued -= sq.retired
	sq.retired = 0
}

func (q *qp) completeRequest(e *cqe, kind byte, op opcode, index uint16) {
	e.setHeader(kind, q.num, q.userIndex, index)
	e.setOpcode(op)
	q.sendCQ.post(e)
}

package mlx5sim

import "errors"

// recvQueue is a ring or linked list of scatter lists: a queue pair's own, or
// the body of a shared one.
type recvQueue struct {
	ring      region
	logSize   uint8
	logStride uint8
	linked    bool
	hasHeader bool // each entry starts with a segment that names the next
	pd        uint32

	// In a multi-packet queue, each entry's buffer has so many strides of a size.
	strides, strideSize int

	posted word
	recvPosition
}

// recvPosition is where the next message goes.
type recvPosition struct {
	consumed uint16
	next     uint16 // in a linked list, the index of the entry to use next
	stride   uint16
}

// srq is a shared receive queue: an RMP, an XRC SRQ, or an XRQ.
type srq struct {
	object
	recvQueue
	createdBy uint32 // the command, which tells the three apart
	limit     uint16 // an event is due when fewer entries than this are left

	// An XRC SRQ and an XRQ complete messages themselves.
	cq        *cq
	userIndex uint32
	xrcd      uint32
	tags      *tagList
}

// recvEntry is a receive entry that a message has taken.
type recvEntry struct {
	counter uint16
	list    []byte // data segments
	from    recvPosition
}

func (rq *recvQueue) start(counter uint16) {
	rq.recvPosition = recvPosition{consumed: counter, next: counter & (1<<rq.logSize - 1)}
}

func (rq *recvQueue) available() uint16 { return uint16(rq.posted.load()) - rq.consumed }

// take removes the next entry or stride, whose list it copies into scratch.
func (rq *recvQueue) take(scratch *[maxRecvEntry]byte) recvEntry {
	e := recvEntry{counter: rq.consumed, list: scratch[:1<<rq.logStride], from: rq.recvPosition}
	if rq.linked {
		e.counter = rq.next
	}
	rq.consumed++
	rq.ring.read(e.list, uint64(e.counter&(1<<rq.logSize-1))<<rq.logStride)
	if rq.hasHeader {
		rq.next, e.list = be.Uint16(e.list[2:]), e.list[segmentSize:]
	}
	if rq.strides > 0 {
		e.list, rq.stride = listFrom(e.list, int(e.from.stride)*rq.strideSize), 0
	}
	if int(e.from.stride)+1 < rq.strides {
		rq.recvPosition = e.from
		rq.stride++
	}
	return e
}

// receiver is where a message for a queue pair goes.
type receiver struct {
	qp        *qp
	queue     *recvQueue // nil if the queue pair has none
	shared    *srq
	cq        *cq
	userIndex uint32

	packetFlags int // of the packet at hand, in a multi-packet queue
}

func (q *qp) receiver(shared *srq) receiver {
	r := receiver{qp: q, queue: q.rq, shared: shared, cq: q.recvCQ, userIndex: q.userIndex}
	if shared != nil {
		r.queue = &shared.recvQueue
		if shared.cq != nil {
			r.cq, r.userIndex = shared.cq, shared.userIndex
		}
	}
	return r
}

// take returns the next receive entry, if software has posted one.
func (r *receiver) take() (e recvEntry, ok bool) {
	if r.queue == nil {
		return e, false
	}
	a, rq := r.qp.adapter, r.queue
	left := rq.available()
	switch size := 1 << rq.logSize; {
	case left == 0:
		return e, false
	case int(left) > size:
		a.violate("the receive queue of QP %#x overran: %d entries are posted to a ring of %d", r.qp.num, left, size)
		return e, false
	case rq.linked && int(rq.next) >= size:
		a.violate("the receive queue of QP %#x links to entry %d of %d", r.qp.num, rq.next, size)
		return e, false
	}
	a.stats.Receives++
	if s := r.shared; s != nil && left <= s.limit {
		s.limit = 0
		a.host.raise(event{kind: eventSRQLimit, object: &s.object})
	}
	return rq.take(&a.fabric.recvEntry), true
}

// putBack undoes the last take.
func (r *receiver) putBack(e recvEntry) {
	r.queue.recvPosition = e.from
	r.qp.adapter.stats.Receives--
}

// buffer returns the first n bytes of a scatter list.
func (r *receiver) buffer(list []byte, n int) (*iovec, syndrome) {
	q := r.qp
	v := q.adapter.fabric.remote.reset()
	for ; v.size < n; list = list[segmentSize:] {
		if len(list) == 0 || be.Uint32(list[4:]) == endOfList {
			return nil, q.fail(errLocalLength, "a message of %d bytes met a receive entry of %d", n, v.size)
		}
		seg := parseDataSegment(list)
		if err := q.translate(v, r.queue.pd, localWrite, seg.key, seg.addr, min(seg.length, n-v.size)); errors.Is(err, errPageFault) {
			return nil, awaitsPages
		} else if err != nil {
			return nil, q.fail(errLocalProtection, "receive buffer at %#x under key %#x: %v", seg.addr, seg.key, err)
		}
	}
	return v, success
}

// scatterMessage puts a message in its CQE, if the queue pair asks for that and
// it fits. A DCT keeps it clear of the sender's address.
func (q *qp) scatterMessage(e *cqe, data *iovec) bool {
	if q.isTarget() && data.size > 0 && data.size <= q.messageScatter {
		e.scatter64(data)
		return true
	}
	return e.scatter(data, q.messageScatter)
}

func (r *receiver) complete(e *cqe, kind byte, counter uint16) {
	e.setHeader(kind, r.qp.num, r.userIndex, counter)
	r.cq.post(e)
}

func (r *receiver) completeWithError(s syndrome, counter uint16) {
	var e cqe
	e.setSyndrome(s)
	r.complete(&e, cqeReceiveError, counter)
}

// flush completes one entry unused, and reports whether there was one.
func (r *receiver) flush() bool {
	e, ok := r.take()
	if ok {
		r.completeWithError(errFlushed, e.counter)
	}
	return ok
}

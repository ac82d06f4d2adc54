package mlx5sim

import (
	"fmt"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// qp is a queue pair: a requester, which carries out its send queue, and a
// responder, which answers its peer's requests.
type qp struct {
	object
	adapter   *Adapter
	kind      uint32
	state     uint32
	pd        uint32
	uar       uint32
	xrcd      uint32
	userIndex uint32

	sq             sendQueue
	rq             *recvQueue
	srq            *srq
	sendCQ, recvCQ *cq
	// The longest response and message that go in a CQE.
	responseScatter, messageScatter int
	// offloadsRendezvous gives the requester to the device's tag matching.
	offloadsRendezvous bool
	dc                 dcTarget
	talksTo            datagramAddress // if it is a DCI

	attributes

	fetching     bool // the send queue exists, and its state takes entries
	polled       bool // doorbells go unheard
	retry        retryState
	peer         *qp // that answered last
	delivered    int // bytes of the message at hand that a multi-packet queue has taken
	heldWrites   fifo[heldWrite]
	heldBytes    int
	rendezvous   fifo[rendezvous]
	lastWQEIsDue bool

	active     bool
	lastWork   uint64
	watchIndex int
}

// qpTypeEthernet marks a send queue of Linux's network driver, whose frames go
// nowhere. No QP context can hold the value.
const qpTypeEthernet = 0x100

func (q *qp) isDatagram() bool {
	return q.kind == mlx5ifc.QPTypeUD || q.kind == mlx5ifc.QPTypeQP0 || q.kind == mlx5ifc.QPTypeQP1
}

// isReliable is false for a DCT, which has no connection that could break.
func (q *qp) isReliable() bool {
	return q.kind == mlx5ifc.QPTypeRC || q.kind == mlx5ifc.QPTypeXRC || q.isInitiator()
}

func (q *qp) isConnected() bool { return q.isReliable() || q.kind == mlx5ifc.QPTypeUC }

func (q *qp) isReceiving() bool {
	return q.state == mlx5ifc.QPStateRTR || q.state == mlx5ifc.QPStateRTS || q.state == mlx5ifc.QPStateSqer
}

func (q *qp) isFlushing() bool {
	return q.state == mlx5ifc.QPStateErr || q.state == mlx5ifc.QPStateSqer
}

func (q *qp) setState(state uint32) {
	q.state = state
	q.fetching = q.sq.ring.size > 0 && (state == mlx5ifc.QPStateRTS || q.isFlushing())
}

// hasNews reports whether software has given a quiet queue pair something to do.
func (q *qp) hasNews() bool {
	return q.hasPosts() || q.state == mlx5ifc.QPStateErr && q.rq != nil && q.rq.available() > 0
}

// busy reports whether something waits for another party or a later pass.
func (q *qp) busy() bool {
	return q.sq.retired < q.sq.entries.len() || q.heldWrites.len() > 0 || q.rendezvous.len() > 0 || q.lastWQEIsDue
}

// serve does all that the queue pair can do now.
func (q *qp) serve() (worked bool) {
	worked = q.fetch()
	for q.retire() || q.issue() || q.placeDueWrite() || q.advanceRendezvous() {
		worked = true
	}
	if q.isFlushing() {
		worked = q.flush() || worked
	}
	return worked
}

// enterError stops the queue pair. Its entries are flushed in the next pass.
func (q *qp) enterError() {
	if q.state == mlx5ifc.QPStateErr || q.isTarget() {
		return
	}
	q.placeWrites()
	if q.srq != nil && q.isReceiving() && q.adapter.faults.FlushReceives {
		r := q.receiver(q.srq)
		r.flush()
	}
	q.setState(mlx5ifc.QPStateErr)
	q.lastWQEIsDue = q.srq != nil
	q.activate()
}

// flush completes every entry with an error, signaled or not.
func (q *qp) flush() (worked bool) {
	sq := &q.sq
	worked = q.fetch()
	for sq.retired < sq.entries.len() {
		q.failOldest(errFlushed)
		worked = true
	}
	sq.awaited, sq.detoured, sq.halted = 0, 0, false
	if q.state != mlx5ifc.QPStateErr {
		return worked
	}
	for r := q.receiver(nil); r.flush(); {
		worked = true
	}
	worked = q.cancelRendezvous() || worked
	if q.lastWQEIsDue {
		q.lastWQEIsDue = false
		q.drainCQs()
		q.raise(eventLastWQE)
		worked = true
	}
	return worked
}

func (q *qp) drainCQs() {
	for _, c := range [...]*cq{q.sendCQ, q.receiver(q.srq).cq} {
		if c != nil {
			c.drain()
		}
	}
}

// reset forgets all work without completing it.
func (q *qp) reset() {
	q.placeWrites()
	q.drainCQs()
	q.setState(mlx5ifc.QPStateRST)
	q.attributes, q.retry, q.peer = attributes{port: q.adapter.port}, retryState{}, nil
	q.rendezvous, q.lastWQEIsDue, q.delivered = fifo[rendezvous]{}, false, 0
	q.sq.start(q.adapter.cfg.WQCounter)
	if q.rq != nil {
		q.rq.start(q.adapter.cfg.WQCounter)
	}
}

func (q *qp) release() {
	q.reset()
	q.adapter.fabric.forget(q)
}

func (q *qp) raise(kind eventType) { q.adapter.host.raise(event{kind: kind, object: &q.object}) }

// fail logs why a request ends with s, and returns s.
func (q *qp) fail(s syndrome, format string, args ...any) syndrome {
	if q.adapter.cfg.Log != nil {
		q.adapter.logf("QP %#x: syndrome %#x: %s", q.num, s, fmt.Sprintf(format, args...))
	}
	return s
}

// malformed reports a send entry that no card could make sense of.
func (q *qp) malformed(format string, args ...any) syndrome {
	raw := q.adapter.fabric.request.raw[:]
	raw = raw[:min(max(segmentSize, (*control)(raw).size()), blockSize)]
	q.adapter.violate("QP %#x: bad send entry %x: %s", q.num, raw, fmt.Sprintf(format, args...))
	return errLocalOperation
}

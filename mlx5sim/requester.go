package mlx5sim

import (
	"time"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// These outcomes never reach a CQE: the requester tries again, or gives up with
// errRetryExceeded or errRNRExceeded.
const (
	awaitsPages  syndrome = 0xfc // at either end, which uses up no retries
	peerNotReady syndrome = 0xfd // no answer, though one may come
	peerGone     syndrome = 0xfe // no answer, and none will
	peerRNR      syndrome = 0xff
)

const (
	psnMask         = 1<<24 - 1
	endlessRNRRetry = 7
)

// retryState times the attempts at one request.
type retryState struct {
	cause syndrome
	since time.Duration

	// dropped is set while the request is lost, along with the send entries up to
	// sentUpTo, because the peer was not ready. It is sent again at resendAt.
	dropped  bool
	sentUpTo uint16
	resendAt time.Duration
}

// issue starts the next request, if it can start.
func (q *qp) issue() bool {
	sq := &q.sq
	if sq.issued == sq.entries.len() || q.state != mlx5ifc.QPStateRTS || sq.halted || q.adapter.faults.Stall {
		return false
	}
	e := sq.entries.at(sq.issued)
	if q.mustWait(&e.control) || q.isInitiator() && !q.turnToTargetOf(e) {
		return false
	}
	if e.control.opcode() == opWrite && q.takesAnyRoute() {
		e.due, e.detoured = q.adapter.fabric.dawdle()
	}
	if e.detoured {
		sq.detoured++
	} else if !q.attempt(e) {
		return false
	}
	sq.issued++
	return true
}

// attempt carries out a request, and reports whether that has an outcome.
func (q *qp) attempt(e *sendEntry) bool {
	if q.awaitsResend() {
		return false
	}
	s, again := q.settle(q.execute(e))
	if again {
		return false
	}
	e.status, q.sq.halted = s, q.sq.halted || s != success
	if s == success {
		q.adapter.stats.count(&e.control)
	}
	return true
}

// takesAnyRoute reports whether adaptive routing may delay a write.
func (q *qp) takesAnyRoute() bool {
	return q.adapter.cfg.AdaptiveRouting && !q.forcesOrder && q.isReliable() && q.peer != nil
}

// awaitsResend reports whether a request that the peer dropped is still lost.
// Two things send it again: the timeout, and a later packet, which a peer that has
// become ready answers with a sequence error.
func (q *qp) awaitsResend() bool {
	r, sq := &q.retry, &q.sq
	if !r.dropped {
		return false
	}
	for i := sq.entries.len() - 1; r.sentUpTo != sq.fetched && i >= 0; i-- {
		if e := sq.entries.at(i); e.control.opcode() != opNOP {
			return false
		} else if e.index == r.sentUpTo {
			break
		}
	}
	if q.path.timeout == 0 || q.adapter.fabric.now() < r.resendAt {
		return true
	}
	q.adapter.stats.Timeouts++
	r.dropped = false
	return false
}

func (s *Stats) count(c *control) {
	switch op := c.opcode(); {
	case op.isSend():
		s.Sends++
	case op.isWrite():
		s.Writes++
	case op == opRead:
		s.Reads++
	case op.isAtomic():
		s.Atomics++
	case op == opNOP:
		s.NOPs++
	}
	if c.fence() != fenceNone {
		s.Fenced++
	}
}

// mustWait applies fences and the limit on outstanding reads and atomics.
func (q *qp) mustWait(c *control) bool {
	if op := c.opcode(); q.sq.detoured > 0 && (c.fence() == fenceStrong || op != opWrite && !op.hasResponse()) {
		return true
	}
	if q.sq.awaited == 0 {
		return false
	}
	return c.fence() > fenceSmall || c.opcode().hasResponse() && q.sq.awaited >= q.requestDepth
}

// decode checks an entry, and leaves it decoded in the fabric's request.
func (q *qp) decode(e *sendEntry) (*request, syndrome) {
	r, c := &q.adapter.fabric.request, &e.control
	switch {
	case !q.intact(e):
		return r, errLocalOperation
	case c.size() == 0:
		return r, q.malformed("its size is 0")
	case c.index() != e.index:
		return r, q.malformed("it is number %#x of the queue", e.index)
	case c.qpn() != q.num:
		return r, q.malformed("it names another QP")
	case q.kind == qpTypeEthernet:
		r.op = opNOP
		return r, success
	}
	return r, q.parse(r, c.size())
}

func (q *qp) execute(e *sendEntry) syndrome {
	r, s := q.decode(e)
	switch {
	case s != success || r.op == opNOP:
		return s
	case r.op == opUMR:
		return q.modifyKey(r)
	case r.op == opTagList:
		return q.changeTagList(r)
	}
	e.length = r.data.size
	switch {
	case q.isDatagram():
		return q.sendDatagram(r)
	case r.data.size > q.maxMessage:
		return q.fail(errLocalLength, "%d bytes are more than the context's log_msg_max allows", r.data.size)
	}
	e.old, s = q.transmit(r, r.data.size)
	if !q.isReliable() {
		return success
	}
	if s == success && r.op.hasResponse() {
		e.awaiting, e.due = true, q.adapter.due()
		q.sq.awaited++
	}
	return s
}

// transmit takes a request for length bytes to the peer. For an atomic it
// returns the old value.
func (q *qp) transmit(r *request, length int) (old uint64, s syndrome) {
	peer, s := q.reach(r)
	if s != success {
		return 0, s
	}
	q.peer = peer
	old, s = peer.respond(q, r, length)
	if s == success {
		packets := max(1, (length+q.mtu.Bytes()-1)>>(7+q.mtu))
		q.sendPSN = (q.sendPSN + uint32(packets)) & psnMask
		peer.recvPSN = q.sendPSN
		q.countRequest(peer, r.op, packets, length)
	}
	return old, s
}

// settle decides whether to try a request again, and else its final status. In
// process a peer that is gone for good fails it at once, to keep tests quick.
func (q *qp) settle(s syndrome) (final syndrome, again bool) {
	if s <= awaitsPages {
		q.retry = retryState{}
		return s, s == awaitsPages
	}
	if s == peerNotReady && !q.retry.dropped {
		q.retry.resendAt = q.adapter.fabric.now() + q.path.timeout.Duration()
	}
	q.retry.dropped, q.retry.sentUpTo = s == peerNotReady, q.sq.fetched
	final, limit := errRetryExceeded, q.path.timeout.Duration()*time.Duration(q.retries+1)
	switch {
	case s == peerRNR && q.rnrRetries == endlessRNRRetry, s != peerRNR && limit == 0:
		return s, true
	case s == peerRNR:
		final, limit = errRNRExceeded, q.peer.rnrTimer.Duration()*time.Duration(q.rnrRetries)
	case s == peerGone && q.polled:
		limit = 0
	}
	now := q.adapter.fabric.now()
	if q.retry.cause != final {
		q.retry.cause, q.retry.since = final, now
	}
	if now-q.retry.since < limit {
		return s, true
	}
	q.retry = retryState{}
	return q.fail(final, "QP %#x did not take the request", q.remoteQPN), false
}

// retire finishes the oldest request under way, if it has ended.
func (q *qp) retire() bool {
	sq := &q.sq
	if sq.retired == sq.issued || q.isFlushing() {
		return false
	}
	e := sq.entries.at(sq.retired)
	if e.detoured {
		if !q.adapter.fabric.isDue(e.due) || !q.attempt(e) {
			return false
		}
		e.detoured = false
		sq.detoured--
	}
	var entry cqe
	if e.awaiting {
		if !q.responseIsDue(e.due) {
			return false
		}
		s := q.takeResponse(e, &entry)
		if s == awaitsPages {
			return false
		}
		e.status = s
		sq.awaited--
	}
	if e.status != success {
		q.failOldest(e.status)
		if q.isReliable() || q.kind == qpTypeEthernet {
			q.enterError()
		} else {
			q.setState(mlx5ifc.QPStateSqer)
		}
		return true
	}
	sq.retired++
	op, index := e.control.opcode(), e.index
	if e.control.signaled() {
		if !op.isAtomic() || q.adapter.cfg.PlainCQEReplies {
			entry.setByteCount(e.length)
		}
		q.releaseRetired()
		q.completeRequest(&entry, cqeRequest, op, index)
	} else if op == opTagList { // which complete, if at all, on the tag list's CQ
		q.releaseRetired()
	}
	return true
}

func (q *qp) responseIsDue(due uint64) bool {
	return !q.adapter.faults.HoldResponses && q.adapter.fabric.isDue(due)
}

// takeResponse delivers the answer to a read or atomic. A read looks at the
// peer's memory only now, which is as late as it may.
func (q *qp) takeResponse(e *sendEntry, entry *cqe) syndrome {
	r, s := q.decode(e)
	if s != success {
		return s
	}
	limit := 0
	if e.control.signaled() {
		limit = q.responseScatter
	}
	if r.op != opRead {
		q.adapter.deliverOldValue(e, entry, limit, r.data)
		return success
	}
	response, s := q.fetchRead(r, e.length)
	if s == success && !entry.scatter(response, limit) {
		r.data.fill(response)
	}
	return s
}

// fetchRead returns the peer's memory for a read that it accepted earlier. A
// peer that failed on a later request of ours had answered this one first.
func (q *qp) fetchRead(r *request, length int) (*iovec, syndrome) {
	peer := q.peer
	answers := peer.isReceiving() || q.sq.halted && peer.state == mlx5ifc.QPStateErr
	if !answers || !q.port.reaches(peer.port) {
		return nil, q.fail(errRetryExceeded, "QP %#x never answered a read", q.remoteQPN)
	}
	if length > 0 {
		peer.placeWrites()
	}
	return peer.target(r, remoteRead, length)
}

// failOldest completes the oldest unfinished request with an error.
func (q *qp) failOldest(s syndrome) {
	sq := &q.sq
	e := sq.entries.at(sq.retired)
	op, index := e.control.opcode(), e.index
	sq.retired++
	sq.issued = max(sq.issued, sq.retired)
	q.releaseRetired()
	var entry cqe
	entry.setSyndrome(s)
	q.completeRequest(&entry, cqeRequestError, op, index)
}

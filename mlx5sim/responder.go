package mlx5sim

import (
	"errors"
	"slices"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// heldWrite is a write that has been acknowledged but is not yet in memory.
type heldWrite struct {
	target iovec
	data   []byte
	due    uint64
}

const (
	maxHeldBytes = 64 << 20
	// heldWriteCost counts against that limit besides a write's data.
	heldWriteCost = 128
)

// respond carries out a request of the peer, from.
func (q *qp) respond(from *qp, r *request, length int) (old uint64, s syndrome) {
	switch {
	case q.mtu != from.mtu && length > min(q.mtu, from.mtu).Bytes():
		return 0, q.reject(errInvalidRequest, "its MTU is %v and its peer's %v", q.mtu, from.mtu)
	case r.op.hasResponse() && from.sq.awaited >= q.responseDepth:
		return 0, q.reject(errInvalidRequest, "more than %d reads and atomics at once", q.responseDepth)
	case q.kind == mlx5ifc.QPTypeXRC && q.sharedQueueFor(r) == nil:
		return 0, q.reject(errInvalidRequest, "its XRC domain has no SRQ %#x", r.srqn)
	case r.op.isSend():
		return 0, q.receive(from, r)
	case r.op.isWrite():
		return 0, q.write(from, r)
	case r.op == opRead:
		_, s = q.target(r, remoteRead, length)
		return 0, s
	case !r.atomic.allowedBy(q.atomicMode) || r.remoteAddr%uint64(length) != 0:
		return 0, q.reject(errInvalidRequest, "an atomic of %d bytes at %#x, in atomic mode %d", length, r.remoteAddr, q.atomicMode)
	}
	target, s := q.target(r, remoteAtomic, length)
	if s != success {
		return 0, s
	}
	q.placeWrites()
	return r.atomic.apply(target), success
}

// reject refuses a request. That ends a reliable connection; an unreliable one
// just drops it.
func (q *qp) reject(s syndrome, format string, args ...any) syndrome {
	if q.isReliable() && q.isReceiving() {
		if s == errRemoteAccess {
			q.raise(eventAccessError)
		} else {
			q.raise(eventInvalidRequest)
		}
		q.enterError()
	}
	return q.fail(s, "refused a request: "+format, args...)
}

// sharedQueueFor returns the shared receive queue that a request goes to.
func (q *qp) sharedQueueFor(r *request) *srq {
	if q.kind != mlx5ifc.QPTypeXRC {
		return q.srq
	}
	if s := q.adapter.srqs.get(r.srqn); s != nil && s.createdBy == mlx5ifc.OpCreateXRCSRQ && s.xrcd == q.xrcd {
		return s
	}
	return nil
}

// target returns the memory that a request names. No key is needed for none.
func (q *qp) target(r *request, need access, length int) (*iovec, syndrome) {
	if q.access&need == 0 {
		return nil, q.reject(errInvalidRequest, "it does not enable opcode %#x", r.op)
	}
	v := q.adapter.fabric.remote.reset()
	if length == 0 {
		return v, success
	}
	pd := q.pd
	if s := q.sharedQueueFor(r); s != nil && q.kind == mlx5ifc.QPTypeXRC {
		pd = s.pd
	}
	if err := q.translate(v, pd, need, r.remoteKey, r.remoteAddr, length); errors.Is(err, errPageFault) {
		return nil, awaitsPages
	} else if err != nil {
		return nil, q.reject(errRemoteAccess, "%d bytes at %#x under rkey %#x: %v", length, r.remoteAddr, r.remoteKey, err)
	}
	return v, success
}

func (q *qp) write(from *qp, r *request) syndrome {
	target, s := q.target(r, remoteWrite, r.data.size)
	if s != success {
		return s
	}
	if r.op == opWriteImm {
		return q.writeAndNotify(from, r, target)
	}
	if target.unpinned {
		q.placeWrites()
		target.fill(r.data)
		return success
	}
	due, held := q.adapter.due(), q.adapter.faults.Delay > 0 || q.heldWrites.len() > 0
	if q.adapter.cfg.RelaxedKeysOnly { // so one that is not held overtakes those that are
		due, held = q.adapter.fabric.dawdle()
	}
	if !held && !q.adapter.faults.HoldWrites {
		target.fill(r.data)
		return success
	}
	w := q.heldWrites.push()
	w.target.pieces = append(w.target.pieces[:0], target.pieces...)
	w.data = slices.Grow(w.data[:0], r.data.size)[:r.data.size]
	w.due = due
	r.data.read(w.data)
	for q.heldBytes += len(w.data) + heldWriteCost; q.heldBytes > maxHeldBytes; {
		q.placeOldestWrite()
	}
	q.activate()
	return success
}

func (q *qp) writeAndNotify(from *qp, r *request, target *iovec) syndrome {
	to := q.receiver(q.sharedQueueFor(r))
	slot, ok := to.takeForMessage()
	if !ok {
		return peerRNR
	}
	target.fill(r.data)
	var e cqe
	to.complete(&e, q.describe(&e, from, r), slot.counter)
	return success
}

func (q *qp) placeOldestWrite() {
	w := q.heldWrites.at(0)
	w.target.write(w.data)
	q.heldBytes -= len(w.data) + heldWriteCost
	if cap(w.data) > 16*pageSize { // or every slot would end up keeping the largest
		*w = heldWrite{}
	}
	q.heldWrites.drop(1)
}

func (q *qp) placeDueWrite() bool {
	if q.heldWrites.len() == 0 || q.adapter.faults.HoldWrites || !q.adapter.fabric.isDue(q.heldWrites.at(0).due) {
		return false
	}
	q.placeOldestWrite()
	return true
}

func (q *qp) placeWrites() {
	for q.heldWrites.len() > 0 {
		q.placeOldestWrite()
	}
}

func (a *Adapter) placeAllWrites() {
	for _, q := range a.fabric.active {
		if q.adapter == a {
			q.placeWrites()
		}
	}
}

// takeForMessage takes a receive entry, whose completion promises that earlier
// writes are in memory.
func (r *receiver) takeForMessage() (e recvEntry, ok bool) {
	if !r.qp.adapter.faults.RNR {
		e, ok = r.take()
	}
	if !ok {
		r.qp.adapter.stats.RNRs++
		r.qp.counts().outOfBuffer++
		return e, false
	}
	r.qp.placeWrites()
	return e, true
}

// describe fills in what a receive completion says of a request from a
// connected peer, and returns its kind.
func (q *qp) describe(e *cqe, from *qp, r *request) (kind byte) {
	if q.isTarget() {
		q.describeInitiator(e, from)
	} else if !q.adapter.cfg.RoCE {
		e.setSource(from.port.lid, from.num, from.path.sl, false)
	}
	return e.setMessage(r, r.data.size)
}

func (e *cqe) setMessage(r *request, length int) (kind byte) {
	e.setByteCount(length)
	if r.solicited {
		e.setFlag(cqeSolicited)
	}
	if r.op == opSend {
		e.setImmediate(defaultPkey) // the field holds that instead
		return cqeSend
	}
	e.setImmediate(r.imm)
	switch r.op {
	case opSendImm:
		return cqeSendImm
	case opSendInv:
		return cqeSendInv
	}
	return cqeWriteImm
}

func (q *qp) receive(from *qp, r *request) syndrome {
	to := q.receiver(q.sharedQueueFor(r))
	if to.shared != nil && to.shared.tags != nil {
		return to.receiveTagged(from, r)
	}
	var e cqe
	return to.receive(&e, from, r)
}

// receive puts a message in the next receive entry.
func (r *receiver) receive(e *cqe, from *qp, msg *request) syndrome {
	q := r.qp
	slot, ok := r.takeForMessage()
	if !ok {
		return peerRNR
	}
	buffer, s := r.buffer(slot.list, msg.data.size)
	if s == awaitsPages {
		r.putBack(slot)
		return s
	}
	if s == success && msg.op == opSendInv {
		s = q.invalidate(msg.imm, r.queue.pd)
	}
	if s != success {
		return r.failMessage(s, slot.counter)
	}
	kind := q.describe(e, from, msg)
	if r.packetFlags != 0 {
		e.setStride(slot.from.stride, r.packetFlags|msg.data.size)
	}
	if r.hasPartOfMessage() || !q.scatterMessage(e, msg.data) {
		buffer.fill(msg.data)
	}
	r.complete(e, kind, slot.counter)
	return success
}

// failMessage completes a message that cannot be stored, and returns what its
// sender is told.
func (r *receiver) failMessage(s syndrome, counter uint16) syndrome {
	r.completeWithError(s, counter)
	return r.stop(s)
}

func (r *receiver) stop(s syndrome) syndrome {
	r.qp.enterError()
	if s == errLocalLength {
		return errInvalidRequest
	}
	return errRemoteOperation
}

func (q *qp) invalidate(key, pd uint32) syndrome {
	k := q.adapter.validKey(key)
	if k == nil || k.pd != pd || !k.invalidatable || !k.usableBy(q) {
		return q.fail(errLocalProtection, "a peer may not invalidate key %#x", key)
	}
	q.adapter.placeAllWrites()
	k.free = true
	return success
}

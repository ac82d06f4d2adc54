package core

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A transfer is a request that waits in a lane: a put, get, atomic or flush, or
// the data of a rendezvous. It leaves the lane's list when its last piece is
// posted, so any number are in flight at once.

const (
	// minZcopy is the shortest transfer that is worth moving in place.
	minZcopy = 1 << 10
	// maxPiece bounds how long one uct operation keeps the worker or the wire.
	maxPiece = 1 << 20
	// maxRound bounds what one transfer has in flight, and so how long a
	// canceled one takes to end.
	maxRound = 8 << 20
)

// transferState is the part of a Request that follows its operations in uct.
type transferState struct {
	lane    *lane
	key     *uct.RemoteKey
	offset  uint64
	round   int // bytes posted since comp was last idle
	atomic  atomicState
	comp    ucs.Completion
	resumed func(error) // resume, bound once
}

// startAccess queues the put or get of r's buffer.
func (ep *Endpoint) startAccess(r *Request, key *uct.RemoteKey, offset uint64) {
	r.transfer.key, r.transfer.offset = key, offset
	ep.w.holdMemory(r)
	ep.laneFor(len(r.buf)).enqueue(r)
}

func (l *lane) enqueue(r *Request) {
	r.transfer.lane, r.transfer.round = l, 0
	r.transfer.comp.Reset()
	l.transfers.push(r)
	// An idle lane has nothing else to give a turn to. Whatever stops this, kick
	// meets again.
	if l.ready && !l.busy && r.queue.prev == nil && r.kind != kindPush && l.ep.phase == open {
		_ = l.postTransfer(r)
		if l.transfers.head == nil {
			return
		}
	}
	l.kick()
}

// postTransfer posts the next piece of the lane's oldest transfer.
func (l *lane) postTransfer(r *Request) error {
	if r.kind == kindPush {
		return l.postPush(r)
	}
	if r.transfer.comp.Pending() == 0 {
		r.transfer.round = 0
	} else if r.transfer.round >= maxRound || r.kind == kindAtomic && r.transfer.atomic.fetch {
		return errIdle
	}
	r.transfer.comp.Done = nil // so that what finishes at once needs no callback
	last, err := l.postPiece(r)
	if r.transfer.comp.Pending() > 0 {
		r.resumeLater()
	}
	switch {
	case err == nil:
		r.state = begun
		if last {
			r.unlist()
			r.proceed()
		}
	case err == ucs.ErrNoResource || l.link.Err() != nil: //nolint:errorlint // never wrapped
		return err
	default:
		r.fail(err)
	}
	return nil
}

func (l *lane) postPiece(r *Request) (last bool, err error) {
	var n int
	switch r.kind {
	case kindFlush:
		return true, l.link.Flush(uct.FlushRemote, &r.transfer.comp)
	case kindAtomic:
		if r.transfer.atomic.emulated {
			return l.swapAgain(r)
		}
		return true, l.postAtomic(r)
	case kindPut:
		n, err = l.putPiece(r)
	default:
		n, err = l.getPiece(r)
	}
	if err == nil {
		r.moved, r.transfer.round = r.moved+n, r.transfer.round+n
	}
	return r.moved == len(r.buf), err
}

// inPlace returns the region of r's buffer, or nil if it must be copied.
func (r *Request) inPlace(limits *uct.Limits) *uct.Region {
	m := r.memory
	// A transport guards a buffer only if it is given its region.
	if m == nil || len(r.buf) < minZcopy && !m.family.guarded || limits.MaxZcopy == 0 || r.kind != kindPut && m.access&uct.ReadOnly != 0 {
		return nil
	}
	return m.usableRegion(r.ep.transport)
}

func (l *lane) putPiece(r *Request) (int, error) {
	limits, offset := &l.ep.transport.Put, r.transfer.offset+uint64(r.moved)
	if region := r.inPlace(limits); region != nil {
		piece := r.nextPiece(min(limits.MaxZcopy, maxPiece))
		return len(piece), l.link.PutZcopy(piece, region, r.transfer.key, offset, &r.transfer.comp)
	}
	piece, err := l.ep.w.stage(r.nextPiece(min(limits.MaxBcopy, maxPiece)))
	if err != nil {
		return 0, err
	}
	if limits.MaxShort >= limits.MaxBcopy { // the transport may then spare the copy
		return len(piece), l.link.PutShort(piece, r.transfer.key, offset)
	}
	return l.link.PutBcopy(len(piece), func(dst []byte) int { return mem.Copy(dst, piece) }, r.transfer.key, offset)
}

func (l *lane) getPiece(r *Request) (int, error) {
	limits, offset := &l.ep.transport.Get, r.transfer.offset+uint64(r.moved)
	if region := r.inPlace(limits); region != nil {
		piece := r.nextPiece(min(limits.MaxZcopy, maxPiece))
		return len(piece), l.link.GetZcopy(piece, region, r.transfer.key, offset, &r.transfer.comp)
	}
	piece := r.nextPiece(min(limits.MaxBcopy, maxPiece))
	return len(piece), l.link.GetBcopy(piece, r.transfer.key, offset, &r.transfer.comp)
}

func (r *Request) resumeLater() {
	if r.transfer.resumed == nil {
		r.transfer.resumed = r.resume
	}
	r.transfer.comp.Done = r.transfer.resumed
}

// resume is called when uct has ended all that r had posted.
func (r *Request) resume(err error) {
	switch {
	case r.state == draining:
		r.finish()
	case r.kind == kindPush: // the device was told to leave it alone
	case err != nil:
		if r.ep.phase == ended {
			err = r.ep.fate.cause
		}
		r.fail(err)
	case r.queue.list != nil:
		r.transfer.lane.kick()
	default:
		r.proceed()
	}
}

// fail ends a transfer with an error. A sender would wait for ever on a message
// that could not be read, so that takes the endpoint with it.
func (r *Request) fail(err error) {
	ep := r.ep
	if r.kind == kindRecv {
		ep.lose(err)
	}
	r.abort(err)
}

// proceed takes the step after the last piece, if that has ended.
func (r *Request) proceed() {
	switch ep := r.ep; {
	case r.transfer.comp.Pending() > 0:
	case r.kind == kindRecv:
		r.pulled()
	case r.kind == kindFlush && r.transfer.lane != &ep.main && ep.phase == ended:
		r.abort(ep.fate.cause)
	case r.kind == kindFlush && r.transfer.lane != &ep.main:
		ep.main.enqueue(r)
	default:
		r.succeed()
	}
}

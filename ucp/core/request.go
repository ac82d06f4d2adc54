package core

import (
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A Request tracks one operation at a time. The zero value is ready to use. If you reuse
// requests, operations allocate nothing. A Request must not be copied.
type Request struct {
	// Done, if set, is called when the operation ends: inside Progress or a
	// Close, never inside the call that posts it. Without it, an operation that
	// finishes at once is not Pending on return.
	Done func(*Request)

	state  state
	kind   kind
	err    error
	buf    []byte
	tag    uint64
	length int // the result
	moved  int // bytes of buf that are done or posted
	ep     *Endpoint
	memory *memoryUse // that buf lies in, and that cannot be closed meanwhile

	queue      queuePlace
	recv       recvState
	rendezvous rendezvousState
	transfer   transferState
}

// A state says where a request is. It goes down this list, and skips what its kind has
// no need of.
type state uint8

const (
	idle     state = iota
	posted         // in an Inbox, and not matched yet
	queued         // in a requestList, and not begun
	begun          // some of its data has moved
	waiting        // for the peer's answer
	draining       // over, but uct still holds its buffer
	ending         // over, but Done has yet to be called
)

// A kind says what a request does.
type kind uint8

const (
	kindSend kind = iota
	kindSendSync
	kindPush // a send whose receiver has asked for the data
	kindRecv // a receive that has been matched
	kindWrite
	kindCloseWrite
	kindRead
	kindPut
	kindGet
	kindAtomic
	kindFlush
	kindEvent // a Watch or Shutdown, which moves nothing
)

var (
	errRequestBusy = fmt.Errorf("%w: an operation needs a Request that is not pending", ucs.ErrInvalid)
	errCanceled    = fmt.Errorf("request was %w", ucs.ErrCanceled)
)

// Pending reports whether the operation still owns the request and its buffer.
// The other methods describe one that does not.
func (r *Request) Pending() bool { return r.state != idle }

// Err returns the operation's error.
func (r *Request) Err() error { return r.err }

// Len returns how many bytes were moved. After an error it is exact only for a
// Write and for a truncated receive.
func (r *Request) Len() int { return r.length }

// Bytes returns the part of the buffer that was moved.
func (r *Request) Bytes() []byte { return r.buf[:r.length] }

// Tag returns the tag of the message that a receive matched.
func (r *Request) Tag() uint64 { return r.tag }

// Sender returns the endpoint of the message that a receive matched.
func (r *Request) Sender() *Endpoint { return r.ep }

// Value returns the old value that an atomic operation fetched.
func (r *Request) Value() uint64 { return r.transfer.atomic.old | uint64(r.transfer.atomic.old32) }

// Release lets go of the last operation's buffer and endpoint, for a request
// that is kept for later.
func (r *Request) Release() {
	if r.state == idle {
		r.buf, r.length, r.ep, r.recv.inbox = nil, 0, nil, nil
	}
}

// Cancel asks for the operation to end early, with ucs.ErrCanceled. A message
// is never cut short or lost by it: one that is moving already ends as usual.
// Where the peer or the device must answer first, the request stays Pending
// until it has, or until the endpoint is closed.
func (r *Request) Cancel() {
	switch r.state {
	case posted:
		r.recv.inbox.unpost(r, errCanceled)
	case queued:
		r.interrupt()
	case begun:
		r.cancelBegun()
	case waiting:
		r.cancelWaiting()
	}
}

func (r *Request) cancelWaiting() {
	switch ep := r.ep; {
	case r.awaitsMatch():
		ep.tell(control{kind: ctlWithdraw, a: r.rendezvous.ticket})
	case r == ep.parting.request:
		ep.Abort(errCanceled)
	}
}

func (r *Request) cancelBegun() {
	switch r.kind {
	case kindWrite, kindPut, kindGet:
		if r.moved < len(r.buf) {
			r.interrupt()
		}
	case kindSendSync:
		r.err = errCanceled // acted on once its last fragment has gone
	}
}

// interrupt cancels a request in a list, and lets those behind it go on.
func (r *Request) interrupt() {
	ep := r.ep
	r.abort(errCanceled)
	ep.kick()
}

func (r *Request) unusable() bool { return r == nil || r.state != idle }

// start readies a request for an operation that may not finish at once.
func (r *Request) start(ep *Endpoint, k kind, buf []byte) {
	r.ep, r.kind, r.buf, r.state = ep, k, buf, queued
	r.err, r.length, r.moved = nil, 0, 0
	ep.w.holdAllocation(r)
}

// complete ends a request that holds nothing, except perhaps its memory.
func (w *Worker) complete(r *Request) {
	r.state = idle
	if r.Done != nil || r.memory != nil {
		w.windUp(r)
	}
}

// completeWhole ends a request that moved buf inside the call that posted it.
func (w *Worker) completeWhole(r *Request, buf []byte) {
	r.buf, r.length, r.err = buf, len(buf), nil
	if r.Done != nil {
		w.windUp(r)
	}
}

// windUp lets go of r's memory and queues its Done. It stays out of line so that
// complete need not.
//
//go:noinline
func (w *Worker) windUp(r *Request) {
	if r.memory != nil {
		r.memory.requests--
		r.memory = nil
	}
	if r.Done != nil {
		r.state, w.chores = ending, true
		w.callbacks.Push(r)
	}
}

// succeed ends a request that has moved all of its buffer.
func (r *Request) succeed() {
	r.length = len(r.buf)
	r.finish()
}

// abort ends a request with an error.
func (r *Request) abort(err error) {
	r.err = err
	if r.kind == kindWrite {
		r.length = r.moved
	}
	r.finish()
}

// finish ends a request, as soon as uct has let go of its buffer.
func (r *Request) finish() {
	r.unlist()
	if r.transfer.comp.Pending() > 0 {
		r.state = draining
		return
	}
	if r.rendezvous.ticket != 0 {
		r.ep.rendezvous.tickets.release(r)
	}
	if r.rendezvous.loan != 0 {
		r.ep.returnLoan(r.rendezvous.loan - 1)
	}
	r.rendezvous.loan, r.transfer.key, r.transfer.lane = 0, nil, nil
	r.ep.w.complete(r)
}

package uct

import (
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A Request is work that waits in an endpoint's queue for resources. It ends
// once: Run returns Finished, or Dropped is called. Then it may be reused.
type Request struct {
	// Run posts the request's operations on the endpoint, inside Progress.
	Run func() Outcome
	// Dropped, if set, is called if the request is purged or its endpoint stops.
	Dropped func(err error)

	queued  bool
	library bool // a flush, which Purge leaves alone
}

// An Outcome is what [Request.Run] returns, to say whether the request should run again.
type Outcome uint8

// The outcomes of Request.Run.
const (
	// Finished takes the request off the queue.
	Finished Outcome = iota
	// Yielded keeps it first, and runs it again after other endpoints' turns.
	Yielded
	// Blocked keeps it first until there are resources again. It is for when an
	// operation returned ucs.ErrNoResource, and only then.
	Blocked
)

// Enqueue queues a request, which Progress runs when the endpoint has resources. It is an
// alternative to retrying after ucs.ErrNoResource.
//
// An endpoint's requests run in order, and endpoints take turns. While any request is
// queued, operations that are posted directly get ucs.ErrNoResource, so that they cannot
// overtake it.
func (ep *Endpoint) Enqueue(r *Request) error {
	if err := ep.unusable(); err != nil {
		return err
	}
	if r == nil || r.Run == nil || r.queued {
		return fmt.Errorf("%w: a request needs a Run, and cannot be queued twice", ucs.ErrInvalid)
	}
	r.queued = true
	ep.requests.Push(r)
	if !ep.waiting {
		ep.waiting = true
		ep.iface.waiting.Push(ep)
		ep.iface.unserved = true
	}
	ep.route()
	return nil
}

// Purge drops the queued requests with ucs.ErrCanceled, except one that is running. The
// endpoint stays usable.
func (ep *Endpoint) Purge() {
	var purged []*Request
	for i := range ep.requests.Len() {
		if r := ep.requests.Pop(); r.library || i == 0 && ep.serving {
			ep.requests.Push(r)
		} else {
			purged = append(purged, r)
		}
	}
	ep.iface.unserved = true
	ep.route()
	for _, r := range purged {
		r.drop(errPurged)
	}
}

var errPurged = fmt.Errorf("request was %w by Purge", ucs.ErrCanceled)

func (r *Request) drop(err error) {
	r.queued = false
	if r.Dropped != nil {
		r.Dropped(err)
	}
}

// maxServed bounds the requests of one Progress, so that receiving goes on.
const maxServed = 256

// serveRequests gives the waiting endpoints one request each, in turn, until
// all are blocked.
func (iface *Interface) serveRequests() (served int) {
	iface.unserved = false
	for blocked := 0; blocked < iface.waiting.Len(); {
		if served == maxServed {
			iface.unserved = true
			return served
		}
		ep := *iface.waiting.At(0)
		ran := ep.failure == nil && ep.requests.Len() > 0 && ep.serveOldest()
		iface.waiting.Pop()
		ep.waiting = ep.failure == nil && ep.requests.Len() > 0
		if ep.waiting {
			iface.waiting.Push(ep)
		}
		switch {
		case ran:
			served++
			blocked = 0
		case ep.waiting:
			blocked++
		}
	}
	return served
}

func (ep *Endpoint) serveOldest() bool {
	r := *ep.requests.At(0)
	ep.serving = true
	ep.route()
	defer ep.endServing()
	r.queued = false // so that a Run that finishes may queue its request again
	outcome := r.Run()
	switch outcome {
	case Finished:
		ep.requests.Pop()
	case Yielded, Blocked:
		r.queued = true
	default:
		ep.requests.Pop().drop(fmt.Errorf("%w: a request's Run returned the unknown outcome %d", ucs.ErrInvalid, outcome))
	}
	return outcome != Blocked
}

func (ep *Endpoint) endServing() {
	ep.serving = false
	ep.route()
}

package uct

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A FlushScope is what a flush waits for.
type FlushScope uint8

// The scopes of a flush.
const (
	// FlushLocal ends when all earlier operations have ended here: buffers are
	// reusable, results are in, and closing the endpoint would lose nothing.
	// Written data may not be visible at the target yet.
	FlushLocal FlushScope = iota
	// FlushRemote ends when, beyond that, all earlier puts and atomics are
	// visible to the target's CPU.
	FlushRemote
	// FlushCancel ends all unfinished operations and queued requests with
	// ucs.ErrCanceled, and leaves the endpoint good only for Close. The flush
	// itself ends without error, once nothing can touch their buffers.
	FlushCancel
)

// Fence makes later operations take effect at the target after earlier ones. It
// does not wait, and frees no buffer.
func (ep *Endpoint) Fence() error {
	if ep.refusal != nil {
		return ep.refused(ep.refusal)
	}
	ep.driver.Fence()
	return ep.accessed(OpFence, 0, 0, nil)
}

// Flush completes comp when all earlier operations and queued requests have got as far as
// scope says. It never returns ucs.ErrNoResource, because it joins the pending queue
// instead.
func (ep *Endpoint) Flush(scope FlushScope, comp *ucs.Completion) error {
	switch {
	case scope > FlushCancel:
		return fmt.Errorf("%w: there is no flush scope %d", ucs.ErrInvalid, scope)
	case scope == FlushCancel:
		return ep.cancel(comp)
	}
	if err := ep.tryFlush(scope, comp); !errors.Is(err, ucs.ErrNoResource) {
		return err
	}
	return ep.Enqueue(ep.queueFlush(scope, comp))
}

func (ep *Endpoint) tryFlush(scope FlushScope, comp *ucs.Completion) error {
	if ep.refusal != nil {
		return ep.refusal
	}
	if err := ep.driver.Flush(scope, comp); err != nil {
		return err
	}
	if w := ep.iface.worker; comp != nil && w.finished.Len() > 0 {
		w.endSoon(comp) // behind the callbacks of operations that finished at once
	}
	return ep.accessed(OpFlush, 0, 0, nil)
}

func (ep *Endpoint) cancel(comp *ucs.Completion) error {
	if ep.closed {
		return errEndpointClosed
	}
	ep.stop(errCanceled, false)
	if err := ep.iface.worker.settle(); err != nil {
		return err
	}
	if ep.tornDown {
		ep.iface.worker.finish(comp)
	} else {
		// Teardown waits for the running callback, and drops requests last.
		ep.requests.Push(ep.queueFlush(FlushCancel, comp))
	}
	return nil
}

// Flush flushes all connected endpoints under one completion. An endpoint that
// has failed and is not closed yet makes it return that failure, though the
// others are still flushed.
func (iface *Interface) Flush(scope FlushScope, comp *ucs.Completion) error {
	if iface.closed {
		return errInterfaceClosed
	}
	if scope > FlushCancel {
		return fmt.Errorf("%w: there is no flush scope %d", ucs.ErrInvalid, scope)
	}
	w := iface.worker
	inside := w.inside
	w.inside = true // no callback may change the list under the loop
	var first error
	for _, ep := range iface.endpoints {
		if ep.state.Peer == 0 {
			continue
		}
		if err := ep.Flush(scope, comp); first == nil {
			first = err
		}
	}
	w.inside = inside
	if comp != nil && comp.Done != nil {
		w.endSoon(comp) // even with no endpoint
	}
	if scope == FlushCancel {
		return w.settle()
	}
	return first
}

// Fence fences all connected endpoints. If one has queued requests it returns
// ucs.ErrNoResource.
func (iface *Interface) Fence() error {
	if iface.closed {
		return errInterfaceClosed
	}
	for _, ep := range iface.endpoints {
		if ep.unusable() != nil {
			continue
		}
		if err := ep.Fence(); err != nil {
			return err
		}
	}
	return nil
}

// A queuedFlush is a flush that waits its turn.
type queuedFlush struct {
	request Request
	ep      *Endpoint
	scope   FlushScope
	comp    *ucs.Completion
}

func (ep *Endpoint) queueFlush(scope FlushScope, comp *ucs.Completion) *Request {
	var f *queuedFlush
	if spare := ep.iface.spareFlush; len(spare) > 0 {
		f, ep.iface.spareFlush = spare[len(spare)-1], spare[:len(spare)-1]
	} else {
		f = new(queuedFlush)
		f.request = Request{Run: f.run, Dropped: f.end, library: true}
	}
	f.ep, f.scope, f.comp = ep, scope, comp
	comp.Begin()
	return &f.request
}

func (f *queuedFlush) run() Outcome {
	err := f.ep.tryFlush(f.scope, f.comp)
	if errors.Is(err, ucs.ErrNoResource) {
		return Blocked
	}
	f.end(err)
	return Finished
}

func (f *queuedFlush) end(err error) {
	if f.scope == FlushCancel {
		err = nil
	}
	iface, comp := f.ep.iface, f.comp
	f.ep, f.comp = nil, nil
	iface.spareFlush = append(iface.spareFlush, f)
	comp.End(err)
}

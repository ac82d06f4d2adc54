package uct

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/netio/poller"
	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucs"
)

// A Worker drives a set of interfaces. It and all that it owns belong to one
// goroutine at a time.
type Worker struct {
	interfaces []*Interface
	inside     bool // callbacks may be on the stack
	closed     bool
	unsettled  bool // the queues below may hold work
	timersDue  atomic.Bool
	sharing    sharing

	// Work that must wait until no driver is on the stack.
	finished   fifo.Queue[*ucs.Completion]
	stopped    fifo.Queue[*Endpoint]
	abandoned  fifo.Queue[*Interface]
	closeError error // from teardown that had no caller to return it to

	timers []*Timer
	poller *poller.Poller
	spin   wait.Spinner
	watch  contextWatch
}

// NewWorker returns a worker with no interfaces.
func NewWorker() (*Worker, error) {
	p, err := poller.New()
	if err != nil {
		return nil, err
	}
	return &Worker{poller: p}, nil
}

// Progress delivers messages, ends completions and serves queued requests,
// without blocking. It returns zero if it found nothing to do, as it does when
// called from a callback.
func (w *Worker) Progress() (events int) {
	if w.inside {
		return 0
	}
	w.inside = true
	defer w.leave()
	for _, iface := range w.interfaces {
		n := iface.driver.Progress()
		if iface.waiting.Len() > 0 && (n > 0 || iface.unserved) {
			n += iface.serveRequests()
		}
		events += n
	}
	if w.timersDue.Load() {
		events += w.runTimers()
	}
	if w.unsettled {
		events += w.endFinished() + w.tearDown()
		w.unsettled = w.finished.Len() > 0
	}
	return events
}

func (w *Worker) leave() { w.inside = false }

// finish reports an operation that ended inside the call that posted it.
func (w *Worker) finish(comp *ucs.Completion) {
	if comp != nil && comp.Done != nil {
		w.endSoon(comp)
	}
}

// endSoon ends, in the next Progress, an operation that has finished already.
func (w *Worker) endSoon(comp *ucs.Completion) {
	// A run of operations under one completion needs one entry, however long.
	if n := w.finished.Len(); n > 0 && *w.finished.At(n - 1) == comp {
		return
	}
	comp.Begin()
	w.finished.Push(comp)
	w.unsettled = true
}

// endFinished leaves what its callbacks add to the next call, so that a chain
// of operations cannot hold Progress for ever.
func (w *Worker) endFinished() int {
	n := w.finished.Len()
	for range n {
		w.finished.Pop().End(nil)
	}
	return n
}

// tearDown closes the drivers of stopped endpoints and closed interfaces.
func (w *Worker) tearDown() (events int) {
	if !w.mayTearDown() {
		return 0
	}
	for ; w.stopped.Len()+w.abandoned.Len() > 0; events++ {
		w.endFinished()
		var err error
		if w.stopped.Len() > 0 {
			err = w.stopped.Pop().tearDown()
		} else {
			iface := w.abandoned.Pop()
			w.interfaces = slices.DeleteFunc(w.interfaces, func(i *Interface) bool { return i == iface })
			err = iface.tearDown()
		}
		if w.closeError == nil {
			w.closeError = err
		}
	}
	return events
}

// settle tears down now, or from a callback leaves it to the caller further up.
func (w *Worker) settle() error {
	if w.inside {
		return nil
	}
	w.inside = true
	defer w.leave()
	w.tearDown()
	err := w.closeError
	w.closeError = nil
	return err
}

// Close closes the worker's interfaces and their endpoints. It cannot be called
// from a callback. Closing twice does nothing.
func (w *Worker) Close() error {
	if w.inside {
		return errInsideCallback
	}
	if w.closed {
		return nil
	}
	w.closed = true
	for _, iface := range w.interfaces {
		iface.abandon()
	}
	err := w.settle()
	w.Progress() // ends the operations that had finished already
	for len(w.timers) > 0 {
		w.timers[0].Stop()
	}
	w.watch.stop()
	return errors.Join(err, w.poller.Close())
}

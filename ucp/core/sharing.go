package core

import (
	"sync"

	"github.com/gouct/gouct/internal/fifo"
)

// sharing is the state of a worker that goroutines use under a lock.
type sharing struct {
	lock    sync.Locker // nil unless the worker is shared
	onDue   func()
	errands fifo.Queue[errand]
}

// An errand is a slow call to a device that touches nothing of the worker's, and what
// follows it on the worker.
type errand struct{ command, then func() }

// Share is uct.Worker.Share for this worker. Call Offer, Answer, Connect and Endpoint.Close
// inside Unlocking from then on. onDue also asks for Unlocking when the worker has memory
// of its own to register or release.
func (w *Worker) Share(lock sync.Locker, onDue func()) {
	w.sharing.lock, w.sharing.onDue = lock, onDue
	w.uct.Share(lock, onDue)
}

// Unlocking is uct.Worker.Unlocking for this worker.
func (w *Worker) Unlocking(call func()) {
	w.uct.Unlocking(call)
	for s := &w.sharing; s.errands.Len() > 0; {
		e := s.errands.Pop()
		s.lock.Unlock()
		e.command()
		s.lock.Lock()
		e.then()
	}
}

// runErrand runs an errand at once or, on a shared worker, in the next Unlocking.
func (w *Worker) runErrand(command, then func()) {
	s := &w.sharing
	if s.lock == nil || w.closed {
		command()
		then()
		return
	}
	s.errands.Push(errand{command, then})
	if s.errands.Len() == 1 {
		s.onDue()
	}
}

// finishErrands runs those that a worker which has closed still had.
func (w *Worker) finishErrands() {
	for s := &w.sharing; s.errands.Len() > 0; {
		e := s.errands.Pop()
		w.runErrand(e.command, e.then)
	}
}

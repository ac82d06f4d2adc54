package uct

import (
	"context"
	"fmt"

	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucs"
)

var (
	errInsideCallback = fmt.Errorf("the worker is %w: a callback cannot wait or close it", ucs.ErrBusy)
	errWorkerClosed   = fmt.Errorf("worker: %w", ucs.ErrClosed)
)

// Wait sleeps, using no CPU, until Progress may have something to do, Wake is
// called or ctx ends. It returns at once if there is work already, so no
// wake-up is lost between a Progress and a Wait.
func (w *Worker) Wait(ctx context.Context) error {
	switch {
	case w.inside:
		return errInsideCallback
	case w.closed:
		return errWorkerClosed
	case ctx.Err() != nil || !w.Arm():
		return ctx.Err()
	}
	return w.Sleep(ctx)
}

// Arm is the first half of Wait, for callers that need the two steps separately. It
// returns false if there is work to do now, and true if it is safe to call Sleep.
func (w *Worker) Arm() bool {
	if w.inside || w.closed || w.unsettled || w.timersDue.Load() {
		return false
	}
	for _, iface := range w.interfaces {
		if iface.unserved && iface.waiting.Len() > 0 || !iface.driver.Arm() {
			return false
		}
	}
	return !w.unsettled // arming may have found a failure
}

// Sleep is the second half of Wait, for a worker that is shared under a lock:
// one goroutine may sleep without the lock while others use the worker, provided
// that each of them then calls Wake, or Arm with success, and none calls Close.
func (w *Worker) Sleep(ctx context.Context) error {
	if w.closed {
		return errWorkerClosed
	}
	w.watch.follow(ctx, w)
	if err := w.poller.Sleep(); err != nil {
		return err
	}
	wait.Woken()
	return ctx.Err()
}

// Wake ends the current Wait, or else the next. Any goroutine may call it.
func (w *Worker) Wake() { w.poller.Wake() }

// ProgressUntil calls Progress until done returns true or ctx ends. When there is nothing
// to do it polls for some microseconds, and then sleeps. If done is nil, it runs until
// ctx ends.
func (w *Worker) ProgressUntil(ctx context.Context, done func() bool) error {
	if w.inside {
		return errInsideCallback
	}
	finished := false
	err := w.spin.Drive(ctx, w, func() bool {
		finished = done != nil && done()
		return finished || w.closed
	})
	if err == nil && !finished {
		return errWorkerClosed
	}
	return err
}

// contextWatch wakes a worker when a context ends. It stays on the last context,
// so that waiting under the same one again allocates nothing.
type contextWatch struct {
	done   <-chan struct{}
	cancel func() bool
}

func (c *contextWatch) follow(ctx context.Context, w *Worker) {
	if done := ctx.Done(); done != nil && done != c.done {
		c.stop()
		c.done, c.cancel = done, context.AfterFunc(ctx, w.Wake)
	}
}

func (c *contextWatch) stop() {
	if c.cancel != nil {
		c.cancel()
	}
}

// Await makes progress until comp, which covers operations of this endpoint, has
// none pending, and returns its error. If ctx ends first, Await cancels the
// endpoint, as FlushCancel does, and returns the context's error. Either way
// the operations' buffers are the caller's again.
func (ep *Endpoint) Await(ctx context.Context, comp *ucs.Completion) error {
	if comp == nil {
		return fmt.Errorf("%w: Await needs a completion", ucs.ErrInvalid)
	}
	w := ep.iface.worker
	if w.inside {
		return errInsideCallback
	}
	if err := w.ProgressUntil(ctx, func() bool { return comp.Pending() == 0 }); err != nil {
		ep.stop(errCanceled, false)
		_ = w.settle() // the context's error is the one that explains the outcome
		return err
	}
	return comp.Err()
}

// Shutdown waits until all that was sent is visible at the target, or ctx ends,
// and closes the endpoint.
func (ep *Endpoint) Shutdown(ctx context.Context) error {
	if ep.iface.worker.inside {
		return errInsideCallback
	}
	var flushed ucs.Completion
	err := ep.Flush(FlushRemote, &flushed)
	if err == nil {
		err = ep.Await(ctx, &flushed)
	}
	if closeErr := ep.Close(); err == nil {
		err = closeErr
	}
	return err
}

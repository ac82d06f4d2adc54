// Package transfer keeps the outcome of a batch of reads and writes that runs in
// the background. The transfers of ucp and of ucx/nixl are built on it.
package transfer

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/ucs"
)

// MaxSpans is the most spans that one transfer may have.
const MaxSpans = 1 << 22

var (
	errRunning   = fmt.Errorf("the transfer is %w: wait for it to end", ucs.ErrBusy)
	errUnstarted = fmt.Errorf("%w: the transfer has not been started", ucs.ErrInvalid)
	errCanceled  = fmt.Errorf("the transfer was %w", ucs.ErrCanceled)
)

// A Handle follows one transfer, from Begin to End, and then may follow it again
// without allocating. It is safe for any number of goroutines.
type Handle struct {
	onCancel func()
	done     chan struct{} // gets a value at each End, for the user
	ended    chan struct{} // holds a value between End and Begin, for Wait
	canceled atomic.Bool

	mu      sync.Mutex
	running bool
	results []error
	err     error
}

// New returns the handle of a transfer of some spans. Cancel calls onCancel, which
// must make whoever runs the transfer look at Canceled soon.
func New(spans int, onCancel func()) (*Handle, error) {
	if spans > MaxSpans {
		return nil, &ucs.LimitError{What: "the number of spans", Need: spans, Limit: MaxSpans}
	}
	h := &Handle{onCancel: onCancel, done: make(chan struct{}, 1), ended: make(chan struct{}, 1), results: make([]error, spans), err: errUnstarted}
	return h, nil
}

// Begin starts a run, unless one is under way. It returns where the caller records
// the spans that fail, until End.
func (h *Handle) Begin() (results []error, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.running {
		return nil, errRunning
	}
	h.running, h.err = true, nil
	h.canceled.Store(false)
	clear(h.results)
	drain(h.done)
	drain(h.ended)
	return h.results, nil
}

func drain(signal chan struct{}) {
	select {
	case <-signal:
	default:
	}
}

func raise(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

// End ends the run with its overall outcome. Nothing may touch its buffers any more.
func (h *Handle) End(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.running, h.err = false, err
	raise(h.done)
	raise(h.ended)
}

// Canceled returns an error that matches ucs.ErrCanceled if the run is to stop.
func (h *Handle) Canceled() error {
	if h.canceled.Load() {
		return errCanceled
	}
	return nil
}

// Cancel asks the run to stop early. It does not wait.
func (h *Handle) Cancel() {
	h.canceled.Store(true)
	h.onCancel()
}

// Poll reports whether the run has ended, and if so with what error.
func (h *Handle) Poll() (ended bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.running {
		raise(h.ended) // for the next goroutine in Wait
	}
	return !h.running, h.err
}

// Done returns a channel that receives one value each time that a run ends.
func (h *Handle) Done() <-chan struct{} { return h.done }

// Wait returns the run's outcome. If ctx ends first, it cancels the run and still
// waits for its end, so that the buffers are the caller's either way.
func (h *Handle) Wait(ctx context.Context) error {
	var gaveUp error
	for stop := ctx.Done(); ; {
		if ended, err := h.Poll(); ended {
			if err != nil && gaveUp != nil {
				return gaveUp
			}
			return err
		}
		select {
		case <-h.ended:
		case <-stop:
			gaveUp, stop = ctx.Err(), nil
			h.Cancel()
		}
	}
}

// Result returns the error of one span of the run that has ended.
func (h *Handle) Result(span int) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.running:
		return errRunning
	case h.err == errUnstarted: //nolint:errorlint // it is never wrapped
		return h.err
	case span < 0 || span >= len(h.results):
		return fmt.Errorf("%w: a transfer of %d spans has no span %d", ucs.ErrInvalid, len(h.results), span)
	}
	return h.results[span]
}

package uct

import (
	"slices"
	"time"
)

// A Timer runs a callback inside its worker's Progress, and wakes the worker to
// do so. Timers suit a few jobs for each interface, not one for each endpoint.
type Timer struct {
	worker *Worker
	fire   func()
	due    time.Time
	alarm  *time.Timer
}

// NewTimer returns a stopped timer. With a nil fire it only wakes the worker.
func (w *Worker) NewTimer(fire func()) *Timer { return &Timer{worker: w, fire: fire} }

// Reset makes the timer fire once, after d.
func (t *Timer) Reset(d time.Duration) {
	w := t.worker
	if !slices.Contains(w.timers, t) {
		w.timers = append(w.timers, t)
	}
	t.due = time.Now().Add(max(d, 1)) // later than a runTimers that is under way
	if t.alarm != nil {
		t.alarm.Reset(d)
		return
	}
	// The runtime's timer only raises a flag, so Progress never reads the clock.
	t.alarm = time.AfterFunc(d, func() {
		w.timersDue.Store(true)
		w.Wake()
	})
}

// Stop keeps the timer from firing.
func (t *Timer) Stop() {
	if i := slices.Index(t.worker.timers, t); i >= 0 {
		t.worker.timers = slices.Delete(t.worker.timers, i, i+1)
		t.alarm.Stop()
	}
}

func (w *Worker) runTimers() (fired int) {
	w.timersDue.Store(false)
	now := time.Now()
	for {
		// A callback may stop or reset any timer, so search afresh each time.
		i := slices.IndexFunc(w.timers, func(t *Timer) bool { return !t.due.After(now) })
		if i < 0 {
			return fired
		}
		t := w.timers[i]
		t.Stop()
		if t.fire != nil {
			t.fire()
		}
		fired++
	}
}

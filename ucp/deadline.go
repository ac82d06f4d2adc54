package ucp

import (
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// A deadline is the limit of the calls in one direction of the stream.
type deadline struct {
	expired atomic.Bool
	nudge   func() // wakes those calls

	mu    sync.Mutex
	at    time.Time
	timer *time.Timer
}

func (d *deadline) Done() <-chan struct{} { return nil }

func (d *deadline) Err() error {
	if d.expired.Load() {
		return os.ErrDeadlineExceeded
	}
	return nil
}

func (d *deadline) set(at time.Time) {
	d.mu.Lock()
	d.at = at
	d.updateAndUnlock()
}

func (d *deadline) onTimer() {
	d.mu.Lock()
	d.updateAndUnlock()
}

func (d *deadline) updateAndUnlock() {
	var left time.Duration
	if !d.at.IsZero() {
		left = time.Until(d.at)
	}
	switch {
	case left > 0 && d.timer == nil:
		d.timer = time.AfterFunc(left, d.onTimer)
	case left > 0:
		d.timer.Reset(left)
	case d.timer != nil:
		d.timer.Stop()
	}
	expired := !d.at.IsZero() && left <= 0
	if expired != d.expired.Load() {
		d.expired.Store(expired)
	}
	d.mu.Unlock()
	if expired {
		d.nudge()
	}
}

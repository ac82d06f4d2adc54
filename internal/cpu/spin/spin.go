// Package spin decides how a poller with nothing to do spends its time: polling,
// giving way, or asleep. Polling is fastest while the peer runs on another core,
// and harmful when it needs this one, so a Policy learns from how waits end.
package spin

import (
	"runtime"
	"time"
)

const (
	// pollsPerLook is how many polls come between two looks at the clock.
	pollsPerLook = 16
	// busyTime is how long to poll before giving way.
	busyTime = 4 * time.Microsecond
	// spinTime is a few times what a sleep and a wake-up cost.
	spinTime = 50 * time.Microsecond
	// longWait is a wait that no spinning would have covered.
	longWait = 4 * spinTime
	// crowdedTime is how long to avoid the kernel's yield after it has given the
	// core away for a whole time slice. A sleeper is woken sooner than that.
	crowdedTime = 100 * time.Millisecond
	timeSlice   = 500 * time.Microsecond
	// streak is how many waits must end alike to change the policy, and probeEvery
	// how often the old one is tried again.
	streak     = 4
	probeEvery = 64
)

var epoch = time.Now()

// A Policy is what one poller has learned. The zero value is ready.
type Policy struct {
	longWaits    uint // in a row
	needsCore    uint // waits in a row that ended right after giving way
	crowdedUntil time.Duration
}

// A Wait is one run of empty polls.
type Wait struct {
	policy       *Policy
	polls        uint
	start, now   time.Duration
	yields       uint
	pollsAtYield uint
	crowded      bool
}

// Begin starts a wait.
func (p *Policy) Begin() Wait { return Wait{policy: p} }

// Worked says that a poll found work, and starts the wait afresh.
func (w *Wait) Worked() {
	if p := w.policy; w.polls > 0 {
		if p.longWaits = 0; w.yields > 0 && w.polls == w.pollsAtYield {
			p.needsCore++
		} else {
			p.needsCore = 0
		}
		*w = Wait{policy: p}
	}
}

// Again follows an empty poll, and reports whether to poll again at once.
func (w *Wait) Again() bool {
	w.polls++
	if n := w.policy.needsCore; n >= streak && n%probeEvery != 0 && w.yields == 0 && w.polls > 1 {
		w.look()
		return false
	}
	if w.polls%pollsPerLook != 0 {
		return true
	}
	w.look()
	return w.now-w.start < busyTime
}

func (w *Wait) look() {
	if w.now = time.Since(epoch); w.start == 0 {
		w.start = w.now
	}
}

// Patient follows an Again that returned false, and reports whether to Yield
// rather than sleep.
func (w *Wait) Patient() bool {
	p := w.policy
	if w.crowded {
		p.crowdedUntil, w.crowded = w.now+crowdedTime, false
	}
	return w.yields == 0 && p.longWaits < streak ||
		w.now-w.start < spinTime && p.longWaits < streak && w.now > p.crowdedUntil
}

// Yield lets others run: goroutines the first time, and other threads after
// that. It alone does not touch the Policy, and so needs no lock.
func (w *Wait) Yield() {
	w.yields++
	if w.pollsAtYield = w.polls; w.yields == 1 {
		runtime.Gosched()
		return
	}
	yieldThread()
	w.crowded = time.Since(epoch)-w.now > timeSlice
}

// Woke follows a sleep, and starts the wait afresh.
func (w *Wait) Woke() {
	p := w.policy
	if time.Since(epoch)-w.start > longWait {
		p.longWaits++
	} else {
		p.longWaits = 0
	}
	*w = Wait{policy: p}
}

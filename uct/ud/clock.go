package ud

import (
	"math"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A clock is all that the protocol knows of time, so that a simulation can
// supply its own.
type clock interface {
	// now may be called from any goroutine.
	now() time.Duration
	// wakeAt has iface.wake called once, in place of any earlier request.
	wakeAt(at time.Duration)
}

const never = time.Duration(math.MaxInt64)

type workerClock struct {
	start time.Time
	timer *uct.Timer
}

func (c *workerClock) now() time.Duration { return time.Since(c.start) }

func (c *workerClock) wakeAt(at time.Duration) {
	if at == never {
		c.timer.Stop()
	} else {
		c.timer.Reset(at - c.now())
	}
}

// maxAlarms bounds the alarms of one Progress, so that the answers to a burst
// of probes are read before they overflow the link.
const maxAlarms = 64

// alarms keeps an interface's alarms on one request to the clock.
type alarms struct {
	due       bool
	clock     clock
	requested time.Duration
	wheel     ucs.Wheel
}

func (a *alarms) set(alarm *ucs.Alarm, after time.Duration) {
	if at := a.wheel.Set(alarm, a.clock.now()+after); at < a.requested && !a.due {
		a.request(at)
	}
}

func (a *alarms) stop(alarm *ucs.Alarm) { a.wheel.Stop(alarm) }

func (a *alarms) request(at time.Duration) {
	a.requested = at
	a.clock.wakeAt(at)
}

func (a *alarms) expire() int {
	rung := a.wheel.Expire(a.clock.now(), maxAlarms)
	if a.due = rung == maxAlarms; a.due {
		return rung
	}
	if at, ok := a.wheel.Next(); ok {
		a.request(at)
	} else {
		a.request(never)
	}
	return rung
}

package udproto

import (
	"math"
	"time"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/wheel"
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

const (
	// maxAlarms bounds the alarms of one Progress, so that the answers to a burst
	// of probes are read before they overflow the link.
	maxAlarms = 64
	// wakeSlack is how late an alarm may ring for a worker that neither spins nor
	// sleeps.
	wakeSlack = 8 * time.Millisecond
)

// alarms keeps an interface's alarms on one request to the clock.
//
// A runtime timer takes a spinning worker's CPU for tens of microseconds. So
// Progress looks at the clock now and then, and the request is late enough to be
// moved on before it fires. Only a worker that goes to sleep asks for the exact
// time.
type alarms struct {
	due       bool
	polls     uint8
	next      time.Duration // of the first alarm, or earlier
	requested time.Duration
	clock     clock
	wheel     wheel.Wheel
}

func (a *alarms) set(alarm *wheel.Alarm, after time.Duration) {
	a.next = min(a.next, a.wheel.Set(alarm, a.clock.now()+after))
	if a.next+wakeSlack < a.requested && !a.due {
		a.request(a.next + wakeSlack)
	}
}

func (a *alarms) stop(alarm *wheel.Alarm) { a.wheel.Stop(alarm) }

func (a *alarms) request(at time.Duration) {
	a.requested = at
	a.clock.wakeAt(at)
}

// poll reports whether to call expire.
func (a *alarms) poll() bool {
	a.polls++
	if a.polls == 0 {
		a.look()
	}
	return a.due
}

func (a *alarms) look() { a.due = a.due || a.next != never && a.next <= a.clock.now() }

// sleep has the clock wake the worker in time for the first alarm.
func (a *alarms) sleep() {
	if a.next < a.requested {
		a.request(a.next)
	}
}

func (a *alarms) expire() int {
	rung := a.wheel.Expire(a.clock.now(), maxAlarms)
	a.due = rung == maxAlarms
	if a.due {
		return rung
	}
	var set bool
	a.next, set = a.wheel.Next()
	if set {
		a.request(a.next + wakeSlack)
	} else {
		a.next = never
		a.request(never)
	}
	return rung
}

package bench

import (
	"context"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// pollsPerPause is how often a spinning loop looks up.
	pollsPerPause = 256
	// spinTime is how long a loop spins before it offers its core to another
	// thread, which may be the peer that it waits for.
	spinTime = 50 * time.Microsecond
	// holdTime is how long it keeps other goroutines waiting. Yielding to them
	// wakes a second thread, which disturbs the peer on a small machine.
	holdTime = time.Millisecond
)

// patience decides what a spinning loop does while nothing happens. A healthy
// test passes through it without reading the clock.
type patience struct {
	ctx     context.Context
	timeout time.Duration
	// inProcess says that the loop waits for another goroutine, such as a model.
	inProcess bool

	steps                   uint64
	waiting                 bool
	since, yielded, offered time.Time
}

// pause is called every pollsPerPause polls, with a number that changes when the
// test gets somewhere. It fails if the test is stuck or has been called off.
func (p *patience) pause(steps uint64) error {
	if steps != p.steps {
		p.steps, p.waiting = steps, false
		return nil
	}
	now := time.Now()
	if !p.waiting {
		p.waiting, p.since, p.yielded, p.offered = true, now, now, now
	}
	if now.Sub(p.since) > p.timeout {
		return fmt.Errorf("nothing has happened for %v (--timeout): the peer is stopped or cut off", p.timeout)
	}
	if p.inProcess || now.Sub(p.yielded) > holdTime {
		p.yielded = now
		runtime.Gosched()
	}
	if now.Sub(p.offered) > spinTime {
		p.offered = now
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
	}
	return context.Cause(p.ctx)
}

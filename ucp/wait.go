package ucp

import (
	"context"
	"runtime"
	"time"

	"github.com/gouct/gouct/ucp/core"
)

// A goroutine that must wait becomes the shard's poller, displacing any other, so
// that on the fast path it finds its own answer. With nothing to do it turns
// into the sleeper, which the netpoller wakes directly. Displaced waiters park
// until their requests end. Nobody polls while waiters that were woken have yet to
// run: they have work to do, and the last of them polls for all. When the last
// poller leaves, the keeper takes over.

// A waiter is a request, and the means to wait for it.
type waiter struct {
	core.Request
	wakeup          chan struct{}
	wake            func(*core.Request)
	parked, readied bool
	expired         bool // a deadline canceled the request
	habit           habit
	wants           func() bool // if set, it has no request, and polls while this holds
}

// A habit is how a poller with nothing to do passes the time.
type habit uint8

const (
	spinThenSleep habit = iota
	sleepAtOnce         // spinning would starve the goroutines that it waits for
	spinThenLeave
	spinIfUrgent // the keeper's, who also leaves for a caller
)

func (w *waiter) waiting() bool { return w.Pending() || w.wants != nil && w.wants() }

// maxSpare bounds what a burst of calls leaves behind.
const maxSpare = 1024

func (s *shard) getWaiter() *waiter {
	if last := len(s.spare) - 1; last >= 0 {
		w := s.spare[last]
		s.spare = s.spare[:last]
		return w
	}
	return s.newWaiter()
}

func (s *shard) newWaiter() *waiter {
	w := &waiter{wakeup: make(chan struct{}, 1)}
	w.wake = func(*core.Request) {
		if s.sleeper == w {
			s.worker.Wake()
		} else if w.parked && !w.readied {
			w.readied = true
			s.readied++
			signal(w.wakeup)
		}
	}
	return w
}

// reserve keeps w from being the next call's waiter too.
func (s *shard) reserve(w *waiter) {
	if w == s.next {
		s.next = s.getWaiter()
	}
}

// putWaiter keeps a waiter for reuse, unless its request was left to end alone.
func (s *shard) putWaiter(w *waiter) {
	s.reserve(w)
	if !w.Pending() && len(s.spare) < maxSpare {
		w.Release()
		s.spare = append(s.spare, w)
	}
}

// wait returns when w's request or ctx has ended. The lock is held at both ends.
func (s *shard) wait(ctx context.Context, w *waiter) {
	s.unload(-1) // this call has yet to end
	if s.keeper.waits++; s.keeper.waits%waitsPerLook == 0 && s.conns.Load() > 1 {
		s.reserve(w)
		s.shareThread()
	}
	if s.readied == 0 && s.worker.Progress() > 0 && !w.Pending() {
		return
	}
	s.reserve(w)
	if s.readied == 0 {
		s.poller = w
	}
	if s.sleeper != nil {
		s.rouse()
	}
	for w.Pending() && ctx.Err() == nil {
		if s.poller == w {
			s.poll(ctx, w)
		} else {
			s.park(ctx, w)
		}
	}
	if s.poller == w {
		s.poller = nil
	}
}

// waitFor reports whether w's request ended within timeout. It waits in parts, and
// looks after each, so that the peer is not blamed for a pause of this process.
func (s *shard) waitFor(timeout time.Duration, w *waiter) bool {
	const parts = 4
	for part := 0; part < parts && w.Pending(); part++ {
		ctx, cancel := context.WithTimeout(context.Background(), timeout/parts)
		s.wait(ctx, w)
		if cancel(); w.Pending() {
			s.worker.Progress()
		}
	}
	return !w.Pending()
}

const (
	// turnTime is how long callers may keep a thread that others could be waiting for.
	turnTime     = 200 * time.Microsecond
	waitsPerLook = 8
)

// shareThread lets the goroutines of other connections run. A caller whose answers
// all come while it polls would otherwise starve them until it is preempted, and
// the connections would take turns instead of overlapping.
func (s *shard) shareThread() {
	if time.Since(s.turnStart) > turnTime {
		s.turnStart = time.Now()
		s.readied++ // so that they post and park, and this one polls for all
		s.unlocked(runtime.Gosched)
		s.readied--
	}
}

// stand makes a waiter without a request the poller, until it has no more to wait for.
func (s *shard) stand(w *waiter) {
	s.poller = w
	if s.poll(context.Background(), w); s.poller == w {
		s.poller = nil
	}
}

// poll makes progress until w's wait is over, or it is not the poller any more.
func (s *shard) poll(ctx context.Context, w *waiter) {
	idle, spins := s.policy.Begin(), w.habit != sleepAtOnce
	for s.poller == w && w.waiting() && ctx.Err() == nil {
		switch {
		case s.readied > 0:
			s.poller = nil
		case s.worker.Progress() > 0:
			if idle.Worked(); !w.waiting() {
				return
			}
			if s.spawned {
				s.spawned = false
				s.unlocked(runtime.Gosched)
			}
		case spins && idle.Again():
		case spins && idle.Patient() && (w.habit != spinIfUrgent || s.urgent()):
			s.unlocked(func() {
				s.helpSiblings()
				idle.Yield()
			})
		case w.habit == spinThenLeave:
			s.keeper.trusting = false // nobody is about to come back
			return
		case s.sleeper != nil: // it has been woken, and will poll
			s.poller = nil
		case s.worker.Arm():
			if s.sleep(ctx, w); spins {
				idle.Woke()
			}
			if w.habit == spinIfUrgent && s.roused && !s.urgent() {
				return // a caller is about, and would only be in its way
			}
		}
		if s.contenders.Load() > 0 {
			s.unlocked(s.giveWay)
		}
	}
}

// giveWay waits a moment for a contender to take the lock.
func (s *shard) giveWay() {
	for range 256 {
		if s.contenders.Load() == 0 {
			return
		}
	}
	runtime.Gosched()
}

func (s *shard) sleep(ctx context.Context, w *waiter) {
	s.poller, s.sleeper, s.roused, w.Done = nil, w, false, w.wake
	s.mu.Unlock()
	s.helpSiblings()
	_ = s.worker.Sleep(ctx) // the caller looks at ctx, and after any other error polls
	s.lock()
	if s.sleeper, w.Done = nil, nil; s.poller == nil {
		s.poller = w
	}
}

// rouse wakes the sleeper because a caller is using the worker.
func (s *shard) rouse() {
	if !s.roused {
		s.roused = true
		s.worker.Wake()
	}
}

// attended reports whether somebody makes progress, or is about to.
func (s *shard) attended() bool { return s.poller != nil || s.sleeper != nil || s.readied > 0 }

func (s *shard) park(ctx context.Context, w *waiter) {
	if !s.attended() {
		s.poller = w
		return
	}
	w.Done, w.parked = w.wake, true
	s.parked++
	s.mu.Unlock()
	w.block(ctx)
	s.lock()
	s.parked--
	if w.readied {
		s.readied--
	}
	w.Done, w.parked, w.readied = nil, false, false
}

func (w *waiter) block(ctx context.Context) {
	done := ctx.Done()
	if done == nil {
		<-w.wakeup
		return
	}
	select {
	case <-w.wakeup:
	case <-done:
	}
}

package ucp

import (
	"context"
	"runtime"
	"time"

	"github.com/gouct/gouct/ucp/core"
)

// A goroutine that must wait becomes the node's poller, displacing any other, so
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
}

// maxSpare bounds what a burst of calls leaves behind.
const maxSpare = 1024

func (n *node) getWaiter() *waiter {
	if last := len(n.spare) - 1; last >= 0 {
		w := n.spare[last]
		n.spare = n.spare[:last]
		return w
	}
	return n.newWaiter()
}

func (n *node) newWaiter() *waiter {
	w := &waiter{wakeup: make(chan struct{}, 1)}
	w.wake = func(*core.Request) {
		if n.sleeper == w {
			n.worker.Wake()
		} else if w.parked && !w.readied {
			w.readied = true
			n.readied++
			signal(w.wakeup)
		}
	}
	return w
}

// putWaiter keeps a waiter for reuse, unless its request was left to end alone.
func (n *node) putWaiter(w *waiter) {
	if !w.Pending() && len(n.spare) < maxSpare {
		w.Release()
		n.spare = append(n.spare, w)
	}
}

// wait returns when w's request or ctx has ended. The lock is held at both ends.
func (n *node) wait(ctx context.Context, w *waiter) {
	if n.keeper.waits++; n.users > 2 && n.keeper.waits%waitsPerLook == 0 {
		n.shareThread()
	}
	if n.readied == 0 {
		n.poller = w
	}
	if n.sleeper != nil {
		n.rouse()
	}
	for w.Pending() && ctx.Err() == nil {
		if n.poller == w {
			n.poll(ctx, w)
		} else {
			n.park(ctx, w)
		}
	}
	if n.poller == w {
		n.poller = nil
	}
}

const (
	// turnTime is how long callers may keep a thread that others could be waiting for.
	turnTime     = 200 * time.Microsecond
	waitsPerLook = 8
)

// shareThread lets the goroutines of other connections run. A caller whose answers
// all come while it polls would otherwise starve them until it is preempted, and
// the connections would take turns instead of overlapping.
func (n *node) shareThread() {
	if time.Since(n.turnStart) > turnTime {
		n.turnStart = time.Now()
		n.readied++ // so that they post and park, and this one polls for all
		n.unlocked(runtime.Gosched)
		n.readied--
	}
}

// poll makes progress until w's wait is over, or it is not the poller any more.
// The keeper's wait ends with the node.
func (n *node) poll(ctx context.Context, w *waiter) {
	idle, isKeeper := n.policy.Begin(), w == &n.keeper.waiter
	for n.poller == w && (w.Pending() || isKeeper && !n.closed) && ctx.Err() == nil {
		switch {
		case n.readied > 0:
			n.poller = nil
		case n.worker.Progress() > 0:
			idle.Worked()
			if !w.Pending() && !isKeeper {
				return
			}
			if n.spawned {
				n.spawned = false
				n.unlocked(runtime.Gosched)
			}
		case idle.Again():
		case idle.Patient() && (!isKeeper || n.urgent()):
			n.unlocked(idle.Yield)
		case n.sleeper != nil: // it has been woken, and will poll
			n.poller = nil
		case n.worker.Arm():
			n.sleep(ctx, w)
			idle.Woke()
			if isKeeper && n.roused && !n.urgent() {
				return // a caller is about, and would only be in its way
			}
		}
		if n.contenders.Load() > 0 {
			n.unlocked(n.giveWay)
		}
	}
}

// giveWay waits a moment for a contender to take the lock.
func (n *node) giveWay() {
	for range 256 {
		if n.contenders.Load() == 0 {
			return
		}
	}
	runtime.Gosched()
}

func (n *node) sleep(ctx context.Context, w *waiter) {
	n.poller, n.sleeper, n.roused, w.Done = nil, w, false, w.wake
	n.mu.Unlock()
	_ = n.worker.Sleep(ctx) // the caller looks at ctx, and after any other error polls
	n.lock()
	if n.sleeper, w.Done = nil, nil; n.poller == nil {
		n.poller = w
	}
}

// rouse wakes the sleeper because a caller is using the worker.
func (n *node) rouse() {
	if !n.roused {
		n.roused = true
		n.worker.Wake()
	}
}

// attended reports whether somebody makes progress, or is about to.
func (n *node) attended() bool { return n.poller != nil || n.sleeper != nil || n.readied > 0 }

func (n *node) park(ctx context.Context, w *waiter) {
	if !n.attended() {
		n.poller = w
		return
	}
	w.Done, w.parked = w.wake, true
	n.parked++
	n.mu.Unlock()
	w.block(ctx)
	n.lock()
	n.parked--
	if w.readied {
		n.readied--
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

// The keeper is the goroutine that makes progress when no caller does. Waking it
// costs far more than a message, so it is called at once only if somebody depends
// on it and callers have not been coming back by themselves. Otherwise it looks
// in after a tick.
type keeper struct {
	waiter      waiter
	nudge, gone chan struct{}
	tick        *time.Timer
	ticking     bool
	trusting    bool // it has been nudged, or callers come back often
	waits       int  // since the last tick
	doubts      int  // ticks for which callers are not trusted, since they left a waiter stranded
}

const (
	tickTime = time.Millisecond
	// trustedWaits in a tick leave gaps no longer than the keeper takes to wake.
	trustedWaits = 20
	// doubtTicks makes stranded waiters too rare to matter.
	doubtTicks = 1000
)

// urgent reports whether anybody would notice a tick without progress.
func (n *node) urgent() bool { return n.parked+n.shared+len(n.config.Handlers) > 0 }

func (n *node) callKeeper() {
	k := &n.keeper
	if !k.ticking && !n.closed {
		k.ticking = true
		k.tick.Reset(tickTime)
	}
	if !k.trusting && n.urgent() {
		k.trusting = true
		signal(k.nudge)
	}
}

func (n *node) keep() {
	k := &n.keeper
	defer close(k.gone)
	for ticked := false; ; {
		select {
		case <-k.nudge:
			ticked = false
		case <-k.tick.C:
			ticked = true
		}
		n.lock()
		if n.closed {
			k.tick.Stop()
			n.mu.Unlock()
			return
		}
		n.lookIn(ticked)
		n.unlock()
	}
}

// foundStranded reports whether a parked waiter's answer had come, with nobody
// there to see it.
func (n *node) foundStranded() bool {
	return n.parked > 0 && !n.attended() && n.worker.Progress() > 0 && n.readied > 0
}

func (n *node) lookIn(ticked bool) {
	k := &n.keeper
	abandoned := ticked && k.waits == 0
	if ticked && n.foundStranded() {
		k.doubts = doubtTicks
	}
	k.trusting = k.waits >= trustedWaits && k.doubts == 0
	if ticked {
		k.ticking, k.waits, k.doubts = false, 0, max(0, k.doubts-1)
	}
	if n.attended() || !abandoned && !n.urgent() {
		return
	}
	n.poller = &k.waiter
	k.tick.Stop()
	k.ticking = true // no tick is needed while it polls
	n.poll(context.Background(), &k.waiter)
	k.ticking = false
	if n.poller == &k.waiter {
		n.poller = nil
	}
}

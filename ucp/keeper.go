package ucp

import "time"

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
	doubts      int  // ticks for which callers are not trusted, since they left somebody stranded
}

const (
	tickTime = time.Millisecond
	// trustedWaits in a tick leave gaps no longer than the keeper takes to wake.
	trustedWaits = 20
	// doubtTicks makes stranded waiters too rare to matter.
	doubtTicks = 1000
)

// urgent reports whether anybody would notice a tick without progress.
func (s *shard) urgent() bool { return s.parked > 0 || s.node.services.Load() > 0 }

func (s *shard) callKeeper() {
	k := &s.keeper
	if !k.ticking && !s.stopped {
		k.ticking = true
		k.tick.Reset(tickTime)
	}
	if !k.trusting && s.urgent() {
		k.trusting = true
		signal(k.nudge)
	}
}

func (s *shard) keep() {
	k := &s.keeper
	defer close(k.gone)
	for ticked := false; ; {
		select {
		case <-k.nudge:
			ticked = false
		case <-k.tick.C:
			ticked = true
		}
		s.lock()
		if s.stopped {
			k.tick.Stop()
			s.mu.Unlock()
			return
		}
		s.lookIn(ticked)
		s.unlock()
	}
}

// foundStranded reports whether a parked waiter's answer or an idle handler's
// message had come, with nobody there to see it.
func (s *shard) foundStranded() bool {
	s.spawned = false
	return s.urgent() && !s.attended() && s.worker.Progress() > 0 && (s.readied > 0 || s.spawned)
}

func (s *shard) lookIn(ticked bool) {
	k := &s.keeper
	abandoned := ticked && k.waits == 0
	if ticked && s.foundStranded() {
		k.doubts = doubtTicks
	}
	k.trusting = k.waits >= trustedWaits && k.doubts == 0
	if ticked {
		k.ticking, k.waits, k.doubts = false, 0, max(0, k.doubts-1)
	}
	if s.attended() || !abandoned && !s.urgent() {
		return
	}
	k.tick.Stop()
	k.ticking = true // no tick is needed while it polls
	s.stand(&k.waiter)
	k.ticking = false
}

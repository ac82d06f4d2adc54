package ucp

import (
	"sync"
	"time"
)

// A session's link must be read even while no call waits for it: to answer the peer, to
// take messages off its hands, and to notice its end. The keeper is the goroutine that
// leads the inbound pump then.
//
// Where the peer can ask for something at any time, because there are handlers or shared
// memory, the keeper always leads. Elsewhere it would only stand between the link and a
// caller that is about to come back. So it starts once the link has been left alone for a
// while, and stops as soon as it has served a call.

// sweepInterval is that while, give or take a factor of two.
const sweepInterval = 25 * time.Millisecond

// A keeper is a session's state for this. The inbound lock guards it.
type keeper struct {
	waiter
	running   bool
	permanent bool
	swept     bool // the session is on the sweeper's list
	young     bool // it has not been swept yet
	visited   bool // a call has led the pump since the last sweep
}

// attend makes the keeper permanent.
func (s *session) attend() {
	s.keeper.permanent = true
	if s.in.leader == nil {
		s.startKeeper()
	}
}

func (s *session) startKeeper() {
	if !s.keeper.running && !s.released {
		s.keeper.running = true
		go s.keep()
	}
}

func (s *session) keep() {
	s.in.Lock()
	defer s.in.Unlock()
	if !s.released && s.in.leader == nil {
		s.keeper.done = false
		_ = s.in.wait(noLimit, &s.keeper.waiter) // it has no limit to fail by
	}
	s.keeper.running = false
	if s.in.leader == nil {
		s.inVacated()
	}
}

// finish ends a call's wait for the inbound pump.
func (s *session) finish(w *waiter) {
	s.in.finish(w)
	if s.in.leader == &s.keeper.waiter && !s.keeper.permanent {
		s.in.finish(&s.keeper.waiter)
	}
}

func (s *session) inVacated() {
	s.keeper.visited = true
	switch {
	case s.released:
		s.retire(&s.in.pump)
	case s.keeper.permanent:
		s.startKeeper()
	case !s.keeper.swept:
		s.keeper.swept = true
		sweeper.add(s)
	}
}

// leavesStreamInLink reports whether the keeper should stop buffering a stream that the
// program is not reading. A window that has grown would let it take far more than a socket
// does, and that is worth it only if something else may be waiting behind the stream.
func (s *session) leavesStreamInLink() bool {
	return s.stream.unread.Len() > s.config.window() && !s.keeper.permanent && s.handlers.idle == nil && !hasMemories()
}

// recallKeeper follows a Read of the backlog. A keeper that has left the stream in the link
// would not come back by itself, and the program may never wait for the link again.
func (s *session) recallKeeper() {
	if !s.keeper.swept && !s.keeper.running && s.in.leader == nil {
		s.inVacated()
	}
}

// sweep starts the keeper if it is due, and reports whether to look again.
func (s *session) sweep() bool {
	s.in.Lock()
	defer s.in.Unlock()
	if s.keeper.young {
		s.keeper.young = false
		s.startCheckups()
	}
	vacant := s.in.leader == nil && !s.released && !s.leavesStreamInLink()
	s.keeper.swept = vacant && s.keeper.visited
	if vacant && !s.keeper.visited {
		s.startKeeper()
	}
	s.keeper.visited = false
	return s.keeper.swept
}

// The sweeper looks after all sessions without a leader on one timer, since a timer for
// each would wake the process once more for every request on a quiet connection.
var sweeper sweepList

type sweepList struct {
	mu       sync.Mutex
	sessions []*session
	spare    []*session
	timer    *time.Timer
	running  bool
}

func (l *sweepList) add(s *session) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sessions = append(l.sessions, s)
	switch {
	case l.timer == nil:
		l.timer = time.AfterFunc(sweepInterval, l.sweep)
	case !l.running:
		l.timer.Reset(sweepInterval)
	}
	l.running = true
}

func (l *sweepList) sweep() {
	l.mu.Lock()
	due := l.sessions
	l.sessions = l.spare
	l.mu.Unlock()
	for _, s := range due {
		if s.sweep() {
			l.add(s)
		}
	}
	clear(due)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.spare, l.running = due[:0], len(l.sessions) > 0
	if l.running {
		l.timer.Reset(sweepInterval)
	}
}

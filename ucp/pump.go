package ucp

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucp/internal/link"
)

// A pump is how goroutines wait for one direction of a link.
//
// The first to wait is the leader. It moves the link on for everybody, polling for a
// moment and then sleeping in Go's netpoller, just as it would on a socket. The others
// are followers, and sleep on channels. A leader that has what it came for makes the
// oldest follower the next. So a lone caller is never handed anything by another goroutine.
//
// The link is given a call's buffer only under the lock, and never blocks there. A call that
// gives up therefore has its buffer back as soon as it has the lock. While there is a leader,
// nobody else takes a step.
type pump struct {
	fairMutex
	side      side
	link      link.Link
	direction link.Direction
	socket    link.Socket // the same link, if it is of that kind and the direction is In
	// betweenFrames says that the last step has left no payload half read.
	betweenFrames bool
	// guessing says that the next step would read a header and its payload together.
	guessing bool

	// spinner belongs to the leader, or without one to the lock's holder. It is allocated apart,
	// because package wait may keep it after the session has ended.
	spinner *wait.Spinner

	leader    *waiter
	followers list[waiter]
	asleep    bool        // the leader is in the link's Sleep, and not in try
	watching  bool        // the leader is polling without the lock
	stirred   atomic.Bool // and should stop
	retired   bool        // it has finished with the link
	boundTry  func() bool // see try

	// A sleeping leader cannot select on its context, so that calls nudge when it ends.
	// The registration is kept, since the next call often has the same context.
	watched <-chan struct{}
	unwatch func() bool
}

// A side is the half of a session that a pump moves on.
type side interface {
	// step does a bounded amount of work, and reports whether there was any.
	step() bool
	// likely reports cheaply whether a step would find work.
	likely() bool
	// unlockAndSpin releases the lock, polls for a moment, and reports whether that has made
	// a sleep needless.
	unlockAndSpin() bool
	// beforeSleep is called without the lock.
	beforeSleep()
	// vacated is called when the leader leaves and nobody follows.
	vacated()
}

// A limit ends a wait early. A context is one. A limit whose Done is nil calls the pump's
// nudge instead, if it ever ends.
type limit interface {
	Err() error
	Done() <-chan struct{}
}

var noLimit limit = context.Background()

// A waiter is one goroutine's place in a pump, whose lock guards it.
type waiter struct {
	done  bool
	limit limit
	place place[waiter]
	wake  chan struct{}
	need  *need // in the outbound pump
}

func (w *waiter) signal() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

func (w *waiter) over() bool { return w.done || w.limit.Err() != nil }

// wait returns nil once finish has been called for w, or else the limit's error. The
// caller holds the lock, which is released meanwhile.
func (p *pump) wait(lim limit, w *waiter) error {
	for !w.done {
		if err := lim.Err(); err != nil {
			return err
		}
		w.limit = lim
		if p.leader == nil {
			p.leader = w
		} else {
			p.follow(w)
		}
		if p.leader == w {
			p.lead(w)
		}
		w.limit = nil
	}
	return nil
}

func (p *pump) follow(w *waiter) {
	if w.wake == nil {
		w.wake = make(chan struct{}, 1)
	}
	ended := w.limit.Done()
	p.followers.push(&w.place, w)
	for p.leader != w && !w.over() {
		p.Unlock()
		if ended == nil {
			<-w.wake
		} else {
			select {
			case <-w.wake:
			case <-ended:
			}
		}
		p.Lock()
	}
	p.followers.remove(&w.place)
}

func (p *pump) lead(w *waiter) {
	for !w.over() {
		if p.side.likely() && p.side.step() {
			if !w.done {
				p.Yield()
			}
			continue
		}
		sleeps := !p.side.unlockAndSpin()
		if sleeps {
			p.sleep(w)
		}
		p.Lock()
		if sleeps {
			p.sharer.Slept()
		}
		p.asleep, p.watching = false, false
	}
	p.leader = p.followers.pop()
	if p.leader != nil {
		p.leader.signal()
	} else {
		p.side.vacated()
	}
}

func (p *pump) sleep(w *waiter) {
	p.side.beforeSleep()
	p.Lock()
	p.asleep = true
	if ended := w.limit.Done(); ended != nil && ended != p.watched {
		p.stopWatching()
		p.watched, p.unwatch = ended, context.AfterFunc(w.limit.(context.Context), p.nudge)
	}
	// Within a frame, the first read after a sleep must be the long one. Linux grows a socket's
	// receive buffer only if that read leaves little behind.
	readsAhead := p.socket != nil && p.betweenFrames
	needless, guessing := readsAhead && (w.over() || p.side.likely()), p.guessing
	p.Unlock()
	if !readsAhead {
		p.link.Sleep(p.direction, p.try())
	} else if !needless {
		p.socket.AwaitBytes(guessing)
	}
	wait.Woken()
}

func (p *pump) stopWatching() {
	if p.unwatch != nil {
		p.unwatch()
		p.watched, p.unwatch = nil, nil
	}
}

// tryStep reports whether the leader has a reason to stop polling or sleeping.
func (p *pump) tryStep() bool {
	p.Lock()
	asleep := p.asleep
	p.asleep = false
	moved := p.leader.over() || p.side.step()
	p.asleep = asleep && !moved
	p.Unlock()
	return moved
}

// try returns tryStep, for callees that keep it. Binding it allocates, so the leader does that once.
func (p *pump) try() func() bool {
	if p.boundTry == nil {
		p.boundTry = p.tryStep
	}
	return p.boundTry
}

// finish ends a waiter's wait. The caller holds the lock.
func (p *pump) finish(w *waiter) {
	w.done = true
	switch {
	case p.followers.remove(&w.place):
		w.signal()
	case w == p.leader:
		p.rouse()
	}
}

// rouse has the leader look at its wait again.
func (p *pump) rouse() {
	if p.asleep {
		p.link.Wake(p.direction)
	} else if p.watching {
		p.stirred.Store(true)
	}
}

// finishAll ends every wait.
func (p *pump) finishAll() {
	for w := p.followers.front(); w != nil; w = p.followers.front() {
		p.finish(w)
	}
	if p.leader != nil {
		p.finish(p.leader)
	}
}

// nudge wakes the waiters whose limits have ended.
func (p *pump) nudge() {
	p.Lock()
	defer p.Unlock()
	for at := p.followers.first; at != nil; at = at.next {
		if at.member.over() {
			at.member.signal()
		}
	}
	if p.leader != nil && p.leader.over() {
		p.rouse()
	}
}

// A fairMutex is a mutex whose holder can let others in between the steps of a long job.
// Merely unlocking and locking a sync.Mutex keeps them out for a millisecond.
type fairMutex struct {
	mu     sync.Mutex
	queued atomic.Int32
	sharer wait.Sharer
}

func (m *fairMutex) Lock() {
	if !m.mu.TryLock() {
		m.queued.Add(1)
		m.mu.Lock()
		m.queued.Add(-1)
	}
}

func (m *fairMutex) Unlock() { m.mu.Unlock() }

// Yield releases the lock for a moment if somebody has asked for it, or the job has had the
// processor for long.
func (m *fairMutex) Yield() {
	if m.queued.Load() > 0 {
		m.mu.Unlock()
		runtime.Gosched()
		m.mu.Lock()
	}
	if m.sharer.Due() {
		m.sharer.Share(m.mu.Unlock, m.mu.Lock)
	}
}

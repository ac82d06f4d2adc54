package ucx

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A stall is why a frame cannot be handled yet. The frame stays where it is, and the
// socket is not read meanwhile, which is the only way to hold a UCX sender back.
type stall uint32

const (
	flowing stall = iota
	errFull
	errEarly
	errUnheard
	stalls
)

func (s stall) Error() string {
	return [stalls]string{
		errFull:    "the program has yet to take what was delivered",
		errEarly:   "a frame depends on one that has not come",
		errUnheard: "the peer has yet to read our answers",
	}[s]
}

// stalledLinks are a worker's links with one stall.
type stalledLinks struct {
	some  atomic.Bool
	mu    sync.Mutex
	links map[*link]struct{}
}

func (s *stalledLinks) set(l *link, member bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.links == nil {
		s.links = map[*link]struct{}{}
	}
	if member {
		s.links[l] = struct{}{}
	} else {
		delete(s.links, l)
	}
	s.some.Store(len(s.links) > 0)
}

func (in *inbox) stall() stall { return stall(in.stalled.Load()) }

// setStall reports whether that is a change.
func (l *link) setStall(s stall) bool {
	old := l.in.stall()
	if s == old {
		return false
	}
	l.in.stalledSince.Store(new(time.Now()))
	l.in.stalled.Store(uint32(s))
	l.worker.stalled[old].set(l, false)
	if s != flowing {
		l.worker.stalled[s].set(l, true)
		l.active.wake.raise()
	}
	l.wake.raise() // to change what it watches
	return true
}

// retry follows any change that may end a stall.
func (w *Worker) retry(s stall) {
	stalled := &w.stalled[s]
	if !stalled.some.Load() {
		return
	}
	stalled.mu.Lock()
	defer stalled.mu.Unlock()
	for l := range stalled.links {
		l.wake.raise()
	}
}

// checkStall fails a link whose stall cannot end, and returns when to look again.
func (l *link) checkStall() time.Duration {
	config := &l.worker.config
	s, c := l.in.stall(), l.conn.Load()
	if c != nil && l.out.broken.Load() {
		c.end(peerFailed(errors.New("its socket is closed")))
	}
	if left := config.ConnectTimeout - time.Since(*l.in.stalledSince.Load()); left > 0 {
		return left
	}
	switch {
	case s == errEarly:
		l.fail(wire.Malformed("%v", s))
	case s == errFull && c != nil && c.asking.Load() > 0 && l.active.serving.Load():
		l.fail(fmt.Errorf("%w: a handler awaits an answer that is behind more than Config.Window (%d bytes) of messages", ucs.ErrBusy, config.Window))
	}
	return config.ConnectTimeout
}

// entryCost is charged for each thing that is held, besides its bytes.
const entryCost = 256

// full reports whether the link must deliver nothing more.
func (l *link) full() bool { return l.held.Load() >= int64(l.worker.config.Window) }

func (l *link) charge(n int) { l.held.Add(int64(n)) }

func (l *link) refund(n int) {
	l.held.Add(-int64(n))
	if l.in.stall() == errFull {
		l.wake.raise()
	}
}

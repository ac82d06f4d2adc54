package wait

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// Many goroutines that each polled their own memory would keep the scheduler busy with
// nothing. So they form groups, one for every two processors. The first of a group to wait
// is its watcher, and polls for all. The others sleep on channels until it wakes them.

var (
	groups = sync.OnceValue(func() []group { return make([]group, max(runtime.GOMAXPROCS(0)/2, 1)) })
	joined atomic.Uint32
)

type group struct {
	history // which belongs to the watcher
	watched atomic.Bool
	waiting atomic.Bool // it has members

	mu      sync.Mutex
	members []*member
	_       [64]byte // keeps groups out of each other's cache lines
}

// A member is a Spinner's place in its group.
type member struct {
	group  *group
	ready  func() bool
	looks  int
	result chan result
}

// A result is why a member is woken.
type result uint8

const (
	isReady result = iota
	mustSleep
	mustWatch
)

// Watch is Spin for a ready that is cheap, does no work, and may be called from any goroutine.
func (s *Spinner) Watch(ready func() bool) bool {
	if s.Off {
		return false
	}
	m := &s.member
	if m.group == nil {
		all := groups()
		m.group, m.result = &all[int(joined.Add(1))%len(all)], make(chan result, 1)
	}
	g := m.group
	m.ready = ready
	if !g.watched.CompareAndSwap(false, true) {
		if r := g.await(m); r != mustWatch {
			return r == isReady
		}
	}
	came := g.due() && g.run(ready, g)
	if came && g.alone {
		s.glanceUntil = g.began + budget
	}
	g.leave(came)
	return came
}

// await sleeps until the watcher has something to say.
func (g *group) await(m *member) result {
	g.mu.Lock()
	g.waiting.Store(true) // before the look at watched, which leave does the other way round
	if g.watched.CompareAndSwap(false, true) {
		g.waiting.Store(len(g.members) > 0)
		g.mu.Unlock()
		return mustWatch
	}
	m.looks = 0
	g.members = append(g.members, m)
	g.mu.Unlock()
	return <-m.result
}

// maxLooks is how often a member is looked at before it is left to sleep on its own, as its
// connection has gone quiet.
const maxLooks = int(breath / turn)

// wakeReady wakes the members whose wait is over, and reports whether there were any.
func (g *group) wakeReady() (woke bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.members = slices.DeleteFunc(g.members, func(m *member) bool {
		m.looks++
		switch {
		case m.ready():
			woke = true
			m.result <- isReady
		case m.looks == maxLooks:
			m.result <- mustSleep
		default:
			return false
		}
		return true
	})
	g.waiting.Store(len(g.members) > 0)
	return woke
}

// leave ends a watch. After a success the newest member, which is likely to wait longest,
// takes over. Otherwise all go to sleep.
func (g *group) leave(succeeded bool) {
	g.watched.Store(false)
	if !g.waiting.Load() {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	last := len(g.members) - 1
	switch {
	case last < 0 || !g.watched.CompareAndSwap(false, true):
		return // a newcomer watches for them
	case succeeded:
		g.members[last].result <- mustWatch
		g.members = slices.Delete(g.members, last, last+1)
	default:
		for _, m := range g.members {
			m.result <- mustSleep
		}
		g.members = slices.Delete(g.members, 0, last+1)
		g.watched.Store(false)
	}
	g.waiting.Store(len(g.members) > 0)
}

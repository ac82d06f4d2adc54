package ucp

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/cpu/spin"
	"github.com/gouct/gouct/ucp/core"
)

// A shard is one core.Worker, under a lock that its connections share. A worker
// copies on one core at a time, so a node spreads its connections over several.
type shard struct {
	mu         sync.Mutex
	contenders atomic.Int32 // goroutines that want mu, which a poller must let in
	worker     *core.Worker
	node       *node
	conns      atomic.Int32

	// Who makes progress: see wait.go.
	poller, sleeper *waiter
	parked, readied int
	spawned         bool      // a handler's goroutine was started, and may need this thread
	roused          bool      // the sleeper has been woken
	turnStart       time.Time // when a caller last gave its thread up
	policy          spin.Policy
	keeper          keeper
	next            *waiter // for the call that holds the lock, until that has to let go
	spare           []*waiter
	stopped         bool

	// See helpSiblings.
	calls   int // that have ended since the worker was last polled
	_       [cacheLine]byte
	sibling atomic.Pointer[shard] // the next in a ring of the node's
	laden   atomic.Bool
	_       [cacheLine]byte
}

const cacheLine = 64

func newShard(n *node, worker *core.Worker) *shard {
	s := &shard{node: n, worker: worker}
	s.keeper = keeper{nudge: make(chan struct{}, 1), gone: make(chan struct{}), tick: time.NewTimer(tickTime), ticking: true}
	s.keeper.waiter.habit, s.keeper.waiter.wants = spinIfUrgent, func() bool { return !s.stopped }
	s.next = s.newWaiter()
	s.sibling.Store(s)
	return s
}

func (s *shard) lock() {
	if !s.mu.TryLock() {
		s.contend()
	}
}

func (s *shard) contend() {
	s.contenders.Add(1)
	s.mu.Lock()
	s.contenders.Add(-1)
}

// unlock ends a use of the worker, and sees to it that progress goes on.
func (s *shard) unlock() {
	if s.needsRelief() {
		s.relieve()
	}
	s.mu.Unlock()
}

func (s *shard) needsRelief() bool {
	return s.poller == nil && (s.sleeper != nil || !s.keeper.ticking || !s.keeper.trusting && s.urgent())
}

func (s *shard) relieve() {
	if s.sleeper != nil {
		s.rouse() // what it armed may not cover what was just posted
	} else if s.readied == 0 {
		s.callKeeper()
	}
}

// locked runs a call that is not on the data path.
func (s *shard) locked(call func() error) error {
	s.lock()
	defer s.unlock()
	return call()
}

// unlocked lets go of the lock during a call.
func (s *shard) unlocked(call func()) {
	s.mu.Unlock()
	call()
	s.lock()
}

// ladenCalls in a row may leave data that a transport holds back for company.
const ladenCalls = 2

// helpSiblings polls the other workers that have taken calls since they were last
// polled. A goroutine that sends on several connections and then waits on one would
// otherwise leave what the others hold to a timer.
func (s *shard) helpSiblings() {
	for other := s.sibling.Load(); other != s; other = other.sibling.Load() {
		if other.laden.Load() && other.mu.TryLock() {
			if other.unload(0); !other.attended() {
				other.worker.Progress() // which learns that no more is coming,
				other.worker.Progress() // and acts on that
			}
			other.unlock()
		}
	}
}

// unload notes a poll of the worker, and sets the count of calls anew.
func (s *shard) unload(calls int) {
	if s.calls >= ladenCalls {
		s.laden.Store(false)
	}
	s.calls = calls
}

// stop returns once nobody polls the worker or sleeps on it.
func (s *shard) stop() {
	s.lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.worker.Wake()
	signal(s.keeper.nudge)
	s.unlocked(func() { <-s.keeper.gone })
	for s.sleeper != nil { // its request has ended, but it has yet to run
		s.worker.Wake()
		s.unlocked(runtime.Gosched)
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

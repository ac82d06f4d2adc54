// Package wait decides whether a goroutine that has nothing to do polls for a moment or
// goes to sleep at once.
//
// Polling saves a sleep and a wake-up if the work comes soon, and wastes a processor if it
// does not. So a Spinner polls for at most a few times what those cost, and only while
// that has been paying. Goroutines that could run go first, unless they have just had a long turn.
// docs/performance.md has the measurements behind the constants.
package wait

import (
	"runtime"
	"runtime/metrics"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/cpu/clock"
)

const (
	// budget is how long one wait may poll.
	budget = 60 * time.Microsecond
	// turn is how long a wait polls before it yields to the scheduler without being sure
	// that somebody else wants to run. It is also the most that one yield is charged, so
	// that time which others have used does not count against the budget.
	turn = time.Microsecond
	// maxPause is the longest that polling which has not paid is left off.
	maxPause = 32 * breath
	// breath is how long a program with one processor may poll without a look at its other sockets.
	// Go takes one only when it has nothing to run, and otherwise every 10 ms.
	breath = time.Millisecond

	// A wait that has polled in vain has wasted what about missCost others save.
	missCost = 4
	// pollsPerLook spaces the looks at the clock, which costs about as much as that many polls.
	pollsPerLook = 32
)

// A Spinner remembers how one goroutine's recent waits went. The zero value is ready.
//
// Each of its methods reports whether what it waits for has come. If not, the caller sleeps.
type Spinner struct {
	// Off turns polling off.
	Off bool

	history
	member      member
	glanceUntil time.Duration // or zero
}

// Spin calls poll until that returns true.
func (s *Spinner) Spin(poll func() bool) bool {
	return !s.Off && s.due() && (poll() || s.run(poll, nil))
}

// lastOnSocket is the Spinner that has last called SpinIfIdle.
var lastOnSocket atomic.Pointer[Spinner]

// SpinIfIdle is Spin for a poll that is a system call on one socket. The netpoller watches all
// sockets at once, and at no cost where the program has other work. So this polls only after a
// run of waits on this socket alone, and only while there is no work for another processor.
func (s *Spinner) SpinIfIdle(poll func() bool) bool {
	if s.Off {
		return false
	}
	if lastOnSocket.Load() != s {
		lastOnSocket.Store(s)
		s.paused, s.streak = true, 0
		return false
	}
	if !s.due() {
		return false
	}
	for start, first := clock.Now(), true; ; first = false {
		runnable, running := s.count()
		at := clock.Now()
		busy := running > 1 && !s.trial || runnable > 0 && runtime.GOMAXPROCS(0) > 1
		if busy || at-start > s.allowance(budget) {
			return s.missed()
		}
		if s.mustSleep(at) {
			return false
		}
		// The kernel tends to put both peers on one core. A yield can move this one off it.
		if runnable > 0 || s.trial {
			runtime.Gosched()
		}
		for polls := range missCost { // since the census takes as long as one
			if poll() {
				return first && polls == 0 || s.came(clock.Now()-start <= budget)
			}
		}
	}
}

// run polls until poll returns true or the budget is spent. It also watches for the others
// in a group, if it is given one, and their successes renew the budget.
func (h *history) run(poll func() bool, others *group) bool {
	var spent time.Duration
	start := clock.Now()
	last, woke := start, false
	rounds := 0 // that have found nothing
	h.began, h.alone = start, others != nil && !others.waiting.Load()
	for spent < h.allowance(budget) {
		h.yield(spent, woke)
		at := clock.Now()
		spent += min(at-last, turn)
		last, h.alone = at, h.alone && at-start <= glanceTime
		if h.mustSleep(at) {
			return false
		}
		woke = others != nil && others.waiting.Load() && others.wakeReady()
		if woke {
			// A wait that was long only because other goroutines ran has wasted nothing.
			h.came(at-start <= budget || rounds <= missCost)
			spent, start, rounds = 0, at, 0
			if ready := poll(); ready || h.paused {
				return ready
			}
			continue
		}
		rounds++
		for range pollsPerLook {
			if poll() {
				return h.came(at-start <= budget || rounds <= missCost)
			}
		}
		last = clock.Now() // unlike a yield, the polls are charged in full: they may be system calls
		spent += last - at
	}
	return h.missed()
}

// yield lets others run if that is due.
func (h *history) yield(spent time.Duration, woke bool) {
	var due bool
	switch {
	case woke:
		due = true
	case crowded.Load(): // those have had their share, and would keep the processor for as long again
		due, h.alone = spent >= budget/2, false
	case spent >= turn:
		due = true
	default: // a yield may wake another thread, which costs more than a short wait takes
		runnable, _ := h.count()
		due = runnable > 0
		h.alone = h.alone && !due
	}
	if due {
		yieldToGoroutines()
	}
	// The peer's thread may be waiting for this CPU. If it was, the next few waits give way at
	// once. Not all do, since it is a spell of polling that gets the two a CPU each.
	switch {
	case h.threads.taken && h.gaveWay < maxScore:
		h.gaveWay++
	case spent >= budget/4:
		h.gaveWay = 0
	default:
		return
	}
	h.threads = h.threads.make(yieldThread)
}

// A census asks the scheduler about the program's goroutines.
type census [2]metrics.Sample

// count returns how many wait for a processor, and how many have one.
func (c *census) count() (runnable, running uint64) {
	c[0].Name, c[1].Name = "/sched/goroutines/runnable:goroutines", "/sched/goroutines/running:goroutines"
	metrics.Read(c[:])
	return c[0].Value.Uint64(), c[1].Value.Uint64()
}

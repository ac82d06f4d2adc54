package wait

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/cpu/clock"
)

// In a program whose processors are all taken by goroutines that never block, a goroutine
// that gives its processor up gets the next only after a preemption, 10 ms or more later.
// A long transfer that did so at every gap would move one ring of bytes in that time.

// crowded says that the last yield has waited for other goroutines to be preempted.
var crowded atomic.Bool

// crowdedYield is how long such a yield takes at least.
const crowdedYield = 5 * breath

func yieldToGoroutines() {
	start := clock.Now()
	runtime.Gosched()
	if long := clock.Now()-start > crowdedYield; long != crowded.Load() {
		crowded.Store(long)
	}
}

// repaid is the time by which the program's holds will have taken only 1/missCost of one
// processor's time.
var repaid atomic.Int64

// Hold comes before another way of waiting, when the peer is in the middle of a long transfer.
// In a crowded program it keeps Go's processor through the gap, and leaves the CPU to the peer.
func (s *Spinner) Hold(ready func() bool) bool {
	if s.Off {
		return false
	}
	if runnable, _ := s.count(); runnable == 0 {
		return false
	}
	if !crowded.Load() {
		yieldToGoroutines()
	}
	for start := clock.Now(); !ready(); {
		at := clock.Now()
		if !crowded.Load() || time.Duration(repaid.Load())-at > missCost*crowdedYield {
			return false
		}
		if at-start > budget/4 {
			napThread()
			repaid.Store(int64(max(time.Duration(repaid.Load()), at) + missCost*(clock.Now()-at)))
		}
	}
	return true
}

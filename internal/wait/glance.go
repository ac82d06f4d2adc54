package wait

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/clock"
)

// Asking the scheduler who else wants to run takes longer than a round trip through shared
// memory. So after a Watch that was short and had the program to itself, waits begin with a
// glance, which asks nobody. That goes on for as long as one wait may poll.

// glanceTime is how long a glance lasts at most.
const glanceTime = missCost * turn

// Glance comes before Watch. It may poll for a moment until word is not zero.
//
// In a stream it looks only at the end of that moment. Each look takes the word's cache line
// from the writer, which is several times as fast if it is left alone.
func (s *Spinner) Glance(word *uint64, stream bool) bool {
	if s.glanceUntil == 0 {
		return false
	}
	start := clock.Now()
	for at := start; start < s.glanceUntil && at-start < glanceTime; {
		if !stream && turnsUp(word) {
			return true
		}
		at = clock.Now()
	}
	if start < s.glanceUntil && atomic.LoadUint64(word) != 0 {
		return true
	}
	s.glanceUntil = 0
	return false
}

// turnsUp polls for several times as long as a look at the clock takes.
func turnsUp(word *uint64) bool {
	for range 8 * pollsPerLook {
		if atomic.LoadUint64(word) != 0 {
			return true
		}
	}
	return false
}

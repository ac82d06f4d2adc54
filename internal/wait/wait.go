// Package wait decides whether a goroutine that has nothing to do polls for a moment
// or goes to sleep at once. Polling saves the cost of a sleep and a wake-up if the
// work comes soon, and wastes a processor if it does not, so a Spinner polls only
// while that has been paying.
package wait

import "runtime"

const (
	pollsPerYield = 8
	maxYields     = 200
	missCost      = 4
	maxScore      = 16
	maxSkips      = 256
)

// A Spinner remembers how one goroutine's recent waits went. The zero value is ready.
type Spinner struct {
	// Off turns polling off.
	Off bool

	score   int
	skips   int // waits to sleep through before polling is tried again
	backoff int
}

// Spin calls poll until it returns true, and reports whether it did. If not, the
// caller sleeps. Other goroutines run between the polls.
func (s *Spinner) Spin(poll func() bool) bool {
	if s.Off {
		return false
	}
	if s.skips > 0 {
		s.skips--
		return false
	}
	if poll() {
		return true
	}
	for range maxYields {
		runtime.Gosched()
		for range pollsPerYield {
			if poll() {
				s.score = min(s.score+1, maxScore)
				if s.score == maxScore {
					s.backoff = 0
				}
				return true
			}
		}
	}
	s.score -= missCost
	if s.score < 0 {
		s.backoff = min(2*s.backoff+1, maxSkips)
		s.score, s.skips = 0, s.backoff
	}
	return false
}

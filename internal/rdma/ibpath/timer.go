package ibpath

import "time"

// AckTimeout is InfiniBand's 5-bit code for an acknowledgement timeout.
// 0 means none.
type AckTimeout uint8

const maxAckTimeout AckTimeout = 31

// Duration returns the timeout that the code stands for.
func (t AckTimeout) Duration() time.Duration {
	if t == 0 {
		return 0
	}
	return 4096 * time.Nanosecond << t
}

// AckTimeoutFor returns the shortest timeout of at least d, or the longest.
func AckTimeoutFor(d time.Duration) AckTimeout {
	t := AckTimeout(1)
	for t < maxAckTimeout && t.Duration() < d {
		t++
	}
	return t
}

// RNRTimer is InfiniBand's 5-bit code for the wait after "receiver not ready".
type RNRTimer uint8

// Code 0 continues the series after 31.
const longestRNRTimer RNRTimer = 0

// Duration returns the wait that the code stands for: 1, 2, 3, 4, 6, 8, 12, ...
// times 10 µs.
func (t RNRTimer) Duration() time.Duration {
	const unit = 10 * time.Microsecond
	switch {
	case t == longestRNRTimer:
		return unit << 16
	case t == 1:
		return unit
	case t%2 == 0:
		return unit << (t / 2)
	}
	return 3 * unit << (t/2 - 1)
}

// RNRTimerFor returns the shortest wait of at least d, or the longest.
func RNRTimerFor(d time.Duration) RNRTimer {
	for t := RNRTimer(1); t < 32; t++ {
		if t.Duration() >= d {
			return t
		}
	}
	return longestRNRTimer
}

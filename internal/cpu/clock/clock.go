// Package clock is the monotonic clock of the data paths.
package clock

import "time"

var start = time.Now()

// Now returns the time since the process started. It reads the monotonic clock
// alone, which costs half of time.Now.
func Now() time.Duration { return time.Since(start) }

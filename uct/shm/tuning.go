//go:build linux

package shm

import "time"

// These are the constants that were chosen by measuring. docs/performance.md has what
// each gains.
const (
	// stepFrames is how many frames a writer sends between two looks around. In a
	// burst it prefetches at each step, and announces every second one.
	stepFrames = 16
	// burstPatience is how long a reader waits for an announcement, from the end of its
	// last batch, before it looks for frames itself. That is how late the last frames can be
	// if a writer stops in mid-burst without telling its worker.
	burstPatience = 3 * time.Microsecond
	// fastBurst is the longest time between the announcements of a burst that is worth
	// reading in batches. In a slower one, the reader's polling costs the writer little.
	fastBurst = 4 * burstPatience
	// longRun is how many frames a sender fences before it leaves that to its receiver,
	// and how many polls find a channel idle before it is parked. Either then takes
	// many times as long as the forced barrier that it may lead to.
	longRun = 1024
)

//go:build linux

package shm

import "time"

// These are the constants that were chosen by measuring. docs/performance.md has what
// each gains.
const (
	// stepFrames is how many frames a writer sends between two looks around. It
	// prefetches two steps ahead, and in a burst announces every second step.
	stepFrames = 16
	// burstPatience is how long a reader waits for an announcement before it looks for
	// frames itself. It covers two steps of large frames, and matters only to a writer
	// that stops in mid-burst without telling its worker.
	burstPatience = 3 * time.Microsecond
	// longRun is how many frames a sender fences before it leaves that to its receiver,
	// and how many polls find a channel idle before it is parked. Either then takes
	// many times as long as the forced barrier that it may lead to.
	longRun = 1024
)

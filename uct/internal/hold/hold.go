// Package hold is how a transport holds small packets back, so that several share a
// system call.
//
// A packet that closely follows a system call is part of a burst, and is held. What
// is held leaves when the worker flushes it: at a Progress that finds that the burst
// has stopped, at a Flush, or before it sleeps. A worker may also post and then turn
// to other things, and for that alone there is a Backstop.
package hold

import (
	"sync"
	"time"

	"github.com/gouct/gouct/internal/cpu/clock"
)

// Longest is when a Backstop steps in, and the finest sleep of the Go runtime.
const Longest = time.Millisecond

// A Burst tells a packet in a burst from a lone one. The zero value is not in one.
type Burst struct{ sentAt time.Duration }

// Sent follows a system call that sent packets.
func (b *Burst) Sent() { b.sentAt = clock.Now() }

// End makes the next packet a lone one.
func (b *Burst) End() { b.sentAt = 0 }

// Continues reports whether the last system call was at most gap ago.
func (b *Burst) Continues(gap time.Duration) bool {
	return b.sentAt != 0 && clock.Now()-b.sentAt <= gap
}

// A Backstop sends what the worker has left behind. Its lock guards what is held,
// and its other methods need it.
type Backstop struct {
	sync.Mutex
	// Send runs with the lock held, on a goroutine of its own.
	Send func()

	timer *time.Timer
	set   bool
}

// Set makes sure that Send runs, after delay unless it is due already.
func (b *Backstop) Set(delay time.Duration) {
	if !b.set {
		b.start(delay)
	}
}

func (b *Backstop) start(delay time.Duration) {
	b.set = true
	if b.timer == nil {
		b.timer = time.AfterFunc(delay, b.fire)
	} else {
		b.timer.Reset(delay)
	}
}

// Clear undoes Set, though a Send that is waiting for the lock still runs.
func (b *Backstop) Clear() {
	if b.set {
		b.set = false
		b.timer.Stop()
	}
}

func (b *Backstop) fire() {
	b.Lock()
	defer b.Unlock()
	b.set = false
	b.Send()
}

package bench

import (
	"context"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// pollsPerPause is how often a spinning loop looks up.
	pollsPerPause = 256
	// pollsPerUpkeep is how rarely a one-sided target makes progress. It cannot
	// stop altogether: keepalive and the end of the round would go unheard.
	pollsPerUpkeep = 1 << 16
	// spinTime is how long a loop spins before it offers its core to another
	// thread, which may be the peer that it waits for.
	spinTime = 50 * time.Microsecond
	// holdTime is how long it keeps other goroutines waiting. Yielding to them
	// wakes a second thread, which disturbs the peer on a small machine.
	holdTime = time.Millisecond
)

// A spinner is what the loops of both layers wait with. It keeps a loop that gets
// nowhere from holding its core, or from going on for ever. A healthy test never
// makes it read the clock.
type spinner struct {
	posted   uint64 // the number of the round's last operation
	arrived  uint64 // of its last message, or the last that was acknowledged
	polls    uint64
	seen     byte // takes the reads that ucx_perftest's loops make
	ended    bool // the peer has said that the round is over
	progress func() int
	*buffers

	// ctx ends when the test fails or is called off.
	ctx  context.Context
	fail context.CancelCauseFunc
	// onModel says that the device is another goroutine.
	onModel bool
	// idle says that only the peer can tell whether the test is moving.
	idle bool

	steps                   uint64 // posted and arrived at the last pause
	stuck                   bool
	since, yielded, offered time.Time
}

func (s *spinner) model() bool { return s.onModel }

func (s *spinner) prepare(n uint64) {
	s.buffers.prepare(n)
	s.posted, s.arrived, s.ended, s.stuck = 0, 0, false, false
}

// poll is one turn of a wait.
func (s *spinner) poll() error {
	s.progress()
	return s.spun()
}

func (s *spinner) pollAsTarget() error {
	if !s.params.OneSided || s.polls%pollsPerUpkeep == 0 {
		s.progress()
	}
	return s.spun()
}

func (s *spinner) spun() error {
	s.polls++
	if s.polls%pollsPerPause != 0 {
		return nil
	}
	return s.pause()
}

func (s *spinner) pause() error {
	if steps := s.posted + s.arrived; steps != s.steps {
		s.steps, s.stuck = steps, false
		return nil
	}
	now := time.Now()
	if !s.stuck {
		s.stuck, s.since, s.yielded, s.offered = true, now, now, now
	}
	if !s.idle && now.Sub(s.since) > s.params.Timeout {
		return fmt.Errorf("nothing has happened for %v (--timeout): the peer is stopped or cut off", s.params.Timeout)
	}
	if s.onModel || now.Sub(s.yielded) > holdTime {
		s.yielded = now
		runtime.Gosched()
	}
	if now.Sub(s.offered) > spinTime {
		s.offered = now
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
	}
	return context.Cause(s.ctx)
}

// awaitArrival waits until a handler has counted the message with that number.
func (s *spinner) awaitArrival(number uint64) error {
	for s.arrived < number {
		if err := s.poll(); err != nil {
			return err
		}
	}
	return nil
}

// beTarget serves a stream of one-sided operations. ucx_perftest's target watches
// a byte of its buffer for the end of the stream, and so takes that cache line
// from the sender again and again. This one does the same to its sender.
func (s *spinner) beTarget(watched *byte) error {
	s.idle = true
	defer func() { s.idle, s.stuck = false, false }()
	for !s.ended {
		if err := s.pollAsTarget(); err != nil {
			return err
		}
		s.seen = *watched
	}
	return nil
}

// land keeps an active message for the check.
func (s *spinner) land(data []byte) {
	if len(data) != s.params.Size() {
		s.fail(fmt.Errorf("%w: a message has %d bytes, not %d", errCorrupt, len(data), s.params.Size()))
	}
	slot := s.slots.of(s.arrived)
	if slot.targets == nil {
		copy(slot.exposed, data)
	}
	slot.scatter(data)
	slot.arrived = true
}

package bench

import (
	"context"
	"errors"
	"math"

	"github.com/gouct/gouct/internal/cpu/cycles"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// These loops do what ucx_perftest's do, call for call, so that the figures of
// the two programs can be compared.

// postsPerProgress is how often a sender makes progress while every operation
// finishes at once.
const postsPerProgress = 16

func (s *uctSide) run(m *meter, n uint64) error {
	test := s.params.Test
	var err error
	m.start()
	switch {
	case test.shape == pingPong:
		err = s.pingPong(m, n)
	case s.role != server:
		err = s.stream(m, n)
	case test.op == opAm:
		err = s.acknowledge(n)
	case test.op == opGet:
		err = s.beTarget(new(byte))
	default:
		err = s.beTarget(s.watched(0))
	}
	if err == nil {
		err = s.flush()
	}
	m.lap()
	if err == nil && s.role == client && test.shape != pingPong && test.op != opAm {
		err = s.endRound()
	}
	if err == nil {
		err = context.Cause(s.ctx)
	}
	return err
}

// pingPong starts with the server's message. All that lies between seeing the
// peer's operation and posting the next is part of the latency, so the loop calls
// nothing there but the transport.
func (s *uctSide) pingPong(m *meter, n uint64) error {
	// The client has one more message to wait for before each of its own.
	var lead uint64
	if s.role == client {
		lead = 1
	}
	oneSided := s.params.OneSided && s.params.Test.op != opAm
	for number := uint64(1); number <= n+1-lead; number++ {
		next := s.slots.of(number)
		if awaited := number - 1 + lead; awaited > 0 {
			// Either way, one byte counts what has arrived.
			for flag, before := s.slots.of(awaited).flag, byte(awaited-1); ; {
				if !oneSided || s.polls%pollsPerUpkeep == 0 {
					s.worker.Progress()
				}
				if *flag != before {
					break
				}
				s.polls++
				if s.polls%pollsPerPause == 0 {
					if err := s.pause(); err != nil {
						return err
					}
				}
			}
		}
		if number > n {
			break
		}
		if err := s.post(next, number); err != nil {
			if err := s.resend(number, err); err != nil {
				return err
			}
		}
		if s.sent(number) {
			s.worker.Progress()
		}
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	return nil
}

// stream is the sender of every test that goes one way.
func (s *uctSide) stream(m *meter, n uint64) error {
	s.outstanding, s.ahead = s.params.Window(), math.MaxInt64
	if s.params.Test.op == opAm {
		s.ahead = uint64(s.params.AmWindow)
	}
	// The loop's state is in s, since the compiler would save and restore it around each call.
	for first := &s.slots[0]; s.posted < n; {
		if s.posted >= s.arrived+s.ahead || s.comp.Pending() >= s.outstanding {
			if err := s.poll(); err != nil {
				return err
			}
			continue
		}
		slot := first
		s.posted++
		if len(s.slots) > 1 {
			slot = s.slots.of(s.posted)
		}
		var err error
		switch s.inline {
		case amShort:
			err = s.ep.AmShort(dataID, slot.header(s.posted), slot.payload)
		case putShort:
			err = s.ep.PutShort(slot.local, s.key, slot.offset)
		default:
			err = s.post(slot, s.posted)
		}
		if err != nil {
			if err := s.resend(s.posted, err); err != nil {
				return err
			}
		}
		if s.progressDue() {
			s.worker.Progress()
		}
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	if s.params.Test.op == opAm {
		return s.awaitArrival(n)
	}
	return nil
}

// acknowledge receives a stream of active messages, and answers each half window
// with a message of the same size.
func (s *uctSide) acknowledge(n uint64) error {
	outstanding, half := s.params.Window(), uint64(s.params.AmWindow/2)
	if s.params.AmHeader == 0 {
		outstanding = 1 // the number is in memory that a pending send still owns
	}
	for acknowledged := uint64(0); acknowledged < n; {
		if err := s.poll(); err != nil {
			return err
		}
		if due := s.arrived >= n || s.arrived > acknowledged+half; due && s.comp.Pending() < outstanding {
			acknowledged = s.arrived
			if err := s.resend(acknowledged, s.post(s.slots.of(acknowledged), acknowledged)); err != nil {
				return err
			}
			if s.sent(acknowledged) {
				s.worker.Progress()
			}
		}
	}
	return nil
}

func (s *uctSide) endRound() error {
	for {
		if err := s.ep.AmShort(endID, 0, nil); !errors.Is(err, ucs.ErrNoResource) {
			return err
		}
		if err := s.poll(); err != nil {
			return err
		}
	}
}

// resend posts an operation again for as long as it lacks resources.
func (s *uctSide) resend(number uint64, err error) error {
	for err == ucs.ErrNoResource { //nolint:errorlint // never wrapped, and on the timed path
		err = s.poll()
		if err == nil {
			err = s.post(s.slots.of(number), number)
		}
	}
	return err
}

// sent counts a posted operation, and reports whether progress is due.
func (s *uctSide) sent(number uint64) bool {
	s.posted = number
	return s.progressDue()
}

func (s *uctSide) progressDue() bool { return s.posted%postsPerProgress == 0 || s.comp.Pending() > 0 }

func (s *uctSide) flush() error {
	if err := s.ep.Flush(uct.FlushRemote, &s.comp); err != nil {
		return err
	}
	for s.comp.Pending() > 0 {
		if err := s.poll(); err != nil {
			return err
		}
	}
	return s.comp.Err()
}

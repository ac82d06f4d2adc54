package bench

import (
	"context"
	"errors"
	"math"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// These loops do what ucx_perftest's do, call for call, so that the figures of
// the two programs can be compared.

// postsPerProgress is how often a sender makes progress while every operation
// finishes at once.
const postsPerProgress = 16

func (s *uctSide) run(m *meter, n uint64) error {
	s.patience.waiting = false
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
	default:
		err = s.beTarget()
	}
	if err == nil {
		err = s.flush()
	}
	m.lap()
	if err == nil && s.role == client && test.shape != pingPong && test.op != opAm {
		err = s.endRound()
	}
	if err == nil {
		err = context.Cause(s.patience.ctx)
	}
	return err
}

// pingPong starts with the server's message.
func (s *uctSide) pingPong(m *meter, n uint64) error {
	answers := s.role == client
	for number := uint64(1); number <= n; number++ {
		if answers {
			if err := s.receive(number); err != nil {
				return err
			}
		}
		if err := s.send(number); err != nil {
			return err
		}
		if err := m.tick(); err != nil {
			return err
		}
		if !answers {
			if err := s.receive(number); err != nil {
				return err
			}
		}
	}
	return nil
}

// receive waits for one operation of the peer's in a ping-pong.
func (s *uctSide) receive(number uint64) error {
	if s.params.Test.op == opAm {
		return s.awaitArrival(number)
	}
	for flag := s.flag(s.slot(number).exposed); ; {
		if err := s.pollAsTarget(); err != nil || *flag != byte(number-1) {
			return err
		}
	}
}

func (s *uctSide) awaitArrival(number uint64) error {
	for s.arrived < number {
		s.worker.Progress()
		if s.arrived >= number {
			break
		}
		if err := s.spun(); err != nil {
			return err
		}
	}
	return nil
}

// stream is the sender of every test that goes one way.
func (s *uctSide) stream(m *meter, n uint64) error {
	outstanding, ahead := s.params.Window(), uint64(math.MaxInt64)
	if s.params.Test.op == opAm {
		ahead = uint64(s.params.AmWindow)
	}
	for number := uint64(1); number <= n; number++ {
		for number-s.arrived > ahead || s.comp.Pending() >= outstanding {
			if err := s.poll(); err != nil {
				return err
			}
		}
		if err := s.post(s.slot(number), number); err != nil {
			if err := s.resend(number, err); err != nil {
				return err
			}
		}
		s.sent(number)
		if err := m.tick(); err != nil {
			return err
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
			if err := s.send(acknowledged); err != nil {
				return err
			}
		}
	}
	return nil
}

// beTarget serves a stream of one-sided operations. ucx_perftest's target
// watches its buffer for the end of a stream of writes, and so takes the cache
// line from the sender again and again. This one does the same to its sender.
func (s *uctSide) beTarget() error {
	watches := s.params.Test.op != opGet && !s.params.GoMemory
	// Only the sender can tell whether the stream is moving.
	defer func() { s.patience.timeout = s.params.Timeout }()
	s.patience.timeout = math.MaxInt64
	for !s.ended {
		if err := s.pollAsTarget(); err != nil {
			return err
		}
		if watches {
			s.seen = s.exposed[0]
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

func (s *uctSide) send(number uint64) error {
	if err := s.post(s.slot(number), number); err != nil {
		if err := s.resend(number, err); err != nil {
			return err
		}
	}
	s.sent(number)
	return nil
}

// resend posts an operation again for as long as it lacks resources.
func (s *uctSide) resend(number uint64, err error) error {
	for err == ucs.ErrNoResource { //nolint:errorlint // never wrapped, and on the timed path
		if err = s.poll(); err == nil {
			err = s.post(s.slot(number), number)
		}
	}
	return err
}

func (s *uctSide) sent(number uint64) {
	s.posted = number
	if number%postsPerProgress == 0 || s.comp.Pending() > 0 {
		s.worker.Progress()
	}
}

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

// poll is one turn of a wait.
func (s *uctSide) poll() error {
	s.worker.Progress()
	return s.spun()
}

// pollsPerUpkeep is how rarely a one-sided target makes progress. It cannot stop
// altogether: keepalive and the end of the round would go unheard.
const pollsPerUpkeep = 1 << 16

func (s *uctSide) pollAsTarget() error {
	if !s.params.OneSided || s.polls%pollsPerUpkeep == 0 {
		s.worker.Progress()
	}
	return s.spun()
}

func (s *uctSide) spun() error {
	if s.polls++; s.polls%pollsPerPause != 0 {
		return nil
	}
	return s.pause()
}

func (s *uctSide) pause() error {
	if err := s.comp.Err(); err != nil {
		return err
	}
	return s.patience.pause(s.posted + s.arrived)
}

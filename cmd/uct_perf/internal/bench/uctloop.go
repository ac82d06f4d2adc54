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
	return s.awaitWrite(number)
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

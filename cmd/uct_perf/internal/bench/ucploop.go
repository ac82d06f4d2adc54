package bench

import (
	"context"
	"fmt"

	"github.com/gouct/gouct/internal/cpu/cycles"
	"github.com/gouct/gouct/ucp/core"
)

// These loops follow those of ucx_perftest's UCP tests.

func (s *ucpSide) run(m *meter, n uint64) error {
	test := s.params.Test
	oneSided := test.op.access() != 0
	var err error
	m.start()
	switch {
	case s.plain(opTag) && test.shape == pingPong:
		err = s.pingPongTags(m, n)
	case s.plain(opTag) && s.role == client:
		err = s.sendTags(m, n)
	case s.plain(opTag):
		err = s.receiveTags(m, n)
	case s.plain(opAm) && test.shape == pingPong:
		err = s.pingPongActive(m, n)
	case test.shape == pingPong:
		err = s.pingPong(m, n)
	case s.role != server:
		err = s.stream(m, n)
	case oneSided:
		err = s.beTarget(s.watched(s.params.Size() - 1))
	default:
		err = s.receiveStream(m, n)
	}
	if err == nil {
		err = s.finish(n)
	}
	m.lap()
	if err == nil && s.role == client && test.shape != pingPong && oneSided {
		err = s.endRound()
	}
	if err == nil {
		err = context.Cause(s.ctx)
	}
	return err
}

// pingPong starts with the server's message.
func (s *ucpSide) pingPong(m *meter, n uint64) error {
	for number := uint64(1); number <= n; number++ {
		if s.role != client {
			if err := s.send(number); err != nil {
				return err
			}
		}
		if err := s.receiveNow(number); err != nil {
			return err
		}
		if s.role == client {
			if err := s.send(number); err != nil {
				return err
			}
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
func (s *ucpSide) stream(m *meter, n uint64) error {
	receives := s.role == loopback && s.params.Test.op.access() == 0
	for number := uint64(1); number <= n; number++ {
		if err := s.send(number); err != nil {
			return err
		}
		if receives {
			if err := s.receive(number); err != nil {
				return err
			}
		}
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	return nil
}

// receiveStream reads the counter for each message, as ucx_perftest's receiver
// does.
func (s *ucpSide) receiveStream(m *meter, n uint64) error {
	for number := uint64(1); number <= n; number++ {
		if err := s.receive(number); err != nil {
			return err
		}
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	return s.acknowledge(n)
}

// acknowledge ends the round once its last message has come.
func (s *ucpSide) acknowledge(n uint64) error {
	if err := s.awaitReceives(n); err != nil {
		return err
	}
	return s.endRound()
}

// finish waits until all that this side sent has reached the peer.
func (s *ucpSide) finish(n uint64) error {
	test := s.params.Test
	if err := s.drain(&s.sends, s.reapSend); err != nil {
		return err
	}
	switch {
	case test.op.access() != 0:
		return s.complete(s.ep.Flush)
	case s.role == loopback:
		return s.awaitReceives(n)
	}
	for s.role == client && test.shape != pingPong && !s.ended {
		if err := s.poll(); err != nil {
			return err
		}
	}
	return nil
}

func (s *ucpSide) endRound() error {
	return s.complete(func(r *core.Request) error { return s.ep.SendActive(uint16(endID), nil, r) })
}

// send gives an operation a place in the window only if it has to be reaped, as
// ucx_perftest has a request only for one that did not finish at once.
func (s *ucpSide) send(number uint64) error {
	e := s.sends.next
	if e.slot != nil {
		if err := s.reapSend(e); err != nil {
			return err
		}
	}
	m := s.slots.of(number)
	s.posted = number
	err := s.post(m, number, &e.Request)
	if s.needsReaping(e) && err == nil {
		e.slot, s.sends.next = m, e.following
	}
	return err
}

// receive posts the receive of a message. Only the stream's also waits for it.
func (s *ucpSide) receive(number uint64) error {
	switch s.params.Test.op {
	case opStream:
		return s.read(number)
	case opAm:
		return nil
	}
	e := s.receives.next
	if s.needsReaping(e) || s.params.Layout.scatters() {
		if err := s.reapReceive(e); err != nil {
			return err
		}
	}
	if s.params.Unexpected {
		if err := s.awaitProbe(); err != nil {
			return err
		}
	}
	m := s.slots.of(number)
	e.slot, s.receives.next, s.arrived = m, e.following, number
	return s.worker.Recv(tag, s.mask, m.landing, &e.Request)
}

// receiveNow is receive, and waits for the message.
func (s *ucpSide) receiveNow(number uint64) error {
	switch s.params.Test.op {
	case opPut:
		return s.awaitWrite(number)
	case opStream:
		return s.read(number)
	case opAm:
		return s.awaitArrival(number)
	}
	e := s.receives.next
	if err := s.receive(number); err != nil {
		return err
	}
	return s.reapReceive(e)
}

// awaitWrite waits for the peer's put in a ping-pong.
func (s *ucpSide) awaitWrite(number uint64) error {
	for flag := s.flag(s.slots.of(number).exposed); ; {
		if err := s.pollAsTarget(); err != nil || *flag != byte(number-1) {
			return err
		}
	}
}

// awaitReceives waits for all messages up to the one with that number.
func (s *ucpSide) awaitReceives(number uint64) error {
	if s.params.Test.op == opAm {
		return s.awaitArrival(number)
	}
	return s.drain(&s.receives, s.reapReceive)
}

func (s *ucpSide) awaitProbe() error {
	for {
		if _, found := s.worker.Probe(tag, s.mask); found {
			return nil
		}
		if err := s.poll(); err != nil {
			return err
		}
	}
}

func (s *ucpSide) read(number uint64) error {
	m := s.slots.of(number)
	for rest := m.landing; len(rest) > 0; rest = rest[s.lone.Len():] {
		if err := s.incoming.Read(rest, &s.lone); err != nil {
			return err
		}
		if err := s.wait(&s.lone); err != nil {
			return err
		}
		s.arrived++
	}
	m.scatter(m.landing)
	return nil
}

// needsReaping spares a plain run the call for a request that has succeeded.
func (s *ucpSide) needsReaping(e *windowEntry) bool {
	return e.Pending() || e.Err() != nil || s.params.Verify
}

// drain reaps the entries that are in use, oldest first.
func (s *ucpSide) drain(w *window, reap func(*windowEntry) error) error {
	for e := w.next; ; {
		if err := reap(e); err != nil {
			return err
		}
		e = e.following
		if e == w.next {
			return nil
		}
	}
}

// reapSend waits until an entry is free.
func (s *ucpSide) reapSend(e *windowEntry) error {
	m := e.slot
	if m == nil {
		return nil
	}
	e.slot = nil
	err := s.wait(&e.Request)
	if s.params.Verify && s.params.Test.op.fetchesWord() {
		storeWord(m.local, e.Value())
	}
	return err
}

func (s *ucpSide) reapReceive(e *windowEntry) error {
	m := e.slot
	if m == nil {
		return nil
	}
	e.slot = nil
	if err := s.wait(&e.Request); err != nil {
		return err
	}
	if e.Len() != len(m.exposed) || e.Tag() != tag {
		return fmt.Errorf("%w: a message has %d bytes and tag %#x, not %d and %#x", errCorrupt, e.Len(), e.Tag(), len(m.exposed), tag)
	}
	m.scatter(m.landing)
	return nil
}

// complete posts one operation and waits for it.
func (s *ucpSide) complete(post func(*core.Request) error) error {
	if err := post(&s.lone); err != nil {
		return err
	}
	return s.wait(&s.lone)
}

func (s *ucpSide) wait(r *core.Request) error {
	for r.Pending() {
		if s.params.Sleep {
			s.progress()
		} else {
			s.worker.Progress()
		}
		if !r.Pending() {
			break
		}
		if err := s.spun(); err != nil {
			return err
		}
	}
	return r.Err()
}

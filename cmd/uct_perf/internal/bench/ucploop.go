package bench

import (
	"context"
	"fmt"

	"github.com/gouct/gouct/internal/cycles"
	"github.com/gouct/gouct/ucp/core"
)

// These loops follow those of ucx_perftest's UCP tests.

func (s *ucpSide) run(m *meter, n uint64) error {
	test := s.params.Test
	oneSided := test.op.access() != 0
	var err error
	m.start()
	switch {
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
func (s *ucpSide) pingPong(m *meter, n uint64) (err error) {
	for number := uint64(1); number <= n && err == nil; number++ {
		if s.role != client {
			err = s.send(number)
		}
		if err == nil {
			err = s.receiveNow(number)
		}
		if err == nil && s.role == client {
			err = s.send(number)
		}
		if err == nil && m.tick(cycles.Now()) {
			err = m.checkpoint()
		}
	}
	return err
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
// does, and acknowledges the last.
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

func (s *ucpSide) send(number uint64) error {
	e := s.sends.take()
	if s.needsReaping(e) {
		if err := s.reapSend(e); err != nil {
			return err
		}
	}
	e.slot, s.posted = s.slots.of(number), number
	return s.post(e.slot, number, &e.Request)
}

// receive posts the receive of a message. Only the stream's also waits for it.
func (s *ucpSide) receive(number uint64) error {
	switch s.params.Test.op {
	case opTag, opTagSync:
		return s.receiveTagged(number)
	case opStream:
		return s.read(number)
	}
	return nil
}

func (s *ucpSide) receiveNow(number uint64) error {
	if s.params.Test.op == opPut {
		return s.awaitWrite(number)
	}
	if err := s.receive(number); err != nil {
		return err
	}
	return s.awaitReceives(number)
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

func (s *ucpSide) receiveTagged(number uint64) error {
	e := s.receives.take()
	if s.needsReaping(e) {
		if err := s.reapReceive(e); err != nil {
			return err
		}
	}
	for s.params.Unexpected {
		if _, found := s.worker.Probe(tag, s.mask); found {
			break
		}
		if err := s.poll(); err != nil {
			return err
		}
	}
	e.slot, s.arrived = s.slots.of(number), number
	return s.worker.Recv(tag, s.mask, e.slot.exposed, &e.Request)
}

func (s *ucpSide) read(number uint64) error {
	for rest := s.slots.of(number).exposed; len(rest) > 0; rest = rest[s.lone.Len():] {
		if err := s.complete(func(r *core.Request) error { return s.incoming.Read(rest, r) }); err != nil {
			return err
		}
		s.arrived++
	}
	return nil
}

// take returns the entry that has waited longest.
func (w *window) take() *windowEntry {
	e := &w.entries[w.next]
	if w.next++; w.next == len(w.entries) {
		w.next = 0
	}
	return e
}

// needsReaping spares a plain run the call for a request that has succeeded.
func (s *ucpSide) needsReaping(e *windowEntry) bool {
	return e.Pending() || e.Err() != nil || s.params.Verify
}

// drain reaps the entries that are in use, which are the newest.
func (s *ucpSide) drain(w *window, reap func(*windowEntry) error) error {
	for i := w.next; ; {
		if i--; i < 0 {
			i = len(w.entries) - 1
		}
		if w.entries[i].slot == nil {
			return nil
		}
		if err := reap(&w.entries[i]); err != nil {
			return err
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
		return fmt.Errorf("%w: a message has %d bytes and tag %#x, not %d and %#x", ErrCorrupt, e.Len(), e.Tag(), len(m.exposed), tag)
	}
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
		s.progress()
		if err := s.spun(); err != nil {
			return err
		}
	}
	return r.Err()
}

package bench

import (
	"cmp"

	"github.com/gouct/gouct/internal/cpu/cycles"
)

// ucx_perftest compiles each test's loop from a template, so that it calls nothing
// but the library. These are the loops of ucploop.go written out in that way for
// plain messages, to whose cost the general ones would add up to a sixth.

// plain reports whether a test can use those of an operation.
func (s *ucpSide) plain(op operation) bool {
	p := s.params
	return p.Test.op == op && s.role != loopback && !p.Verify && !p.Unexpected && !p.Sleep && p.Layout == Auto
}

func (s *ucpSide) pingPongTags(m *meter, n uint64) error {
	worker, slot, sent, got := s.worker, &s.slots[0], s.sends.next, s.receives.next
	for number := uint64(1); number <= n; number++ {
		if s.role == server {
			if err := s.ep.Send(tag, slot.local, &sent.Request); err != nil {
				return err
			}
		}
		if err := worker.Recv(tag, s.mask, slot.exposed, &got.Request); err != nil {
			return err
		}
		for s.arrived = number; ; {
			worker.Progress()
			if !got.Pending() && !sent.Pending() {
				break
			}
			if err := s.spun(); err != nil {
				return err
			}
		}
		if got.Err() != nil || sent.Err() != nil || got.Len() != len(slot.exposed) {
			got.slot = slot
			return cmp.Or(sent.Err(), s.reapReceive(got))
		}
		if s.role == client {
			if err := s.ep.Send(tag, slot.local, &sent.Request); err != nil {
				return err
			}
		}
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	return s.wait(&sent.Request)
}

func (s *ucpSide) pingPongActive(m *meter, n uint64) error {
	worker, slot, sent := s.worker, &s.slots[0], s.sends.next
	for number := uint64(1); number <= n; number++ {
		if s.role == server {
			if err := s.ep.SendActive(uint16(dataID), slot.local, &sent.Request); err != nil {
				return err
			}
		}
		for {
			worker.Progress()
			if s.arrived >= number && !sent.Pending() {
				break
			}
			if err := s.spun(); err != nil {
				return err
			}
		}
		if err := sent.Err(); err != nil {
			return err
		}
		if s.role == client {
			if err := s.ep.SendActive(uint16(dataID), slot.local, &sent.Request); err != nil {
				return err
			}
		}
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	return s.wait(&sent.Request)
}

func (s *ucpSide) sendTags(m *meter, n uint64) error {
	slot, e := &s.slots[0], s.sends.next
	for s.posted = 0; s.posted < n; s.posted++ {
		if err := s.ep.Send(tag, slot.local, &e.Request); err != nil {
			return err
		}
		if e.Pending() || e.Err() != nil {
			e.slot, e = slot, e.following
			if err := s.reapSend(e); err != nil {
				return err
			}
		}
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	s.sends.next = e
	return nil
}

func (s *ucpSide) receiveTags(m *meter, n uint64) error {
	slot, e := &s.slots[0], s.receives.next
	for s.arrived = 0; s.arrived < n; s.arrived++ {
		if e.Pending() || e.Err() != nil {
			if err := s.wait(&e.Request); err != nil {
				return err
			}
		}
		if err := s.worker.Recv(tag, s.mask, slot.exposed, &e.Request); err != nil {
			return err
		}
		e.slot, e = slot, e.following
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	s.receives.next = e
	return s.acknowledge(n)
}

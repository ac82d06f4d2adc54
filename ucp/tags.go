package ucp

import (
	"cmp"
	"slices"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// This file matches tagged messages with receives. Its functions need the inbound lock,
// unless they say otherwise.

// recv takes the lock itself. With a sizeLimit that is not negative it makes its own buffer.
func (s *session) recv(lim limit, tag, mask uint64, buf []byte, sizeLimit int) (matched uint64, data []byte, err error) {
	if err := lim.Err(); err != nil {
		return 0, nil, err
	}
	s.in.Lock()
	if sizeLimit < 0 {
		got, ok := s.recvDirect(tag, mask, buf)
		if ok {
			s.unlockIn()
			return got.Tag, buf[:got.Len], nil
		}
	}
	return s.awaitMessage(lim, tag, mask, buf, sizeLimit)
}

// awaitMessage is the general path of recv, and releases the lock.
func (s *session) awaitMessage(lim limit, tag, mask uint64, buf []byte, sizeLimit int) (matched uint64, data []byte, err error) {
	defer pin(buf).unpin()
	o := newOp(buf)
	defer o.free()
	defer s.unlockIn()
	o.tag, o.mask, o.sizeLimit, o.entry.Value = tag, mask, sizeLimit, o
	s.post(o)
	for !o.ended && s.err == nil && (err == nil || o.mustPull()) {
		if o.mustPull() {
			s.pullMessage(lim, o)
			continue
		}
		s.flushIfDue()
		o.done = false
		err = s.in.wait(lim, &o.waiter)
	}
	if !o.ended {
		s.messages.tags.Cancel(&o.entry)
		if o.message != nil {
			s.giveBack(o.message)
		}
		return 0, nil, cmp.Or(err, s.err)
	}
	if o.fault != nil {
		return 0, nil, o.fault
	}
	s.counters.locked.received.add(o.n)
	_, err = tagmatch.Fit(o.size, o.n)
	return o.tag, o.buf[:o.n], err
}

// post matches a receive with the oldest message for it, or leaves it for the next.
func (s *session) post(o *op) {
	tags := &s.messages.tags
	if e := tags.Probe(o.tag, o.mask); e != nil {
		tags.Take(e)
		s.match(e.Value, o)
	} else {
		tags.Post(&o.entry, o.tag, o.mask)
	}
}

// routeTagged finds a message its receive, or keeps it for the next.
func (s *session) routeTagged(m *message) {
	if s.claimTagged(m) {
		return
	}
	s.counters.unexpected.Add(1)
	s.messages.tags.Keep(&m.entry, m.key)
	s.hold(m)
}

func (s *session) claimTagged(m *message) bool {
	state := &s.messages
	if len(state.abandoned) > 0 && state.abandoned[m.key] > 0 {
		state.abandoned[m.key]--
		if state.abandoned[m.key] == 0 {
			delete(state.abandoned, m.key)
		}
		s.counters.dropped.Add(1)
		s.drop(m, wire.OK)
		return true
	}
	e := state.tags.Match(m.key)
	if e != nil {
		s.match(m, e.Value)
	}
	return e != nil
}

func (s *session) match(m *message, o *op) {
	m.receive, o.message = o, m
	if o.sizeLimit >= 0 {
		o.buf = make([]byte, min(m.size, o.sizeLimit))
	}
	w := &s.in.windows[wire.TagChannel]
	switch {
	case m.phase == whole:
		s.deliver(m)
	case m.phase == announced && m.flags&wire.Lent != 0 && s.oneSided():
		s.messages.waiting[m.channel].remove(&m.waiting)
		m.phase, m.data = pulling, o.buf
		s.finish(&o.waiter)
	case m.phase == announced && (m.size > w.size || w.held() > w.size):
		s.messages.waiting[m.channel].remove(&m.waiting)
		m.phase, m.data = borrowing, o.buf
		s.answer(m.id, wire.Borrow, 0, nil)
	case m.phase == announced:
		m.data = o.buf
		s.admit(m)
	case m.phase == filled || len(o.buf) < m.size:
		m.useBuffer(m.size) // the receive may give up, and the next have room for all
	case m.got == 0 || mem.Guard(func() { copy(o.buf, m.data[:m.got]) }) == nil:
		m.buffer.Release()
		m.buffer, m.data = nil, o.buf
	}
}

// deliver ends the receive of a message that is whole.
func (s *session) deliver(m *message) {
	o := m.receive
	o.message, o.ended, o.tag, o.size = nil, true, m.key, m.size
	o.n = min(m.size, len(m.data), len(o.buf))
	if m.buffer != nil {
		_, o.fault = mem.GuardedCopy(o.buf, m.data)
	}
	if m.pulled {
		s.counters.pulled.Add(1)
	} else if m.flags&wire.Announce != 0 {
		s.counters.pushed.Add(1)
	}
	s.dispose(m)
	s.finish(&o.waiter)
}

// giveBack takes a message that has not arrived whole from a receive that has given up.
func (s *session) giveBack(m *message) {
	m.receive.message, m.receive = nil, nil
	switch m.phase {
	case borrowing:
		s.in.stopLandingIn(m)
		m.phase, m.data, m.got, m.paced = announced, nil, 0, 0
		s.answer(m.id, wire.Pause, 0, nil)
	case filled: // its sender may have returned already
		if m.charge == 0 {
			m.charge = m.size + messageCharge
			s.in.windows[m.channel].hold(m.charge)
		}
		m.useBuffer(min(m.size, len(m.data)))
	default:
		m.useBuffer(m.size)
	}
	if m.buffer == nil {
		m.data = nil
	}
	if s.claimTagged(m) {
		return
	}
	// It goes back to its place among the others.
	kept := append(s.takeKept(), m)
	slices.SortStableFunc(kept, func(a, b *message) int { return cmp.Compare(a.order, b.order) })
	for _, next := range kept {
		s.messages.tags.Keep(&next.entry, next.key)
	}
	if m.phase == announced {
		s.hold(m)
	}
}

// takeKept removes and returns the messages that no receive has matched, oldest first.
func (s *session) takeKept() (kept []*message) {
	tags := &s.messages.tags
	for e := tags.Probe(0, AnyTag); e != nil; e = tags.Probe(0, AnyTag) {
		tags.Take(e)
		kept = append(kept, e.Value)
	}
	return kept
}

// probe takes the lock itself.
func (s *session) probe(tag, mask uint64) (Received, bool) {
	s.in.Lock()
	defer s.in.Unlock()
	if s.messages.tags.Probe(tag, mask) == nil {
		s.poll()
	}
	if e := s.messages.tags.Probe(tag, mask); e != nil {
		return Received{e.Value.key, e.Value.size}, true
	}
	return Received{}, false
}

// abandon takes the lock itself.
func (s *session) abandon(tag uint64) {
	s.in.Lock()
	defer s.unlockIn()
	state := &s.messages
	if state.abandoned == nil {
		state.abandoned = map[uint64]int{}
	}
	state.abandoned[tag]++
	if e := state.tags.Probe(tag, ExactTag); e != nil {
		state.tags.Take(e)
		s.claimTagged(e.Value)
	}
}

// inherit takes over the messages that an ended session has not given to the program. It
// takes the locks itself.
func (s *session) inherit(old *session) {
	old.in.Lock()
	earlier := old.takeKept()
	old.in.Unlock()
	s.in.Lock()
	defer s.in.Unlock()
	for _, m := range earlier {
		m.charge, m.order = 0, 0
	}
	for _, m := range append(earlier, s.takeKept()...) {
		s.messages.tags.Keep(&m.entry, m.key)
	}
}

// keeps reports whether a receive would match a message that is here. It takes the lock itself.
func (s *session) keeps(tag, mask uint64) bool {
	_, ok := s.probe(tag, mask)
	return ok
}

package ucp

import (
	"sync"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// messageState is a session's record of the messages that come in. The inbound lock
// guards it, and the functions in this file need that.
type messageState struct {
	tags       tagmatch.Matcher[*op, *message]
	abandoned  map[uint64]int      // how many messages to drop, by tag
	unfinished map[uint64]*message // by ID
	// waiting are the announced messages that are asked for when their window has room.
	waiting    [wire.NumChannels]list[message]
	arrivals   uint64
	announced  int // by the peer, and not whole yet
	announcing int // by this side
}

// A message is one that has begun to arrive, until it has been received or handled.
type message struct {
	channel wire.Channel
	id, key uint64
	size    int
	order   uint64 // among the arrivals
	phase   phase
	flags   wire.Flags
	charge  int  // that it holds of its window
	pulled  bool // from the sender's buffer
	dropped bool // nobody will see it

	data   []byte          // where it lands: in buffer, or in receive's. It may be too short.
	buffer *buffers.Buffer // the library's
	spare  *buffers.Buffer // a short one, left by the message that last had this record
	at     int             // where the current frame has got to
	got    int             // how much has landed
	paced  int             // how much of that the sender has been told of

	receive  *op
	handlers handlerPair
	answerer *answerer
	entry    tagmatch.Entry[*message]
	waiting  place[message]
	queued   place[message] // for a handler
}

type phase uint8

const (
	announced phase = iota // its bytes are at the sender
	arriving               // and there is room to keep them
	borrowing              // and only its receive has room for them
	pulling                // its receive is fetching it from the sender's buffer
	recalled               // and the sender has withdrawn it meanwhile
	filled                 // its sender is yet to commit it
	whole
)

var messages = sync.Pool{New: func() any { return new(message) }}

func (s *session) onMessage(f *wire.Frame) error {
	state, channel := &s.messages, wire.Channel(f.Code)
	isAnnounced, inOneFrame := f.Flags&wire.Announce != 0, uint64(f.Length) == f.Size
	switch {
	case channel == wire.StreamChannel || channel >= wire.NumChannels:
		return wire.Violation("a message on channel %d", channel)
	case f.Size > 1<<62 || uint64(f.Length) > f.Size || isAnnounced && f.Length > 0:
		return wire.Violation("%d bytes of a message of %d", f.Length, f.Size)
	case channel != wire.TagChannel && (f.Size > uint64(s.config.MaxActive) || f.Flags&wire.Sync != 0):
		return wire.Violation("a message of %d bytes for a handler", f.Size)
	case isAnnounced && state.announced == maxAnnounced:
		return wire.Violation("more than %d announcements", maxAnnounced)
	case (isAnnounced || !inOneFrame) && state.unfinished[f.ID] != nil:
		return wire.Violation("message %d twice", f.ID)
	}
	charge := 0
	if !isAnnounced {
		charge = int(f.Size) + messageCharge
		if err := s.in.windows[channel].charge(charge); err != nil {
			return err
		}
	}
	m := messages.Get().(*message)
	state.arrivals++
	m.channel, m.id, m.key, m.size, m.flags, m.order = channel, f.ID, f.Key, int(f.Size), f.Flags, state.arrivals
	m.entry.Value = m
	if isAnnounced {
		state.announced++
		if f.Flags&wire.Sync == 0 {
			s.onAsk(channel)
		}
	} else {
		m.phase, m.charge, s.in.sink = arriving, charge, m
	}
	if isAnnounced || !inOneFrame {
		if state.unfinished == nil {
			state.unfinished = map[uint64]*message{}
		}
		state.unfinished[m.id] = m
	}
	if channel == wire.TagChannel {
		s.routeTagged(m)
	} else {
		s.routeToHandler(m)
	}
	return nil
}

// hold keeps a message that nobody waits for yet, or has it wait for room.
func (s *session) hold(m *message) {
	waiting, w := &s.messages.waiting[m.channel], &s.in.windows[m.channel]
	switch {
	case m.phase != announced:
		m.useBuffer(m.size)
	case m.flags&wire.Sync != 0 || m.channel == wire.TagChannel && m.size+messageCharge > w.size:
		// Only a receive can ask for it.
	case waiting.length == 0 && w.held()+m.size+messageCharge <= w.size:
		s.admit(m)
	default:
		waiting.push(&m.waiting, m)
		s.admitWaiting(m.channel)
	}
}

// useBuffer moves a message, and what has landed of it, to a buffer of the library's.
func (m *message) useBuffer(size int) {
	if m.buffer == nil && size > 0 {
		m.buffer = m.newBuffer(size)
		copy(m.buffer.Bytes, m.data[:min(m.got, len(m.data))])
		m.data = m.buffer.Bytes
	}
}

// newBuffer spares a short message the pool of buffers.
func (m *message) newBuffer(size int) *buffers.Buffer {
	b := m.spare
	if b == nil || cap(b.Bytes) < size {
		return buffers.Get(size)
	}
	m.spare, b.Bytes = nil, b.Bytes[:size]
	return b
}

// admit asks for an announced message, and makes room for it in its window.
func (s *session) admit(m *message) {
	s.messages.waiting[m.channel].remove(&m.waiting)
	m.phase, m.charge = arriving, m.size+messageCharge
	s.in.windows[m.channel].hold(m.charge)
	if len(m.data) < m.size {
		m.useBuffer(m.size)
	}
	s.answer(m.id, wire.Proceed, 0, nil)
}

// admitWaiting asks for the announced messages that there is room for. It waits until half
// the window is free, so that a sender which has filled it does not ask again for each.
func (s *session) admitWaiting(channel wire.Channel) {
	waiting, w := &s.messages.waiting[channel], &s.in.windows[channel]
	for m := waiting.front(); m != nil && s.err == nil; m = waiting.front() {
		if w.held() > w.size/2 && !s.holdsUpHandlers(m) {
			return
		}
		s.admit(m)
	}
}

// drop discards a message as it arrives. status tells the sender of an announced one.
func (s *session) drop(m *message, status wire.Status) {
	m.dropped = true
	if m.phase == announced {
		s.answer(m.id, status, 0, nil)
	}
	if m.phase == announced || m.phase == whole {
		s.dispose(m)
	}
}

func (s *session) onFragment(f *wire.Frame) error {
	m := s.messages.unfinished[f.ID]
	// After a Pause, fragments of the earlier attempt may still come. Another Borrow can use
	// those that leave no gap. After Proceed none may count, since they would complete a
	// message that its sender can still withdraw.
	expected := arriving
	if f.Flags&wire.Borrowed != 0 {
		expected = borrowing
	}
	if m == nil || m.phase != expected || f.Offset > uint64(m.got) {
		return nil
	}
	if f.Length > m.size-int(f.Offset) {
		return wire.Violation("a fragment beyond the end of its message")
	}
	s.in.windows[m.channel].noteData()
	m.at, s.in.sink = int(f.Offset), m
	return nil
}

func (m *message) land(s *session, n int) int {
	n = s.readAt(m.data, m.at, n)
	m.at += n
	m.got = max(m.got, m.at)
	return n
}

func (m *message) landed(s *session) {
	switch {
	case m.got == m.size && m.phase == borrowing:
		m.phase = filled
		s.answer(m.id, wire.Filled, 0, nil)
	case m.got == m.size:
		s.complete(m)
	case m.phase == borrowing && (m.paced == 0 || m.got >= m.paced+maxPiece):
		m.paced = m.got
		s.answer(m.id, wire.Landed, uint64(m.got), nil)
	}
}

func (s *session) onCommit(f *wire.Frame) error {
	if s.stream.offer.is(f.ID) {
		return s.endOffer(true)
	}
	m := s.messages.unfinished[f.ID]
	switch {
	case m == nil:
	case m.phase != filled:
		return wire.Violation("a commit of a message that has not arrived")
	default:
		s.complete(m)
	}
	return nil
}

func (s *session) complete(m *message) {
	s.delist(m)
	m.phase = whole
	switch {
	case m.dropped:
		s.dispose(m)
	case m.receive != nil:
		s.deliver(m)
	case m.channel != wire.TagChannel:
		s.dispatchHandlers(m)
	}
}

// delist takes a message off the unfinished ones.
func (s *session) delist(m *message) {
	if m.phase == whole {
		return
	}
	state := &s.messages
	if len(state.unfinished) > 0 && state.unfinished[m.id] == m {
		delete(state.unfinished, m.id)
	}
	if m.flags&wire.Announce != 0 {
		state.announced--
	}
	state.waiting[m.channel].remove(&m.waiting)
}

func (s *session) onWithdraw(f *wire.Frame) {
	switch m := s.messages.unfinished[f.ID]; {
	case s.stream.offer.is(f.ID):
		_ = s.endOffer(false) // only a commit can be wrong
	case m == nil:
		s.cancelCall(f.ID)
	case m.phase == pulling || m.phase == recalled:
		m.phase = recalled // its receive's buffer is not free for another yet
	default:
		s.withdraw(m)
	}
}

// withdraw forgets a message that will never be whole.
func (s *session) withdraw(m *message) {
	receive, channel := m.receive, m.channel
	if m.dropped && channel == wire.TagChannel {
		s.messages.abandoned[m.key]++
	}
	s.dispose(m)
	if receive != nil {
		receive.message = nil
		s.post(receive)
	}
	if channel == wire.ActiveChannel {
		s.serveActive()
	}
}

// dispose frees a message and its share of the window.
func (s *session) dispose(m *message) {
	s.delist(m)
	s.in.stopLandingIn(m)
	s.messages.tags.Take(&m.entry)
	s.handlers.queueOf(m.channel).remove(&m.queued)
	channel, charge := m.channel, m.charge
	m.free()
	s.releaseCharge(channel, charge)
}

func (m *message) free() {
	spare := m.spare
	if spare == nil && m.buffer != nil && cap(m.buffer.Bytes) <= messageCharge {
		spare = m.buffer
	} else {
		m.buffer.Release()
	}
	*m = message{spare: spare}
	messages.Put(m)
}

func (s *session) releaseCharge(channel wire.Channel, charge int) {
	s.in.windows[channel].hold(-charge)
	if s.messages.waiting[channel].length > 0 {
		s.admitWaiting(channel)
	}
	s.refund(channel, 0)
}

func (s *session) dropUnfinishedMessages() {
	for _, m := range s.messages.unfinished {
		if m.receive != nil {
			m.receive.message = nil
		}
		s.dispose(m)
	}
	s.serveActive()
}

// dropUnread frees all that has arrived, once this side has closed.
func (s *session) dropUnread() {
	s.stream.unread, s.stream.pulled = buffers.Queue{}, buffers.Queue{}
	for e := s.messages.tags.Probe(0, AnyTag); e != nil; e = s.messages.tags.Probe(0, AnyTag) {
		s.dispose(e.Value)
	}
	for m := s.handlers.active.front(); m != nil; m = s.handlers.active.front() {
		s.dispose(m)
	}
}

// hasUnread reports whether a Read or Recv would find something. It takes the lock itself.
func (s *session) hasUnread() bool {
	s.in.Lock()
	defer s.in.Unlock()
	return s.stream.unread.Len()+s.stream.pulled.Len() > 0 || s.messages.tags.Keeping()
}

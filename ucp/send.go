package ucp

import (
	"fmt"
	"time"

	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
)

// Tagged messages, active messages and the requests of calls are all sent alike.
//
// A message that the sender has credit for leaves at once. Any other is announced, and
// leaves when the receiver asks for it: when a receive matches it or its window has room.
// So a receive never waits for the credit that other messages hold. Until its last frame
// has left, a message can be withdrawn, and the receiver acts as if it had never begun.

// maxAnnounced is the most messages that may wait at their sender on one connection.
const maxAnnounced = 1 << 16

var errTooManySends = fmt.Errorf("the connection is %w: %d messages already wait for the peer to receive them", ucs.ErrBusy, maxAnnounced)

// An outgoing is a message on its way out.
type outgoing struct {
	channel wire.Channel
	key     uint64
	data    []byte
	sync    bool
	lent    bool // the receiver may pull it
	// Once it has left: whether as one frame, and the count of sent bytes after its last.
	oneFrame bool
	lastEnd  uint64
	// op is a call's, and is expected already. Other messages get one if they are announced.
	op *op
}

// send sends a message, and takes the locks itself. If it returns the limit's error, the
// message is not delivered.
func (s *session) send(lim limit, m *outgoing) error {
	if err := lim.Err(); err != nil {
		return err
	}
	if !s.peerTakes(m.channel, len(m.data)) {
		return &ucs.LimitError{What: "the length of the message", Need: len(m.data), Limit: int(s.peer.MaxActive)}
	}
	m.lent = m.channel == wire.TagChannel && s.lends(len(m.data))
	sent, err := s.sendOnCredit(lim, m)
	if !sent && err == nil && !m.sync && !m.lent {
		s.relievePeer() // credit may be waiting in the link
		sent, err = s.sendOnCredit(lim, m)
	}
	if !sent && err == nil {
		err = s.sendAnnounced(lim, m)
	}
	if err == nil && m.channel != wire.CallChannel {
		s.counters.sent.add(len(m.data))
	}
	return err
}

func (s *session) peerTakes(channel wire.Channel, size int) bool {
	return channel == wire.TagChannel || uint64(size) <= s.peer.MaxActive
}

func (s *session) sendOnCredit(lim limit, m *outgoing) (sent bool, err error) {
	s.out.Lock()
	defer s.out.Unlock()
	credit, charge := &s.out.credits[m.channel], len(m.data)+messageCharge
	if m.sync || m.lent || credit.left() < charge {
		return false, s.sendError()
	}
	room, err := s.reserve(lim, len(m.data))
	if err != nil || credit.left() < charge {
		return false, err
	}
	credit.charged += uint64(charge)
	f := wire.Frame{Type: wire.Message, Flags: moreIf(room < len(m.data)), Code: uint16(m.channel), Key: m.key, Size: uint64(len(m.data))}
	if m.op != nil {
		f.ID = m.op.id
	} else if room < len(m.data) {
		f.ID = s.lastID.Add(1)
	}
	m.oneFrame = room == len(m.data)
	lastData := s.out.lastData
	s.writeData(&f, m.data[:room])
	if room < len(m.data) {
		s.out.lastData = lastData // it counts once it is whole
		err = s.sendFragments(lim, f.ID, 0, m.data, room, len(m.data))
	}
	m.lastEnd = s.out.sent
	return true, s.conclude(lim, m, f.ID, err)
}

// sendFragments sends data[from:to], in at least one frame. It needs the outbound lock.
func (s *session) sendFragments(lim limit, id uint64, flags wire.Flags, data []byte, from, to int) error {
	for {
		s.out.Yield()
		if err := lim.Err(); err != nil {
			return err
		}
		room, err := s.reserve(lim, min(to-from, maxPiece))
		if err != nil {
			return err
		}
		s.write(wire.Frame{Type: wire.Fragment, Flags: flags | moreIf(from+room < to), ID: id, Offset: uint64(from)}, data[from:][:room])
		from += room
		if from == to {
			return nil
		}
	}
}

// conclude withdraws a message that has failed, or waits until one that is whole has left
// the process. It needs the outbound lock.
func (s *session) conclude(lim limit, m *outgoing, id uint64, err error) error {
	if err == nil && m.channel != wire.CallChannel { // which waits for its reply instead
		end := s.out.sent
		s.out.lastData = end
		err = s.settle(lim)
		// An announced message may have sent its last frame before the lock was last released.
		if err != nil && s.err == nil && (m.lastEnd != end || !s.retract(end)) {
			return nil // the device has it
		}
		if err != nil && s.err == nil && m.oneFrame {
			s.out.credits[m.channel].charged -= uint64(len(m.data) + messageCharge)
			return err
		}
	}
	if err != nil && s.err == nil {
		s.enqueue(wire.Frame{Type: wire.Withdraw, ID: id}, nil)
		s.flush()
	}
	return err
}

func (s *session) sendAnnounced(lim limit, m *outgoing) error {
	s.in.Lock()
	defer s.unlockIn()
	state := &s.messages
	if state.announcing == maxAnnounced {
		return errTooManySends
	}
	o := m.op
	if o == nil {
		o = newOp(nil)
		s.expect(o)
		defer o.free()
		defer s.forget(o)
	}
	state.announcing++
	defer func() { state.announcing-- }()
	if !m.sync {
		s.counters.creditWaits.Add(1)
	}
	f := wire.Frame{Type: wire.Message, Flags: wire.Announce, Code: uint16(m.channel), ID: o.id, Key: m.key, Size: uint64(len(m.data))}
	if m.sync {
		f.Flags |= wire.Sync
	}
	if m.lent {
		f.Flags |= wire.Lent
		s.startLoan(o.id, m.data)
		defer s.endLoan(o.id)
	}
	if err := s.outside(func() error { return s.sendHeader(lim, f) }); err != nil {
		return err
	}
	err := s.followAnswers(lim, m, o)
	return s.outside(func() error { return s.conclude(lim, m, o.id, err) })
}

// outside swaps the inbound lock for the outbound one while it calls f.
func (s *session) outside(f func() error) error {
	s.unlockIn()
	defer s.in.Lock()
	s.out.Lock()
	defer s.out.Unlock()
	return f()
}

// sendHeader sends a frame without payload. It needs the outbound lock.
func (s *session) sendHeader(lim limit, f wire.Frame) error {
	_, err := s.reserve(lim, 0)
	if err == nil {
		s.write(f, nil)
	}
	return err
}

// followAnswers does what the receiver of an announced message asks, until it has it all.
func (s *session) followAnswers(lim limit, m *outgoing, o *op) error {
	const none = wire.Landed // which an op never has as its status
	if o.status == wire.OK && !o.ended {
		o.status = none
	}
	sent, borrowed := 0, false
	var firstSent time.Time
	for !o.ended {
		status := o.status
		o.status = none
		switch status {
		case wire.Proceed:
			return s.outside(func() error { return s.noteEnd(m, s.sendFragments(lim, o.id, 0, m.data, 0, len(m.data))) })
		case wire.Filled:
			return s.outside(func() error { return s.noteEnd(m, s.sendHeader(lim, wire.Frame{Type: wire.Commit, ID: o.id})) })
		case wire.Borrow, wire.Pause:
			sent, borrowed, firstSent = 0, status == wire.Borrow, time.Now()
		}
		if o.paced > 0 && !firstSent.IsZero() {
			s.noteRoundTrip(time.Since(firstSent))
			firstSent = time.Time{}
		}
		// The link holds only a little of a long message, since all else waits behind that.
		var err error
		// One byte goes first, to time the round trip. That is waited for only once.
		timing := sent > 0 && s.remotes.roundTrip == 0
		if borrowed && !timing && sent-int(o.paced) < s.flightLimit() {
			from := sent
			sent = min(from+maxPiece, len(m.data))
			if from == 0 {
				sent = min(1, sent)
			}
			borrowed = sent < len(m.data)
			err = s.outside(func() error { return s.sendFragments(lim, o.id, wire.Borrowed, m.data, from, sent) })
		} else {
			err = s.awaitReceiver(lim, m, o)
		}
		if err != nil {
			return err
		}
	}
	return nil // the receiver has no use for it
}

// noteEnd follows the last frame of a message, and passes on the error of sending it.
func (s *session) noteEnd(m *outgoing, err error) error {
	m.lastEnd = s.out.sent
	return err
}

func (s *session) awaitReceiver(lim limit, m *outgoing, o *op) error {
	if m.channel == wire.ActiveChannel {
		return s.awaitActiveRoom(lim, o)
	}
	return s.awaitAnswer(lim, o)
}

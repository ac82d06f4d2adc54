package udproto

import (
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/wheel"
)

// A receiver is the incoming half of a session.
type receiver struct {
	unread  []byte  // the rest of the packet being delivered
	target  *stream // of subject, if that has made requests
	partial []byte  // the parts of the next record
	subject uint64

	echo           uint16 // the last stamp that arrived
	unacknowledged bool   // data has arrived that the peer does not know of
	mustAck        bool   // the peer needs a selective ack now
	lateAck        wheel.Alarm

	early    *[window]*packet // those that overtook the expected one, by seq
	numEarly int
	held     *packet // the early packet that unread lies in
	targets  map[uint64]*stream
	partners map[uint64]uint64 // for each endpoint of the peer, the one here that it connected to
}

// maxEarly bounds the packets that all of an interface's sessions hold for
// reordering. Any more are dropped, and come again.
const maxEarly = 16 * window

func (s *session) hear(h header) {
	s.heard, s.echo = true, h.stamp
	if h.kind&flagAnswer != 0 {
		s.ackSoon()
	}
}

// ackSoon sends one ack for all that arrives in this Progress.
func (s *session) ackSoon() {
	s.mustAck = true
	s.schedule()
}

func (s *session) receiveData(h header, packet []byte) (kept bool) {
	s.hear(h)
	s.acknowledge(h.ack)
	ahead := h.seq - s.expected.Load()
	if ahead != 0 || s.numEarly > 0 {
		s.ackSoon()
	}
	switch {
	case ahead == 0:
		s.accept(packet)
		s.deliver()
		return true
	case ahead < window:
		return s.holdEarly(h.seq, packet)
	}
	return false
}

func (s *session) accept(packet []byte) {
	s.unread, s.unacknowledged = packet[headerSize:], true
	s.expected.Add(1)
	if !s.lateAck.IsSet() {
		s.iface.alarms.set(&s.lateAck, ackDelay)
	}
}

func (s *session) onLateAck() {
	if s.unacknowledged {
		s.ackSoon()
	}
}

func (s *session) holdEarly(seq uint32, data []byte) (kept bool) {
	if s.early == nil {
		s.early = new([window]*packet)
	}
	i, place := s.iface, &s.early[seq%window]
	kept = *place == nil && i.early < maxEarly
	if kept {
		p := i.pool.top()
		p.size = copy(p.buf, data)
		*place = i.pool.take()
		s.numEarly++
		i.early++
	}
	return kept
}

func (s *session) takeEarly(seq uint32) *packet {
	if s.numEarly == 0 || s.early[seq%window] == nil {
		return nil
	}
	p := s.early[seq%window]
	s.early[seq%window] = nil
	s.numEarly--
	s.iface.early--
	return p
}

func (s *session) sendAck() bool {
	expected := s.expected.Load()
	h := header{token: s.remote, stamp: s.stamp, position: position{ack: expected}, kind: kindAck}
	if s.asking {
		h.kind |= flagAnswer
	}
	packet := s.iface.control[:ackSize]
	h.put(packet)
	le.PutUint16(packet[headerSize:], s.echo)
	received := (*selection)(packet[headerSize+2:])
	*received = selection{}
	for n, left := 0, s.numEarly; left > 0; n++ {
		if s.early[(expected+uint32(n))%window] != nil {
			received.add(n)
			left--
		}
	}
	if !s.iface.send(s.route, s.peer.qpn, packet) {
		return false
	}
	s.unacknowledged, s.mustAck, s.asking = false, false, false
	return true
}

// deliver runs the unread records, and those of the early packets that follow.
func (s *session) deliver() {
	i := s.iface
	i.reading = s
	for {
		for len(s.unread) > 0 {
			s.deliverRecord()
		}
		if s.held != nil {
			i.pool.give(s.held)
		}
		s.held = s.takeEarly(s.expected.Load())
		if s.held == nil {
			break
		}
		s.accept(s.held.buf[:s.held.size])
	}
	i.reading = nil
}

func (s *session) deliverRecord() {
	b := s.unread
	if len(b) < recordHeaderSize {
		s.violated("a record that is cut short")
		return
	}
	kind, end := recordKind(b[0]), recordHeaderSize+int(le.Uint16(b[1:]))
	if end > len(b) {
		s.violated("a record that runs past its packet")
		return
	}
	body := b[recordHeaderSize:end:end]
	s.unread = b[end:]
	if kind == recordPart || len(s.partial) > 0 {
		if len(s.partial)+len(body) > maxMessage {
			s.violated("a message of more than %d bytes", maxMessage)
			return
		}
		s.partial = append(s.partial, body...)
		if kind == recordPart {
			return
		}
		body, s.partial = s.partial, s.partial[:0]
	}
	switch {
	case kind >= uct.NumAmIDs:
		s.obey(kind, body)
	case s.target == nil || !s.target.access.Refused():
		s.iface.host.Deliver(uct.AmID(kind), body)
	}
}

// obey runs a record that is not an active message.
func (s *session) obey(kind recordKind, body []byte) {
	switch {
	case kind == recordSubject && len(body) == 8:
		s.subject = le.Uint64(body)
		s.target = s.targets[s.subject]
	case kind == recordRequest:
		s.serveRequest(body)
	case kind == recordReply:
		if e := s.iface.endpoints[s.subject]; e != nil && e.session == s {
			e.receiveReply(body)
		}
	case kind == recordOpened && len(body) == 16:
		from, to := le.Uint64(body), le.Uint64(body[8:])
		s.notePartner(from, to)
		if e := s.iface.endpoints[to]; e == nil {
			s.notify(recordClosed, to, from)
		} else if e.session == nil {
			e.caller, e.partner = s, from
		}
	case kind == recordClosed && len(body) == 16:
		from, to := le.Uint64(body), le.Uint64(body[8:])
		s.dropTarget(from)
		delete(s.partners, from)
		if e := s.iface.endpoints[to]; e != nil && e.session == s && e.partner == from {
			e.host.Fail(fmt.Errorf("%w: %v has closed its endpoint", ucs.ErrPeerFailed, &s.peer))
		}
	default:
		s.violated("a record of kind %#x and %d bytes", uint8(kind), len(body))
	}
}

// dropUndelivered leaves s.held to deliver, since a handler may be reading it.
func (s *session) dropUndelivered() {
	s.unread = nil
	for seq := uint32(0); s.numEarly > 0; seq++ {
		if p := s.takeEarly(seq); p != nil {
			s.iface.pool.give(p)
		}
	}
	for id := range s.targets {
		s.dropTarget(id)
	}
}

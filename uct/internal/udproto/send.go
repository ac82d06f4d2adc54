package udproto

import (
	"fmt"
	"time"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/wheel"
)

// A sender is the outgoing half of a session.
//
// Nothing is resent on a guess. Each transmission has a stamp, and an ack echoes
// the last stamp that arrived: a packet that is missing though it left well
// before that one is lost. A timeout only sends a probe, whose ack settles all
// that went before it. A slow or busy peer therefore sees no duplicates.
type sender struct {
	queue       queue   // from acked on
	unsent      *packet // the first of queue that has not been sent
	open        *packet // the last of queue, until it is sent
	extensible  *packet // the last of queue, if the holder may still have it
	queued      [numLanes]int
	sentSubject uint64
	mtu         int

	acked, sent uint32 // the first packet not acknowledged, and not sent
	stamp       uint16
	lost        int // packets to resend
	unasked     int // packets sent since an answer was asked for
	asking      bool
	congestion  congestion
	flushes     fifo.Queue[flush]

	roundTrip roundTrip
	retry     wheel.Alarm
	awaited   uint32        // acked, when retry was set
	timeouts  int           // in a row, without an ack
	answered  bool          // the peer's worker has acked since retry was set
	stuck     time.Duration // for so long it has, yet awaited has not arrived
}

// A flush is an endpoint's oldest, which ends when packets before seq are acked.
type flush struct {
	seq      uint32
	endpoint *endpoint
}

// reorderSlack is by how many transmissions a packet may be overtaken before it
// counts as lost.
const reorderSlack = 3

func (s *sender) startAt(first uint32, mtu int) {
	s.acked, s.sent, s.mtu = first, first, mtu
	s.congestion = newCongestion(first)
}

func (s *sender) outstanding() int { return int(s.sent - s.acked) }

// push sends what is queued: now, or at the end of a hold.
func (s *session) push() {
	if i := s.iface; i.holds > 0 {
		s.schedule()
	} else {
		s.transmit(s.holder != nil)
		i.ring()
	}
}

// unhindered reports whether a new packet would be the only thing to transmit.
func (s *session) unhindered() bool {
	return s.iface.holds|s.lost == 0 && s.holder == nil && s.unsent == nil && s.congestion.open() &&
		s.queue.length < window-1 && s.retry.IsSet() && s.remote != 0
}

// sendAlone is a short cut through add and push, for an unhindered session and a
// record of size bytes in the pool's top packet. It rings the doorbell before it
// keeps the books, and returns false if the link is full.
func (s *session) sendAlone(p *packet, kind recordKind, size int) bool {
	ask, data := s.congestion.wantsAck(s.unasked), p.buf[:bodyAt+size]
	s.header(s.sent, ask).put(data)
	putRecordHeader(data[headerSize:bodyAt], kind, size)
	if !s.route.Send(s.peer.qpn, data) {
		return false
	}
	i := s.iface
	i.link.Ring()
	p.size = len(data)
	s.launched(p, ask)
	s.enqueue(i.pool.take())
	s.advance()
	return true
}

// schedule has transmit called when the current hold, or the next Progress, ends.
func (s *session) schedule() {
	if !s.ready {
		s.ready = true
		s.iface.ready.Push(s)
	}
}

// transmit sends what the windows allow, and then any ack that is still due.
// With hold, new data goes through the holder.
func (s *session) transmit(hold bool) {
	if s.remote == 0 || s.ended {
		return
	}
	sent := (s.lost == 0 || s.resendLost()) && s.sendNew(hold) && (!s.mustAck && !s.asking || s.sendAck())
	if !sent {
		s.schedule()
	}
	if !s.retry.IsSet() && s.outstanding() > 0 {
		s.awaitAnswer()
	}
}

// The three steps of transmit return false if the link is full.

func (s *session) resendLost() bool {
	for p, seq := s.queue.first, s.acked; s.lost > 0 && s.congestion.open(); p, seq = p.next, seq+1 {
		if p.state == stateLost {
			if !s.iface.send(s.route, s.peer.qpn, s.seal(p, seq, true)) {
				return false
			}
			s.launched(p, true)
			p.resent = true
			s.lost--
		}
	}
	return true
}

func (s *session) sendNew(hold bool) bool {
	for p := s.unsent; p != nil && s.outstanding() < window && s.congestion.open(); p = s.unsent {
		ask := p.urgent || s.outstanding() == window-1 || s.congestion.wantsAck(s.unasked)
		if data := s.seal(p, s.sent, ask); hold && p == s.open {
			if !s.iface.took(s.holder.Hold(s.peer.qpn, data)) {
				return false
			}
			s.extensible = p
		} else if !s.iface.send(s.route, s.peer.qpn, data) {
			return false
		}
		s.launched(p, ask)
		if p == s.open {
			s.open = nil
		}
		s.unsent = p.next
		s.advance()
	}
	return true
}

// advance counts a packet's first transmission.
func (s *session) advance() {
	s.sent++
	if s.sent%timeEvery == 0 || s.roundTrip.smoothed == 0 {
		s.timeLast()
	}
}

func (s *session) timeLast() {
	if !s.roundTrip.timing {
		s.roundTrip.start(s.sent-1, s.iface.alarms.clock.now())
	}
}

// header returns that of the next transmission. ask asks for an ack at once.
func (s *session) header(seq uint32, ask bool) header {
	kind := kindData
	if ask {
		kind |= flagAnswer
	}
	return header{s.remote, s.stamp + 1, position{seq, s.expected.Load()}, kind}
}

func (s *session) seal(p *packet, seq uint32, ask bool) []byte {
	s.header(seq, ask).put(p.buf)
	return p.buf[:p.size]
}

// launched records that the link has taken a transmission of p.
func (s *session) launched(p *packet, asked bool) {
	s.stamp++
	p.stamp, p.state = s.stamp, stateFlying
	s.congestion.flying++
	s.unasked++
	if asked {
		s.unasked = 0
	}
	s.unacknowledged = false
}

// acknowledge frees the packets before ack. It returns false if ack is out of
// date, or impossible.
func (s *session) acknowledge(ack uint32) bool {
	n := ack - s.acked
	if n == 0 || n > s.sent-s.acked {
		return n == 0
	}
	i, flying := s.iface, s.congestion.flying
	for range n {
		p := s.queue.pop()
		s.settle(p, stateArrived)
		s.queued[p.lane]--
		i.pool.give(p)
	}
	s.acked, s.stuck = ack, 0
	s.congestion.delivered(int(n), flying, ack)
	if s.roundTrip.ends(ack) {
		s.roundTrip.stop(i.alarms.clock.now())
	}
	s.endBackoff()
	for s.flushes.Len() > 0 && serialLead(ack, s.flushes.At(0).seq) >= 0 {
		s.flushes.Pop().endpoint.endFlush()
	}
	if s.unsent != nil || s.lost > 0 {
		s.schedule()
	}
	i.busyMayRun = i.busy.Len() > 0
	return true
}

// settle records that p has left the network, one way or the other.
func (s *sender) settle(p *packet, state packetState) {
	switch p.state {
	case stateFlying:
		s.congestion.flying--
	case stateLost:
		s.lost--
	}
	p.state = state
	if state == stateLost {
		s.lost++
	}
}

func (s *session) receiveAck(h header, body []byte) {
	s.hear(h)
	if !s.acknowledge(h.ack) {
		return
	}
	s.answered = true
	s.endBackoff()
	if s.findLosses(le.Uint16(body), (*selection)(body[2:])) && s.unsent == nil {
		s.probe() // no later packet will settle the doubt
	}
	s.schedule()
}

// findLosses applies a selective ack, and reports whether a packet is missing
// that may yet be only late.
func (s *session) findLosses(echo uint16, received *selection) (doubt bool) {
	for n, p := 0, s.queue.first; p != s.unsent; n, p = n+1, p.next {
		switch age := serialLead(echo, p.stamp); {
		case received.has(n):
			s.settle(p, stateArrived)
		case p.state != stateFlying:
		case age >= reorderSlack:
			s.settle(p, stateLost)
			s.congestion.lose(s.acked+uint32(n), s.sent)
			s.roundTrip.cancel()
		case age >= 0:
			doubt = true
		case !p.resent:
			return doubt // this packet and all after it left later than the echo
		}
	}
	return doubt
}

// probe asks for an ack that shows what is lost.
func (s *session) probe() {
	s.stamp += reorderSlack
	s.asking = true
	s.schedule()
}

// hurry asks the peer not to delay the ack of what is queued.
func (s *session) hurry() {
	last := s.queue.last
	s.asking = s.asking || !last.urgent && last.state != stateUnsent
	last.urgent = true
	s.push() // a failed packer may have left a recordSubject unsent
}

// awaitAnswer sets the retry alarm. Acks leave it alone, so that they cost no
// look at the clock: when it rings, it finds out whether any came.
func (s *session) awaitAnswer() {
	s.awaited, s.answered = s.acked, false
	s.iface.alarms.set(&s.retry, s.roundTrip.timeout(s.timeouts))
}

func (s *session) endBackoff() {
	if s.timeouts > 0 {
		s.timeouts = 0
		s.iface.alarms.set(&s.retry, s.roundTrip.timeout(0))
	}
}

func (s *session) onRetry() {
	switch {
	case s.remote == 0:
		s.route.Refresh()
		s.sendHello(s.peer.qpn, 0, flagAnswer)
		s.timeOut()
	case s.outstanding() == 0:
		return
	case s.acked == s.awaited:
		if s.answered {
			s.stuck += s.roundTrip.timeout(0)
		}
		if s.stuck >= s.iface.domain.config.PeerTimeout {
			s.abort(fmt.Errorf("%w: %v answers, but a packet of %d bytes never reaches it; check the MTU along the path",
				ucs.ErrPeerFailed, &s.peer, s.queue.first.size))
			return
		}
		s.probe()
		s.timeOut()
	}
	s.awaitAnswer()
}

func (s *session) timeOut() {
	s.timeouts++
	if s.timeouts > 1 {
		s.sendHello(s.peer.sentry, s.remote, flagAnswer)
		s.startCheck()
	}
}

func (s *session) dropUnacknowledged() {
	for s.queue.length > 0 {
		s.iface.pool.give(s.queue.pop())
	}
	s.unsent, s.open, s.extensible, s.sent = nil, nil, nil, s.acked
	s.queued = [numLanes]int{laneLimit, laneLimit} // so that begin refuses
}

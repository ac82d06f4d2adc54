package udproto

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/wheel"
)

// A session is what an interface knows of one other interface. It outlives its
// endpoints, so that what they sent is still delivered and what arrives is still
// acknowledged, and ends when the peer closes or falls silent.
//
// Each side sends hellos until one comes back that names its own token. That
// proves the hello fresh, so it may believe the token and the first sequence
// number in it. Which side began makes no difference, so crossed connects are
// not a special case.
type session struct {
	iface  *iface
	route  Route
	holder Holder // route, if it is one
	// remote is zero until the handshake ends. The sentry reads it, so it is
	// written under the directory's lock.
	local, remote token
	ready         bool // in iface.ready
	heard         bool // since the last liveness check
	ended         bool

	sender
	receiver
	// expected is the next packet to deliver. The sentry acknowledges by it.
	expected atomic.Uint32

	peer      address
	offered   token // by the last hello, fresh or not
	endpoints []*endpoint
	probes    int // unanswered, of the current liveness check
	liveness  wheel.Alarm
}

// livenessProbes is how many probes in a row must go unanswered, over
// ud.Config.PeerTimeout. Counting them, rather than the time, spares the peers of a
// worker that was itself too busy to ask.
const livenessProbes = 16

// sessionWith returns the session with peer, which it opens if need be.
func (i *iface) sessionWith(peer *address) (s *session, opened bool, err error) {
	if i.broken != nil {
		return nil, false, i.broken
	}
	if s := i.directory.sessions[peer.incarnation]; s != nil {
		return s, false, nil
	}
	if n, limit := len(i.directory.sessions), i.domain.config.MaxPeers; n == limit {
		return nil, false, &ucs.LimitError{What: "the number of peers (see ud.Config.MaxPeers)", Need: n + 1, Limit: limit}
	}
	route, err := i.link.Route(peer.port)
	if err != nil {
		return nil, false, matching(ucs.ErrUnreachable, err)
	}
	s = &session{iface: i, route: route, peer: *peer}
	s.holder, _ = route.(Holder)
	s.local = token(i.random.Uint64()&tokenMask&^(maxSlots-1)) | maxSlots | token(i.takeSlot())
	s.startAt(uint32(i.random.Uint64()), i.maxPacket(route, peer))
	s.retry.Ring, s.lateAck.Ring, s.liveness.Ring = s.onRetry, s.onLateAck, s.checkLiveness
	i.slots[s.local.slot()] = s
	i.directory.add(s)
	s.awaitAnswer()
	s.startCheck()
	return s, true, nil
}

func (i *iface) maxPacket(route Route, peer *address) int {
	if wide, ok := route.(Wide); ok {
		return min(i.address.maxPacket, wide.MaxPacket(), peer.maxPacket)
	}
	return min(i.address.port.MTU, peer.port.MTU).Bytes()
}

func (i *iface) takeSlot() int {
	if last := len(i.freeSlots) - 1; last >= 0 {
		slot := i.freeSlots[last]
		i.freeSlots = i.freeSlots[:last]
		return slot
	}
	i.slots = append(i.slots, nil)
	return len(i.slots) - 1
}

// sendHello sends a hello to the peer's queue pair qpn, naming its token to.
func (s *session) sendHello(qpn uint32, to token, flags packetKind) {
	i := s.iface
	h := hello{header{token: to, position: position{seq: s.acked}, kind: kindHello | flags}, s.peer.incarnation, s.local, i.address}
	i.send(s.route, qpn, h.encode(&i.control))
}

func (i *iface) receiveHello(h *hello) {
	if h.target != i.address.incarnation {
		return // the sentry tells the sender, so that strays cost the worker nothing
	}
	s := i.directory.sessions[h.from.incarnation]
	switch {
	case h.token != 0 && (s == nil || s.local != h.token):
		i.refuse(h, conditionForgotten, s)
	case s == nil && len(i.directory.sessions) == i.domain.config.MaxPeers:
		i.refuse(h, conditionFull, nil)
	default:
		if s, _, err := i.sessionWith(&h.from); err == nil {
			s.receiveHello(h)
		}
	}
}

// refuse answers a hello, by the route of s unless that is nil.
func (i *iface) refuse(h *hello, why condition, s *session) {
	packet := h.answer(why).encode((*[statusSize]byte)(i.control[:]))
	if s != nil {
		i.send(s.route, h.from.qpn, packet)
	} else if route, err := i.link.Route(h.from.port); err == nil {
		i.send(route, h.from.qpn, packet)
		route.Close()
	}
}

func (s *session) receiveHello(h *hello) {
	if s.remote == 0 && h.token == s.local {
		s.expected.Store(h.seq)
		s.iface.directory.establish(s, h.sender)
		s.endBackoff()
		s.schedule()
	}
	switch s.remote {
	case 0:
		s.offered = h.sender
		s.sendHello(s.peer.qpn, h.sender, flagAnswer)
	case h.sender:
		s.heard = true
		if h.kind&flagAnswer != 0 {
			s.sendHello(s.peer.qpn, s.remote, 0)
		}
	default:
		// Either the hello is old, or the peer has given this session up and will
		// say so when asked.
		s.sendHello(s.peer.qpn, s.remote, flagAnswer)
	}
}

// sendStatus returns false if the link has no room.
func (s *session) sendStatus(c condition) bool {
	st := status{header{token: s.offered, kind: kindStatus}, c, s.local}
	if s.remote != 0 {
		st.token, st.ack, st.kind = s.remote, s.expected.Load(), kindStatus|flagAcks
	}
	return st.token == 0 || s.iface.send(s.route, s.peer.qpn, st.encode((*[statusSize]byte)(s.iface.control[:])))
}

func (s *session) receiveStatus(st status) {
	current := s.remote != 0 && st.about == s.remote
	if current && st.kind&flagAcks != 0 {
		s.acknowledge(st.ack)
	}
	switch {
	case st.condition == conditionAlive:
		s.heard = true
	case st.condition == conditionForgotten && current:
		s.fail(fmt.Errorf("%w: %v has given up the connection", ucs.ErrPeerFailed, &s.peer))
	case st.condition == conditionFull && s.remote == 0:
		s.fail(fmt.Errorf("%w: %v has as many peers as its ud.Config.MaxPeers allows", ucs.ErrPeerFailed, &s.peer))
	case st.condition == conditionClosed:
		s.fail(fmt.Errorf("%w: %v has closed its interface", ucs.ErrPeerFailed, &s.peer))
	case st.condition == conditionStale:
		s.fail(fmt.Errorf("%w: %w: %v belongs to another interface now", ucs.ErrPeerFailed, ucs.ErrStale, &s.peer))
	}
}

// startCheck makes the session end unless the peer is heard within
// ud.Config.PeerTimeout. The caller sends the first probe.
func (s *session) startCheck() {
	if s.probes == 0 || s.heard {
		s.heard, s.probes = false, 0
		s.countProbe()
	}
}

func (s *session) countProbe() {
	s.probes++
	step, jitter := s.iface.probeInterval()
	s.iface.alarms.set(&s.liveness, step+time.Duration(s.iface.random.Uint64()%uint64(jitter)))
}

// probeInterval has jitter, so that the probes of many peers do not keep step.
func (i *iface) probeInterval() (step, jitter time.Duration) {
	step = i.domain.config.PeerTimeout / livenessProbes
	return step, step / 8
}

func (s *session) checkLiveness() {
	i := s.iface
	switch {
	case s.heard:
		s.heard, s.probes = false, 0
		if i.keepalive > 0 {
			i.alarms.set(&s.liveness, i.keepalive)
		} else {
			i.alarms.set(&s.liveness, defaultKeepalive)
		}
	case s.probes == 0 && i.keepalive < 0 && len(s.endpoints) > 0:
		// Keepalive is off, but a session without endpoints must end some day.
		i.alarms.set(&s.liveness, defaultKeepalive)
	case s.probes == livenessProbes:
		s.abort(fmt.Errorf("%w: %v has not answered for %v", ucs.ErrPeerFailed, &s.peer, i.domain.config.PeerTimeout))
	default:
		if s.probes > 0 {
			s.route.Refresh()
			s.sendHello(s.peer.sentry, s.remote, flagAnswer)
		}
		s.sendHello(s.peer.qpn, s.remote, flagAnswer)
		s.countProbe()
	}
}

// abort is fail for a peer that does not know yet.
func (s *session) abort(err error) {
	if !s.ended {
		s.sendStatus(conditionForgotten)
		s.fail(err)
	}
}

func (s *session) violated(format string, args ...any) {
	s.abort(fmt.Errorf("%w: %v sent %s", ucs.ErrProtocol, &s.peer, fmt.Sprintf(format, args...)))
}

// fail ends the session and its endpoints. It runs no callback.
func (s *session) fail(err error) {
	if s.ended {
		return
	}
	i := s.iface
	s.ended = true
	i.directory.remove(s)
	i.slots[s.local.slot()] = nil
	i.freeSlots = append(i.freeSlots, s.local.slot())
	i.alarms.stop(&s.retry)
	i.alarms.stop(&s.lateAck)
	i.alarms.stop(&s.liveness)
	s.route.Close()
	s.dropUnacknowledged()
	s.dropUndelivered()
	for _, e := range s.endpoints {
		e.host.Fail(err)
	}
}

package core

import (
	"math"

	"github.com/gouct/gouct/tagmatch"
)

// A header is what the first packet of a message says about it.
type header struct {
	tag          uint64
	length       int
	ticket       uint64 // the sender's, if it waits for the match
	announced    bool   // the data stays with the sender
	loan, offset uint64 // and can be read there, if loan is not zero
	overflow     bool   // it came without credit: see overflow.go
}

// eager returns how much data comes unasked.
func (h *header) eager() int {
	if h.announced {
		return 0
	}
	return h.length
}

// credit returns how much of the window the message takes.
func (h *header) credit() int {
	if h.overflow {
		return 0
	}
	return h.eager() + messageCost
}

// arriveWhole is arrive for a message that is all there and wants no answer.
func (ch *channel) arriveWhole(tag uint64, data []byte) {
	if r := ch.inbox.expected(tag); r != nil {
		ch.fill(r, tag, data)
	} else {
		ch.keepWhole(tag, data)
	}
}

// fill is match for such a message.
func (ch *channel) fill(r *Request, tag uint64, data []byte) {
	if len(data) > len(r.buf) || ch.ep.w.family.guarded {
		ch.place(r, &header{tag: tag, length: len(data)}, data)
		return
	}
	ch.ep.matched(r, tag, len(data))
	copyData(r.buf[:len(data)], data)
	ch.ep.w.complete(r)
	ch.consume(len(data) + messageCost)
}

// matched notes what a receive has got.
func (ep *Endpoint) matched(r *Request, tag uint64, length int) {
	r.tag, r.ep, r.length = tag, ep, length
	ep.counters.Received.add(length)
}

// arrive takes the first packet of a message, which fixes its place in the order.
func (ch *channel) arrive(h *header, data []byte) {
	if ch.admits(h, data) {
		ch.missing = h.eager() - len(data)
		ch.place(ch.inbox.expected(h.tag), h, data)
	}
}

// admits checks a first packet, and fails the endpoint if it is wrong.
func (ch *channel) admits(h *header, data []byte) bool {
	if h.length < 0 || h.eager() > maxEager || len(data) > h.eager() || ch.missing != 0 ||
		h.announced && h.ticket == 0 || ch.number == channelActive && h.tag > math.MaxUint16 || h.loan > maxLoans || ch.ep.rendezvous.revocable[h.ticket] != nil {
		ch.ep.violate("a malformed message")
		return false
	}
	return !h.overflow || ch.admitsOverflow()
}

// place gives a message to its receive or, if that is nil, keeps it.
func (ch *channel) place(r *Request, h *header, data []byte) {
	if r == nil {
		ch.keep(h, data)
		return
	}
	ch.ep.counters.Received.add(h.length)
	ch.match(r, h, data)
	if h.overflow {
		ch.releaseOverflow()
	}
}

// keepWhole keeps a message that is all there and wants no answer.
func (ch *channel) keepWhole(tag uint64, data []byte) {
	if m := ch.newUnexpected(tag, len(data), len(data), len(data)+messageCost); m != nil {
		m.data = m.data[:len(data)]
		copyData(m.data, data)
	}
}

// newUnexpected queues a message with room for its eager data, or fails the
// endpoint and returns nil.
func (ch *channel) newUnexpected(tag uint64, length, eager, credit int) *message {
	ep := ch.ep
	if !ch.hold(credit) {
		return nil
	}
	ep.counters.Received.add(length)
	ep.counters.Unexpected++
	m := ep.w.messages.get(eager)
	m.ch, m.header = ch, header{tag: tag, length: length}
	ch.inbox.matcher.Keep(&m.entry, tag)
	return m
}

// keep is keepWhole for any message.
func (ch *channel) keep(h *header, data []byte) {
	ep, m := ch.ep, ch.newUnexpected(h.tag, h.length, h.eager(), h.credit())
	if m == nil {
		return
	}
	m.header, m.data = *h, append(m.data, data...)
	if len(data) < h.eager() {
		ch.partial = m
	}
	if h.ticket != 0 {
		if ep.rendezvous.revocable == nil {
			ep.rendezvous.revocable = map[uint64]*message{}
		}
		ep.rendezvous.revocable[h.ticket] = m
	}
}

// match starts a receive on a message, of which data has arrived so far.
func (ch *channel) match(r *Request, h *header, data []byte) {
	ch.receive(r, h, data)
	ch.consume(h.credit())
}

// receive is match without giving the message's credit back.
func (ch *channel) receive(r *Request, h *header, data []byte) {
	ep := ch.ep
	ep.accept(r, h)
	r.moved = ep.w.land(r, r.buf, data)
	switch {
	case len(data) == h.length:
		r.received()
	case ep.phase > open:
		r.abort(ep.fate.err)
	case h.announced:
		ep.fetch(r, h)
	default:
		r.state, ch.receiver, ch.partial = begun, r, nil
	}
}

// accept cuts a receive's buffer to what it will hold of a message.
func (ep *Endpoint) accept(r *Request, h *header) {
	if r.recv.limit > 0 {
		r.buf = make([]byte, min(h.length, r.recv.limit))
	}
	n, truncated := tagmatch.Fit(h.length, len(r.buf))
	r.start(ep, kindRecv, r.buf[:n])
	r.tag, r.rendezvous.peerTicket, r.err = h.tag, h.ticket, truncated
}

func (ch *channel) arriveMore(data []byte) {
	if len(data) == 0 || len(data) > ch.missing {
		ch.ep.violate("a fragment of no message")
		return
	}
	ch.missing -= len(data)
	r, m := ch.receiver, ch.partial
	if ch.missing == 0 {
		ch.receiver, ch.partial = nil, nil
	}
	if r != nil {
		r.moved += ch.ep.w.land(r, r.buf[r.moved:], data)
		if ch.missing == 0 {
			r.received()
		}
	} else if m != nil {
		m.data = append(m.data, data...)
	}
}

// received ends a receive that has its data, and tells a sender that waits.
func (r *Request) received() {
	if ep := r.ep; r.rendezvous.peerTicket != 0 && ep.phase <= open {
		ep.tell(control{kind: ctlTaken, a: r.rendezvous.peerTicket})
	}
	r.succeed()
}

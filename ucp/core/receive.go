package core

import (
	"math"
	"math/bits"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/tagmatch"
)

// A header is what the first packet of a message says about it.
type header struct {
	tag          uint64
	length       int
	ticket       uint64 // the sender's, if it waits for the match
	announced    bool   // the data stays with the sender
	loan, offset uint64 // and can be read there, if loan is not zero
}

// eager returns how much data comes unasked.
func (h *header) eager() int {
	if h.announced {
		return 0
	}
	return h.length
}

// arriveWhole is arrive for a message that is all there and wants no answer.
func (ch *channel) arriveWhole(tag uint64, data []byte) {
	if r := ch.inbox.expected(tag); r != nil && len(data) <= len(r.buf) {
		ch.fill(r, tag, data)
	} else {
		ch.place(r, &header{tag: tag, length: len(data)}, data)
	}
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
		h.announced && h.ticket == 0 || ch.number == channelActive && h.tag > math.MaxUint16 || h.loan > maxLoans || ch.ep.revocable[h.ticket] != nil {
		ch.ep.violate("a malformed message")
		return false
	}
	return true
}

// place gives a message to its receive or, if that is nil, keeps it.
func (ch *channel) place(r *Request, h *header, data []byte) {
	ep := ch.ep
	ep.counters.Received.add(h.length)
	if r != nil {
		ch.match(r, h, data)
		return
	}
	if !ch.hold(h.eager() + messageCost) {
		return
	}
	ep.counters.Unexpected++
	m := ep.w.messages.get(h.eager())
	m.ch, m.header, m.data = ch, *h, append(m.data, data...)
	ch.inbox.matcher.Keep(&m.entry, h.tag)
	if len(data) < h.eager() {
		ch.partial = m
	}
	if h.ticket != 0 {
		if ep.revocable == nil {
			ep.revocable = map[uint64]*message{}
		}
		ep.revocable[h.ticket] = m
	}
}

// match starts a receive on a message, of which data has arrived so far.
func (ch *channel) match(r *Request, h *header, data []byte) {
	ch.receive(r, h, data)
	ch.consume(h.eager() + messageCost)
}

// receive is match without giving the message's credit back.
func (ch *channel) receive(r *Request, h *header, data []byte) {
	ep := ch.ep
	ep.accept(r, h)
	r.moved = mem.Copy(r.buf, data)
	switch {
	case len(data) == h.length:
		r.received()
	case ep.phase > open:
		r.abort(ep.err)
	case h.announced:
		ep.fetch(r, h)
	default:
		r.state, ch.receiver, ch.partial = assembling, r, nil
	}
}

// accept cuts a receive's buffer to what it will hold of a message.
func (ep *Endpoint) accept(r *Request, h *header) {
	if r.limit > 0 {
		r.buf = make([]byte, min(h.length, r.limit))
	}
	n, truncated := tagmatch.Fit(h.length, len(r.buf))
	r.start(ep, kindPull, r.buf[:n])
	r.tag, r.peerTicket, r.err = h.tag, h.ticket, truncated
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
		if r.moved += mem.Copy(r.buf[r.moved:], data); ch.missing == 0 {
			r.received()
		}
	} else if m != nil {
		m.data = append(m.data, data...)
	}
}

// received ends a receive that has its data, and tells a sender that waits.
func (r *Request) received() {
	if ep := r.ep; r.peerTicket != 0 && ep.phase <= open {
		ep.tell(control{kind: ctlTaken, a: r.peerTicket})
	}
	r.succeed()
}

// A message is one that no receive has taken yet. The stream and the active
// messages also use the type for plain buffers.
type message struct {
	entry tagmatch.Entry[*message]
	ch    *channel
	header
	data   []byte
	serial uint64 // counts its lives
}

func (m *message) envelope() Envelope { return Envelope{m.tag, m.length, m.ch.ep} }

// claim puts the message beyond other receives, and beyond its sender's Cancel.
func (m *message) claim() {
	m.ch.inbox.matcher.Take(&m.entry)
	if m.ticket != 0 {
		delete(m.ch.ep.revocable, m.ticket)
	}
}

// deliver hands a claimed message to its receive.
func (m *message) deliver(r *Request) {
	ch := m.ch
	ch.held -= m.eager() + messageCost
	ch.match(r, &m.header, m.data)
	ch.ep.w.messages.put(m)
}

// drop discards the message, unless it is claimed.
func (m *message) drop() {
	if m.ch.inbox.matcher.Keeps(&m.entry) {
		m.claim()
		m.discard()
	}
}

// discard frees a claimed message, and its credit.
func (m *message) discard() {
	ch, cost := m.ch, m.eager()+messageCost
	if ch.partial == m {
		ch.partial = nil
	}
	ch.ep.w.messages.put(m)
	ch.held -= cost
	ch.consume(cost)
}

// A messagePool keeps spare messages by the power of two that their data can
// hold, up to a limit on their weight.
type messagePool struct {
	spare         [32][]*message
	weight, limit int
}

const minBufferBits = 5

func sizeClass(n int) int { return max(minBufferBits, bits.Len(uint(max(n, 1)-1))) }

// get returns a message with no data, and room for n bytes.
func (p *messagePool) get(n int) *message {
	class := sizeClass(n)
	if len(p.spare[class]) == 0 {
		m := &message{data: make([]byte, 0, 1<<class)}
		m.entry.Value = m
		return m
	}
	return p.pop(class)
}

func (p *messagePool) pop(class int) *message {
	spare := p.spare[class]
	last := len(spare) - 1
	m := spare[last]
	spare[last], p.spare[class] = nil, spare[:last]
	p.weight -= cap(m.data) + messageCost
	return m
}

func (p *messagePool) put(m *message) {
	m.ch, m.data = nil, m.data[:0]
	m.serial++
	class := sizeClass(cap(m.data))
	// Other sizes make way, or traffic that has moved on would allocate for ever.
	for other := len(p.spare) - 1; other >= 0 && p.weight >= p.limit; other-- {
		for other != class && len(p.spare[other]) > 0 && p.weight >= p.limit {
			p.pop(other)
		}
	}
	if p.weight < p.limit {
		p.spare[class] = append(p.spare[class], m)
		p.weight += cap(m.data) + messageCost
	}
}

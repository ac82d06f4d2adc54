package core

import (
	"math"

	"github.com/gouct/gouct/ucs"
)

// A Handler is given an active message, inside Progress. data is read-only, and
// valid until it returns. If it returns false, the message and all later ones of
// that endpoint wait for Endpoint.ResumeActive.
type Handler func(from *Endpoint, data []byte) (taken bool)

// SetHandler sets the handler of one id. Messages with no handler are dropped,
// and counted in Counters.Dropped.
func (w *Worker) SetHandler(id uint16, handler Handler) {
	if missing := int(id) + 1 - len(w.handlers); missing > 0 {
		w.handlers = append(w.handlers, make([]Handler, missing)...)
	}
	w.handlers[id] = handler
}

// SendActive sends buf to the peer's handler of id. r ends when buf may be reused.
func (ep *Endpoint) SendActive(id uint16, buf []byte, r *Request) error {
	return ep.active.send(uint64(id), buf, r)
}

// ResumeActive offers again the message that a handler declined. The handler may
// run before it returns.
func (ep *Endpoint) ResumeActive() {
	ep.active.paused = false
	ep.active.deliver()
}

// Active messages are tagged messages in an inbox of their own, which is emptied
// in order into the handlers.
type activeChannel struct {
	channel
	arrived         Inbox
	paused, running bool

	// The announced message that is first in line, and its receive.
	long  *message
	fetch *Request
}

// refusal says why a message of n bytes cannot be sent, if it cannot.
func (ch *channel) refusal(n int) error {
	if limit := int(ch.ep.peer.MaxActive); ch.number == channelActive && n > limit && ch.ep.phase == open {
		return &ucs.LimitError{What: "the length of an active message", Need: n, Limit: limit}
	}
	return nil
}

func (a *activeChannel) blocked() bool { return a.paused || a.running || !a.ep.connected() }

func (a *activeChannel) arriveWhole(id uint64, data []byte) {
	switch ep := a.ep; {
	case id > math.MaxUint16:
		ep.violate("an active message with an impossible id")
	case a.held == 0 && !a.blocked() && a.runHandler(id, data):
		ep.counters.Received.add(len(data))
		a.consume(len(data) + messageCost)
	case a.arrived.err == nil:
		a.keepWhole(id, data)
		a.deliver()
	}
}

// runHandler runs a message's handler, and reports whether it is done with it.
func (a *activeChannel) runHandler(id uint64, data []byte) bool {
	ep, inside := a.ep, a.ep.w.inside
	a.running, ep.w.inside = true, true
	defer func() { a.running, ep.w.inside = false, inside }()
	if handlers := ep.w.handlers; id < uint64(len(handlers)) && handlers[id] != nil {
		a.paused = !handlers[id](ep, data)
	} else {
		ep.counters.Dropped++
	}
	return !a.paused
}

// deliver hands over the waiting messages, up to one that is not whole yet.
func (a *activeChannel) deliver() {
	for !a.blocked() {
		m := a.first()
		if m == nil {
			return
		}
		if a.runHandler(m.tag, m.data) && a.arrived.err == nil { // the handler may have closed the endpoint
			a.take(m)
			m.discard()
		}
	}
}

// first returns the oldest message if it is whole, and starts to fetch it if it is
// only announced.
func (a *activeChannel) first() *message {
	if m := a.long; m != nil {
		if a.fetch.Pending() {
			return nil
		}
		if a.fetch.err == nil {
			return m
		}
		a.take(m)
		m.discard()
	}
	e := a.arrived.matcher.Probe(0, 0)
	if e == nil || e.Value == a.partial {
		return nil
	}
	if e.Value.announced {
		a.fetchLong(e.Value)
		return nil
	}
	return e.Value
}

func (a *activeChannel) take(first *message) {
	if first == a.long {
		a.long = nil
		a.fetch.Release()
	} else {
		first.claim()
	}
}

// fetchLong receives an announced message into a new one, which takes its place.
func (a *activeChannel) fetchLong(m *message) {
	w := a.ep.w
	if m.length > w.config.MaxActive {
		a.ep.violate("an active message above the limit")
		return
	}
	if a.fetch == nil {
		a.fetch = &Request{Done: func(*Request) { a.deliver() }}
	}
	long := w.messages.get(m.length)
	long.ch, long.header, long.data = m.ch, m.header, long.data[:m.length]
	a.long, a.fetch.buf = long, long.data
	m.claim()
	a.receive(a.fetch, &long.header, nil)
	w.messages.put(m)
}

func (a *activeChannel) discard() {
	a.arrived.closeInbox(errEndpointClosed)
	a.long = nil
}

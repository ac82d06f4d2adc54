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
	if err := ep.active.refusal(&ep.active.channel, len(buf)); err != nil {
		return err
	}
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

// refusal says why a message of n bytes cannot be sent on ch, if it cannot.
func (a *activeChannel) refusal(ch *channel, n int) error {
	if limit := int(a.ep.peer.MaxActive); ch == &a.channel && n > limit && a.ep.phase == open {
		return &ucs.LimitError{What: "the length of an active message", Need: n, Limit: limit}
	}
	return nil
}

func (a *activeChannel) blocked() bool { return a.paused || a.running || !a.ep.committed() }

func (a *activeChannel) arriveWhole(id uint64, data []byte) {
	if !a.blocked() && a.long == nil && a.held == 0 && a.offer(id, data) {
		a.ep.counters.Received.add(len(data))
		a.consume(len(data) + messageCost)
	} else if a.arrived.err == nil {
		a.channel.arriveWhole(id, data)
	}
}

// offer runs a message's handler, and reports whether it is done with it.
func (a *activeChannel) offer(id uint64, data []byte) bool {
	ep, inside := a.ep, a.ep.w.inside
	a.running, ep.w.inside = true, true
	defer func() { a.running, ep.w.inside = false, inside }()
	switch handlers := ep.w.handlers; {
	case id <= math.MaxUint16 && ep.config.Handler != nil:
		a.paused = !ep.config.Handler(uint16(id), data)
	case id < uint64(len(handlers)) && handlers[id] != nil:
		a.paused = !handlers[id](ep, data)
	default:
		ep.counters.Dropped++
	}
	return !a.paused
}

// deliver hands over the waiting messages, up to one that is not whole yet.
func (a *activeChannel) deliver() {
	for !a.blocked() {
		if m := a.long; m != nil {
			if a.fetch.Pending() || a.fetch.err == nil && !a.offer(a.fetch.tag, a.fetch.buf) {
				return
			}
			a.long, a.fetch.buf = nil, nil
			a.ep.w.messages.put(m)
			continue
		}
		e := a.arrived.matcher.Probe(0, 0)
		if e == nil || e.Value == a.partial {
			return
		}
		m := e.Value
		if m.announced {
			a.fetchLong(m)
		} else if serial := m.serial; a.offer(m.tag, m.data) && m.serial == serial { // the handler may have closed the endpoint
			m.drop()
		}
	}
}

func (a *activeChannel) fetchLong(m *message) {
	w := a.ep.w
	if m.length > w.config.MaxActive {
		a.ep.violate("an active message above the limit")
		return
	}
	if a.fetch == nil {
		a.fetch = &Request{Done: func(*Request) { a.deliver() }}
	}
	a.long = w.messages.get(m.length)
	a.fetch.buf = a.long.data[:m.length]
	m.claim()
	m.deliver(a.fetch)
}

func (a *activeChannel) discard() {
	a.arrived.close(errEndpointClosed)
	a.long = nil
}

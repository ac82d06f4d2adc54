package core

import (
	"cmp"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// parting is the exchange of goodbyes that makes closing lose nothing: once the
// peer's has arrived, it has all that was sent before ours. Where messages are
// written into memory that the peer maps, it has them without saying so.
type parting struct {
	request     *Request
	said, heard bool
	delivered   bool  // the peer has everything
	early       bool  // the peer's came before Connect
	cause       error // of whichever side began
	flush       Request
	sent        ucs.Completion
	linger      *uct.Timer
}

// lingerTime bounds the wait for the last goodbye to leave, since the peer may
// close before it acknowledges that. A peer that is only slow would take a missing
// goodbye for a failure, so this is long.
const lingerTime = 5 * time.Second

// Shutdown cancels unfinished requests, as Close does. r then ends when the peer has the
// data of every operation that had completed, and knows that the endpoint is closing. You
// must still call Close.
func (ep *Endpoint) Shutdown(r *Request) error {
	if r.unusable() {
		return errRequestBusy
	}
	p := &ep.parting
	if p.request != nil {
		return errEndpointClosed
	}
	r.start(ep, kindEvent, nil)
	r.state, p.request = waiting, r
	switch ep.phase {
	case open:
		ep.phase, p.cause = closing, errShutDown
		ep.stop(errShutDown)
		ep.abortTransfers(errShutDown)
		if ep.goodbyeCanOvertake() {
			p.flush.Done = func(*Request) { ep.sayGoodbye() }
			ep.flush(&p.flush)
		} else {
			ep.sayGoodbye()
		}
	case closing:
	case ended:
		p.end(nil)
	default:
		ep.end(errShutDown)
	}
	ep.refuse(errEndpointClosed)
	return nil
}

// goodbyeCanOvertake reports whether anything may have left other than as a message
// on the main lane. If not, a flush would only add a round trip.
func (ep *Endpoint) goodbyeCanOvertake() bool {
	c := &ep.counters
	return ep.transport.reliableConnected() || ep.main.ring != nil || c.Put.Count+c.Got.Count+c.Atomics+c.Pulled > 0
}

func (ep *Endpoint) sayGoodbye() {
	if p := &ep.parting; !p.said {
		p.said = true
		ep.tell(control{kind: ctlGoodbye, a: flag(p.heard)})
		if ep.transport.mapsPeers() {
			ep.hangUp()
		}
	}
}

// hangUp ends the endpoint once its goodbye has left.
func (ep *Endpoint) hangUp() {
	if p := &ep.parting; p.sent.Done == nil {
		p.sent.Done = func(err error) {
			p.delivered = p.delivered || err == nil
			ep.end(cmp.Or(err, p.cause))
		}
		ep.tell(control{kind: ctlHangUp})
	}
}

func (ep *Endpoint) hearGoodbye(isReply bool) {
	p := &ep.parting
	p.early = ep.phase < open
	if p.early || p.heard {
		return
	}
	p.heard, p.delivered, p.cause = true, true, cmp.Or(p.cause, ErrPeerClosed)
	if isReply {
		ep.end(nil)
		return
	}
	ep.phase = closing
	ep.stop(ErrPeerClosed)
	ep.abortTransfers(ErrPeerClosed)
	ep.abortTickets(ErrPeerClosed)
	p.linger = ep.w.uct.NewTimer(func() { ep.end(nil) })
	p.linger.Reset(lingerTime)
	// Unless goodbyes crossed, the peer hangs up once it has this one.
	crossed := p.request != nil
	ep.sayGoodbye()
	if crossed || !ep.transport.reportsHangUp() {
		ep.hangUp()
	}
}

func (p *parting) end(err error) {
	if p.linger != nil {
		p.linger.Stop()
	}
	if r := p.request; r != nil {
		p.request = nil
		if !p.delivered && r.ep.connected() {
			r.err = err
		}
		r.finish()
	}
}

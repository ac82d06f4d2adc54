package core

import (
	"encoding/binary"

	"github.com/gouct/gouct/uct"
)

// At a few nanoseconds a message, every call counts. This file takes a whole
// message on a plain, open endpoint from its call to the transport, and from there
// to its receiver, in one function each. All else falls to the general code, by
// calls that end the function: one in the middle would make it spill registers.

// reroute turns the endpoint's state into the words that those functions read.
func (ep *Endpoint) reroute() {
	ep.tags.quick, ep.active.quick, ep.stream.quick = 0, 0, 0
	plain := ep.phase == open && !ep.w.family.guarded
	if plain && ep.main.ring == nil {
		ep.tags.quick = min(ep.transport.Am.MaxShort-2*wordSize, ep.limits.whole) + 1
		ep.active.quick = min(ep.tags.quick, int(ep.peer.MaxActive)+1)
		ep.stream.quick = min(ep.transport.Am.MaxShort-wordSize, ep.limits.packet) + 1
	}
	if ep.offload.sends {
		ep.tags.quick = 0
	}
	ep.w.tokens.setDirect(ep, plain && ep.rings.in == nil && ep.tags.inbox.offload == nil)
}

// copyData is copy, without a call for a word or two. dst is as long as src.
func copyData(dst, src []byte) {
	if n := len(src); n >= wordSize && n <= 2*wordSize {
		*(*[wordSize]byte)(dst) = [wordSize]byte(src)
		*(*[wordSize]byte)(dst[n-wordSize:]) = [wordSize]byte(src[n-wordSize:])
	} else {
		copy(dst, src)
	}
}

func (ch *channel) send(tag uint64, buf []byte, r *Request) error {
	if r.unusable() || len(buf) >= ch.quick || ch.credit < len(buf)+messageCost || ch.sends.head != nil {
		return ch.sendAny(tag, buf, r)
	}
	r.tag, r.buf, r.length, r.err = tag, buf, len(buf), nil
	if ch.ep.main.link.AmShort2(ch.wholeID(), uct.Words{First: ch.ep.peerToken, Second: tag}, buf) != nil {
		return ch.enqueue(kindSend, r.tag, r.buf, r)
	}
	ch.charge(r.length, r.length)
	if r.Done != nil {
		ch.ep.w.windUp(r)
	}
	return nil
}

// wholeID returns the kind of the channel's whole messages.
func (ch *channel) wholeID() uct.AmID { return idTagged + uct.AmID(ch.number) }

// direct returns the endpoint and the inbox of a message with so many words. The
// inbox is nil if the message needs the general code.
func (w *Worker) direct(data []byte, words int) (*Endpoint, *Inbox) {
	if len(data) >= (1+words)*wordSize {
		token := binary.LittleEndian.Uint64(data)
		if s := w.tokens.slot(token); s.token == token {
			return s.ep, s.direct
		}
	}
	return nil, nil
}

// handler returns the uct handler of one kind of message. It stays out of line: in
// a copy of its closures, the compiler would inline nothing.
//
//go:noinline
func (w *Worker) handler(id uct.AmID) uct.Handler {
	switch id {
	case idTagged:
		return func(m uct.Message) {
			ep, inbox := w.direct(m.Data, 1)
			if inbox == nil {
				w.dispatch(idTagged, m)
				return
			}
			ch, matcher := &ep.tags, &inbox.matcher
			tag, data := splitWhole(m.Data)
			e := matcher.MatchNext(tag)
			if e == nil {
				if matcher.Waiting() {
					ch.arriveWhole(tag, data)
				} else {
					ch.keepWhole(tag, data)
				}
				return
			}
			if !matcher.Waiting() {
				m.Enough()
			}
			r, refund := e.Value, ch.refund+len(data)+messageCost
			if len(data) > len(r.buf) || r.Done != nil || r.memory != nil || refund >= ch.refundAt {
				ch.fill(r, tag, data)
				return
			}
			ep.matched(r, tag, len(data))
			r.state, ch.refund = idle, refund
			copyData(r.buf[:len(data)], data)
		}
	case idActive:
		return func(m uct.Message) {
			if ep, inbox := w.direct(m.Data, 1); inbox != nil {
				ep.active.arriveWhole(splitWhole(m.Data))
			} else {
				w.dispatch(idActive, m)
			}
		}
	case idStream:
		return func(m uct.Message) {
			if ep, inbox := w.direct(m.Data, 0); inbox == nil {
				w.dispatch(idStream, m)
			} else if ep.stream.arrive(m.Data[wordSize:]) {
				m.Enough()
			}
		}
	}
	return func(m uct.Message) { w.dispatch(id, m) }
}

// splitWhole returns the tag and the data of a whole message, with its token.
func splitWhole(b []byte) (uint64, []byte) {
	return binary.LittleEndian.Uint64(b[wordSize : 2*wordSize]), b[2*wordSize:]
}

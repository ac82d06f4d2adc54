package core

import (
	"encoding/binary"

	"github.com/gouct/gouct/uct"
)

// At a few nanoseconds a message, every call counts. This file takes a short
// message on a plain, open endpoint from Send to the transport, and from there to
// the oldest receive, in one function each. All else falls to the general code.

// reroute turns the endpoint's state into the words that those functions read.
func (ep *Endpoint) reroute() {
	quick := 0
	if ep.phase == open && ep.main.ring == nil {
		quick = min(ep.shortData, ep.wholeData) + 1
	}
	if ep.tags.quick, ep.active.quick = quick, quick; ep.offload.sends {
		ep.tags.quick = 0
	}
	ep.direct = ep.phase == open && ep.ringIn == nil && ep.tags.inbox.offload == nil
}

// copyData is copy, without a call for a word or two. dst is as long as src.
func copyData(dst, src []byte) {
	if n := len(src); uint(n-wordSize) <= wordSize {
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
	ep := ch.ep
	body := ep.w.scratch[:wordSize+len(buf)]
	binary.LittleEndian.PutUint64(body, tag)
	copyData(body[wordSize:], buf)
	if ep.main.link.AmShort(idTagged+uct.AmID(ch.number), ep.peerToken, body) != nil {
		return ch.enqueue(kindSend, tag, buf, r)
	}
	ch.charge(len(buf), len(buf))
	r.buf, r.length, r.err = buf, len(buf), nil
	ep.w.complete(r)
	return nil
}

// taggedHandler stays out of line: in a copy of its closure, the compiler would
// inline nothing.
//
//go:noinline
func (w *Worker) taggedHandler() uct.Handler {
	return func(m uct.Message) {
		var ep *Endpoint
		if len(m.Data) >= 2*wordSize {
			ep = w.tokens.find(word(m.Data, 0))
		}
		if ep == nil || !ep.direct {
			w.dispatch(idTagged, m)
			return
		}
		tag, data, matcher := word(m.Data, 1), m.Data[2*wordSize:], &ep.tags.inbox.matcher
		e := matcher.MatchNext(tag)
		if e == nil {
			ep.tags.arriveWhole(tag, data)
			return
		}
		if !matcher.Waiting() {
			m.Enough()
		}
		if r := e.Value; len(data) <= len(r.buf) {
			ep.tags.fill(r, tag, data)
		} else {
			ep.tags.place(r, &header{tag: tag, length: len(data)}, data)
		}
	}
}

// fill ends a receive with a whole message that fits it.
func (ch *channel) fill(r *Request, tag uint64, data []byte) {
	ep := ch.ep
	r.tag, r.ep, r.length = tag, ep, len(data)
	ep.counters.Received.add(len(data))
	copyData(r.buf[:len(data)], data)
	ep.w.complete(r)
	ch.consume(len(data) + messageCost)
}

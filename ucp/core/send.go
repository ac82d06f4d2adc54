package core

import "github.com/gouct/gouct/ucs"

// Send sends buf as a message with the given tag. r ends when buf may be reused. For a
// message that is too long for TrySend, that may be only once the peer has received it.
func (ep *Endpoint) Send(tag uint64, buf []byte, r *Request) error {
	return ep.tags.send(tag, buf, r)
}

// SendSync is Send, but r ends only after a receive has matched the message.
func (ep *Endpoint) SendSync(tag uint64, buf []byte, r *Request) error {
	return ep.tags.enqueue(kindSendSync, tag, buf, r)
}

// TrySend sends a short message at once, or returns ucs.ErrNoResource. It keeps
// nothing of buf, which may stay on the caller's stack.
func (ep *Endpoint) TrySend(tag uint64, buf []byte) error {
	switch ch := &ep.tags; {
	case ch.canSendNow(len(buf)):
		return ch.sendWhole(tag, buf)
	case ep.fate.err != nil:
		return ep.fate.err
	case ep.phase == open && len(buf) > ep.limits.whole:
		return &ucs.LimitError{What: "the length of a TrySend", Need: len(buf), Limit: ep.limits.whole}
	}
	return ucs.ErrNoResource
}

func (ch *channel) canSendNow(n int) bool {
	return n <= ch.ep.limits.whole && ch.credit >= n+messageCost && ch.sends.head == nil
}

// sendAny is send in full.
func (ch *channel) sendAny(tag uint64, buf []byte, r *Request) error {
	if err := ch.refusal(len(buf)); err != nil {
		return err
	}
	if r.unusable() || !ch.canSendNow(len(buf)) || ch.sendWhole(tag, buf) != nil {
		return ch.enqueue(kindSend, tag, buf, r)
	}
	ch.ep.w.completeWhole(r, buf)
	return nil
}

func (ch *channel) enqueue(k kind, tag uint64, buf []byte, r *Request) error {
	ep := ch.ep
	if err := ep.check(r); err != nil {
		return err
	}
	r.start(ep, k, buf)
	r.tag = tag
	ch.sends.push(r)
	if r.queue.prev == nil {
		ep.main.kick()
	}
	return nil
}

func (ch *channel) sendWhole(tag uint64, buf []byte) (err error) {
	if ch.byDevice() {
		err = ch.ep.sendEagerByDevice(tag, 0, buf)
	} else {
		err = ch.ep.main.send(ch.wholeID(), buf, tag)
	}
	if err == nil {
		ch.charge(len(buf), len(buf))
	}
	return err
}

// charge accounts for a message that has begun to leave.
func (ch *channel) charge(length, eager int) {
	ch.credit -= eager + messageCost
	ch.ep.counters.Sent.add(length)
}

// post sends the next piece of the oldest message, choosing its protocol first.
func (ch *channel) post(r *Request) error {
	ep, n := ch.ep, len(r.buf)
	if r.state == begun {
		return ch.postMore(r)
	}
	if err := ch.refusal(n); err != nil {
		r.abort(err)
		return nil
	}
	long := n > ep.limits.eager || ch.byDevice() && n > ep.transport.Tag.MaxBcopy
	if r.rendezvous.loan == 0 && ep.lend(r, long) {
		return nil // the key goes first
	}
	switch {
	case r.rendezvous.loan != 0 || long:
		return ch.announce(r, ch.credit < messageCost)
	case ch.credit < n+messageCost:
		return ch.announce(r, true)
	case r.kind == kindSend && n <= ep.room(idTagged):
		err := ch.sendWhole(r.tag, r.buf)
		if err == nil {
			r.succeed()
		}
		return err
	}
	return ch.postFirst(r)
}

func (ch *channel) postFirst(r *Request) error {
	ep := ch.ep
	if r.kind == kindSendSync && r.rendezvous.ticket == 0 {
		ep.rendezvous.tickets.issue(r)
	}
	var err error
	n := len(r.buf)
	if ch.byDevice() {
		err = ep.sendEagerByDevice(r.tag, r.rendezvous.ticket, r.buf)
	} else {
		n = min(n, ep.room(idFirst))
		err = ep.main.send(idFirst, r.buf[:n], ch.number, r.tag, uint64(len(r.buf)), r.rendezvous.ticket)
	}
	if err != nil {
		return err
	}
	ch.charge(len(r.buf), len(r.buf))
	r.state = begun
	r.sentEager(n)
	return nil
}

func (ch *channel) postMore(r *Request) error {
	data := r.nextPiece(ch.ep.room(idMore))
	err := ch.ep.main.send(idMore, data, ch.number)
	if err == nil {
		r.sentEager(len(data))
	}
	return err
}

// nextPiece returns up to limit bytes of what is left of the buffer.
func (r *Request) nextPiece(limit int) []byte {
	rest := r.buf[r.moved:]
	return rest[:min(len(rest), limit)]
}

func (r *Request) sentEager(n int) {
	r.moved += n
	switch {
	case r.moved < len(r.buf):
	case r.kind == kindSend:
		r.succeed()
	default:
		r.unlist()
		r.state = waiting
		if r.err != nil {
			r.err = nil
			r.Cancel()
		}
	}
}

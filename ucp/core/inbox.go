package core

import (
	"fmt"

	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucs"
)

// An Inbox matches tagged messages with receives. They match if their tags are the same
// in the bits that are set in the receive's mask. As in MPI, a message goes to the oldest
// matching receive, and a receive takes the oldest matching message.
type Inbox struct {
	w       *Worker
	matcher tagmatch.Matcher[*Request, *message]
	offload *offload   // of the worker's own, if a device matches for it
	err     error      // why no more messages will come
	crowded []*channel // whose peers need overflow once a receive waits
	careful bool       // there may be more to do for a receive than to post it
}

// recvState is the part of a Request that a posted receive needs.
type recvState struct {
	inbox  *Inbox
	limit  int // the most that RecvNew allocates
	entry  tagmatch.Entry[*Request]
	device *deviceReceive
}

// Recv receives a matching message into buf. If the message is longer than buf, its
// beginning is stored and r ends with a *tagmatch.TruncatedError.
func (in *Inbox) Recv(tag, mask uint64, buf []byte, r *Request) error {
	return in.recv(tag, mask, buf, 0, r)
}

// RecvNew is Recv into a new slice as long as the message, up to limit bytes.
// Request.Bytes returns it.
func (in *Inbox) RecvNew(tag, mask uint64, limit int, r *Request) error {
	if limit < 0 {
		return fmt.Errorf("%w: a receive cannot have a limit of %d bytes", ucs.ErrInvalid, limit)
	}
	return in.recv(tag, mask, nil, limit, r)
}

func (in *Inbox) recv(tag, mask uint64, buf []byte, limit int, r *Request) error {
	if r.unusable() {
		return errRequestBusy
	}
	r.buf, r.recv.limit, r.err, r.length, r.recv.inbox, r.recv.entry.Value = buf, limit, nil, 0, in, r
	if in.matcher.Keeping() || in.careful {
		return in.seek(tag, mask, r)
	}
	r.state = posted
	in.matcher.Post(&r.recv.entry, tag, mask)
	return nil
}

// seek is the rest of recv when there may be more to do than to post r.
func (in *Inbox) seek(tag, mask uint64, r *Request) error {
	if e := in.matcher.Probe(tag, mask); e != nil {
		e.Value.claim()
		e.Value.deliver(r)
		return nil
	}
	if in.err != nil {
		return in.err
	}
	counts := in.w.family.countsReceives
	if counts {
		in.w.holdAllocation(r)
	}
	r.state = posted
	if in.offload != nil {
		in.offload.Post(&r.recv.entry, tag, mask)
	} else {
		in.matcher.Post(&r.recv.entry, tag, mask)
	}
	in.relieveCrowded()
	in.careful = counts || in.offload != nil || len(in.crowded) > 0
	return nil
}

// Abandon discards the next message that matches, whether it has arrived or not. It is
// for a reply that nobody waits for any more, which would otherwise keep its place in
// the sender's window. Until that comes, it takes as much memory as a posted receive.
func (in *Inbox) Abandon(tag, mask uint64) {
	_ = in.Recv(tag, mask, nil, new(Request)) // fails only if no message can come
}

// An Envelope describes a message that has not been received yet.
type Envelope struct {
	Tag    uint64
	Len    int
	Sender *Endpoint
}

// Probe describes the message that Recv would match now, if there is one.
func (in *Inbox) Probe(tag, mask uint64) (Envelope, bool) {
	if e := in.matcher.Probe(tag, mask); e != nil {
		return e.Value.envelope(), true
	}
	return Envelope{}, false
}

// A Claim is a message that [Inbox.Claim] has reserved, so that only the Claim's own Recv
// can receive it. Until then, it takes up room in its sender's window.
type Claim struct {
	Envelope
	message *message
	serial  uint64
}

// Claim is like Probe, but also reserves the message, so that no other receive can match
// it.
func (in *Inbox) Claim(tag, mask uint64) (Claim, bool) {
	e := in.matcher.Probe(tag, mask)
	if e == nil {
		return Claim{}, false
	}
	m := e.Value
	m.claim()
	return Claim{m.envelope(), m, m.serial}, true
}

// Recv receives the claimed message, as Inbox.Recv does.
func (c Claim) Recv(buf []byte, r *Request) error {
	if r.unusable() {
		return errRequestBusy
	}
	if c.message == nil || c.message.serial != c.serial {
		return fmt.Errorf("%w: the claim is empty, or was received already", ucs.ErrInvalid)
	}
	r.buf, r.recv.limit, r.err, r.length = buf, 0, nil, 0
	c.message.deliver(r)
	return nil
}

// expected takes the receive for a message that has arrived, or returns nil.
func (in *Inbox) expected(tag uint64) *Request {
	var e *tagmatch.Entry[*Request]
	if in.offload != nil {
		e = in.offload.Unexpected(tag)
	} else {
		e = in.matcher.Match(tag)
	}
	if e == nil {
		return nil
	}
	return e.Value
}

// unpost ends a posted receive, or asks the device for it.
func (in *Inbox) unpost(r *Request, err error) {
	if in.offload == nil {
		in.matcher.Cancel(&r.recv.entry)
	} else if !in.offload.Cancel(&r.recv.entry) {
		return
	}
	r.err = err
	in.w.complete(r)
}

// end fails the receives that no message can match any more.
func (in *Inbox) end(err error) {
	if in.err == nil {
		in.err, in.careful = err, true
	}
	for _, e := range in.matcher.Receives() {
		in.unpost(e.Value, err)
	}
}

// closeInbox is end, and drops the messages too.
func (in *Inbox) closeInbox(err error) {
	in.end(err)
	in.err = err
	for in.matcher.Keeping() {
		in.matcher.Probe(0, 0).Value.drop()
	}
}

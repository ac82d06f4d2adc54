package core

import "github.com/gouct/gouct/uct"

// A control message needs no credit, and goes before all that waits for some.
// Each answers a message that did need credit, or happens once, so their queue
// is bounded too.
type control struct {
	kind    controlKind
	a, b, c uint64
	blob    []byte
}

type controlKind uint64

// The kinds of control message, with their arguments.
const (
	ctlGoodbye    controlKind = iota // whether it answers one
	ctlCredit                        // channel, bytes
	ctlOverflow                      // how many more messages may be announced without credit
	ctlCloseWrite                    // the stream ends here
	ctlLend                          // loan; the packed key, or nothing to end the loan
	ctlPush                          // the sender's ticket, the receiver's, bytes wanted
	ctlTaken                         // the sender's ticket; the receiver's, if it wants ctlIntact
	ctlIntact                        // the receiver's ticket
	ctlWithdraw                      // the sender's ticket
	ctlWithdrawn                     // the sender's ticket
	ctlLane                          // the address of a bulk lane
	ctlLaneReady                     // whether it could be connected
	ctlRingOffer                     // the key of an eager ring
	ctlRingStart                     // the count of active messages starts after this
	ctlRingRoom                      // half the ring is free again
	ctlRingStop
	ctlRingStopped

	ctlHangUp // not sent: it closes the link once all before it has left
)

// tell queues a control message.
func (ep *Endpoint) tell(c control) {
	if ep.phase == ended {
		return
	}
	ep.controls.Push(c)
	ep.main.kick()
}

// sendControls posts all control messages, and then the credit that is due.
func (ep *Endpoint) sendControls() error {
	for ep.controls.Len() > 0 {
		if err := ep.sendControl(ep.controls.At(0)); err != nil {
			return err
		}
		ep.controls.Pop()
	}
	for _, ch := range ep.channels() {
		if ch.refund >= ch.refundAt && ep.phase == open {
			if err := ep.sendControl(&control{kind: ctlCredit, a: ch.number, b: uint64(ch.refund)}); err != nil {
				return err
			}
			ch.refund = 0
		}
	}
	return nil
}

func (ep *Endpoint) sendControl(c *control) error {
	if c.kind == ctlHangUp {
		return ep.main.link.Flush(uct.FlushLocal, &ep.parting.sent)
	}
	err := ep.main.send(idControl, c.blob, uint64(c.kind), c.a, c.b, c.c)
	if err == nil {
		ep.ringControlSent(c.kind)
	}
	return err
}

func (ep *Endpoint) obey(c control) {
	if c.kind == ctlGoodbye {
		ep.hearGoodbye(c.a != 0)
		return
	}
	if ep.phase > open {
		return
	}
	switch c.kind {
	case ctlCredit:
		ep.gainCredit(c.a, c.b)
	case ctlOverflow:
		ep.tags.gainOverflow(c.a)
	case ctlCloseWrite:
		ep.stream.arriveEnd()
	case ctlLend:
		ep.borrow(c.a, c.blob)
	case ctlPush:
		ep.push(c.a, c.b, c.c)
	case ctlTaken:
		ep.taken(c.a, c.b)
	case ctlIntact:
		ep.answerTicket(c.a, (*Request).awaitsIntact, nil)
	case ctlWithdraw:
		ep.withdraw(c.a)
	case ctlWithdrawn:
		ep.answerTicket(c.a, (*Request).awaitsMatch, errCanceled)
	case ctlLane:
		ep.joinBulk(c.blob)
	case ctlLaneReady:
		ep.bulkAnswered(c.a != 0)
	case ctlRingOffer, ctlRingStart, ctlRingRoom, ctlRingStop, ctlRingStopped:
		ep.obeyRing(c)
	default:
		ep.violate("an unknown control message")
	}
}

// answerTicket ends the request that the peer names.
func (ep *Endpoint) answerTicket(ticket uint64, awaits func(*Request) bool, err error) {
	r := ep.rendezvous.tickets.find(ticket, awaits)
	if r == nil {
		ep.violate("an answer to no request")
		return
	}
	r.leaveDevice()
	if err != nil {
		r.abort(err)
	} else {
		r.succeed()
	}
}

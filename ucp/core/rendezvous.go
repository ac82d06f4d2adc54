package core

import (
	"github.com/gouct/gouct/uct"
)

// A long message is announced, and moves once its receive is known. If it lies
// in a Memory whose key can be lent, the receiver gets it. Otherwise the receiver
// asks the sender to push it in fragments.

// rendezvousState is the part of a Request by which the two sides speak of a message.
type rendezvousState struct {
	ticket, peerTicket uint64
	loan               int              // the index of a lent key, plus one
	deviceID           uct.RendezvousID // if it was announced through the peer's device
}

// A rendezvousTable is an endpoint's side of all the rendezvous under way.
type rendezvousTable struct {
	tickets   ticketTable
	revocable map[uint64]*message // unexpected messages that the peer may take back, by its ticket
	loans     []loan
	borrowed  []*uct.RemoteKey // the keys of the peer's loans
}

// A request with a ticket waits for one of three things, and no other answer is valid.

func (r *Request) awaitsMatch() bool {
	return r.state == waiting && (r.kind == kindSend || r.kind == kindSendSync)
}

func (r *Request) awaitsData() bool {
	return r.state == waiting && r.kind == kindRecv && r.moved < len(r.buf)
}

func (r *Request) awaitsIntact() bool {
	return r.state == waiting && r.kind == kindRecv && r.moved == len(r.buf)
}

// announce sends r's header alone: on credit, or else as overflow.
func (ch *channel) announce(r *Request, overflow bool) error {
	ep := ch.ep
	if overflow && ch.overflow.allowed == 0 {
		return ch.starve()
	}
	if r.rendezvous.ticket == 0 {
		ep.rendezvous.tickets.issue(r)
	}
	h := header{length: len(r.buf), ticket: r.rendezvous.ticket, announced: true, overflow: overflow, loan: uint64(r.rendezvous.loan)}
	if r.rendezvous.loan != 0 && ep.rendezvous.loans[r.rendezvous.loan-1].whole != nil {
		h.offset = r.memory.offsetOf(r.buf)
	}
	var err error
	if ch.byDevice() {
		err = ep.announceByDevice(r, &h)
	} else {
		words := h.announcement()
		err = ep.main.send(idAnnounce, nil, ch.number, r.tag, words[0], words[1], words[2], words[3])
	}
	if err != nil {
		return err
	}
	ch.credit -= h.credit()
	ch.overflow.allowed -= int(flag(overflow))
	ep.counters.Sent.add(h.length)
	r.unlist()
	r.state = waiting
	if overflow && r.kind == kindSend && len(r.buf) <= ep.limits.whole {
		ch.overflow.owed.push(r)
	}
	return nil
}

// fetch starts to bring an announced message to the receive that matched it.
func (ep *Endpoint) fetch(r *Request, h *header) {
	switch {
	case len(r.buf) == 0:
		r.received()
	case h.loan != 0 && ep.rendezvous.borrowed != nil && ep.rendezvous.borrowed[h.loan-1] != nil:
		ep.counters.Pulled++
		r.state = begun
		ep.startAccess(r, ep.rendezvous.borrowed[h.loan-1], h.offset)
	default:
		ep.counters.Pushed++
		ep.rendezvous.tickets.issue(r)
		r.state = waiting
		ep.tell(control{kind: ctlPush, a: h.ticket, b: r.rendezvous.ticket, c: uint64(len(r.buf))})
	}
}

// pulled follows the get of a message. A sender that gave up may have reused its
// buffer, and where that cannot stop the get, its word is needed that it did not.
func (r *Request) pulled() {
	switch ep := r.ep; {
	case !ep.transport.mapsPeers():
		r.received()
	case ep.phase > open:
		r.abort(ep.fate.err)
	default:
		ep.rendezvous.tickets.issue(r)
		r.state = waiting
		ep.tell(control{kind: ctlTaken, a: r.rendezvous.peerTicket, b: r.rendezvous.ticket})
	}
}

func (ep *Endpoint) taken(ticket, confirm uint64) {
	ep.answerTicket(ticket, (*Request).awaitsMatch, nil)
	if confirm != 0 {
		ep.tell(control{kind: ctlIntact, a: confirm})
	}
}

func (ep *Endpoint) push(ticket, peerTicket, wanted uint64) {
	r := ep.rendezvous.tickets.find(ticket, (*Request).awaitsMatch)
	if r == nil || wanted == 0 || wanted > uint64(len(r.buf)) {
		ep.violate("a request for data that was not announced")
		return
	}
	r.leaveDevice()
	r.unlist()
	r.kind, r.state, r.rendezvous.peerTicket, r.moved, r.length = kindPush, begun, peerTicket, 0, int(wanted)
	ep.laneFor(r.length).enqueue(r)
}

func (l *lane) postPush(r *Request) error {
	data := r.nextPiece(min(l.ep.room(idData), r.length-r.moved))
	if err := l.send(idData, data, r.rendezvous.peerTicket); err != nil {
		return err
	}
	r.moved += len(data)
	if r.moved == r.length {
		r.succeed()
	}
	return nil
}

func (ep *Endpoint) arriveData(ticket uint64, data []byte) {
	r := ep.rendezvous.tickets.find(ticket, (*Request).awaitsData)
	if r == nil || len(data) > len(r.buf)-r.moved {
		ep.violate("data that was not asked for")
		return
	}
	r.moved += ep.w.land(r, r.buf[r.moved:], data)
	if r.moved == len(r.buf) {
		r.succeed()
	}
}

// withdraw lets the peer take a message back, unless it has been matched.
func (ep *Endpoint) withdraw(ticket uint64) {
	if m := ep.rendezvous.revocable[ticket]; m != nil {
		m.drop()
		ep.tell(control{kind: ctlWithdrawn, a: ticket})
		ep.active.deliver()
	}
}

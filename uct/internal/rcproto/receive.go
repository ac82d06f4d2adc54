package rcproto

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gouct/gouct/internal/rdma/tmh"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

const (
	// refillBatch is how many receive buffers gather before a busy interface
	// posts them. An idle one posts all that it has.
	refillBatch = 16
	// maxGrant keeps the credits owed well within the header's 16 bits.
	maxGrant = 1 << 14
	// minKept is the size below which copying a message beats holding its buffer.
	minKept = 256
	// noBuffer is the buffer of a message that has been put together from packets.
	noBuffer = -1
)

type arrival struct {
	from           *Endpoint
	buffer, length int
}

// An inbox is the arrivals that were polled but not delivered. Outside of a
// handler's panic or an endpoint's Close it is empty between calls to Progress.
type inbox struct {
	arrivals  []arrival
	delivered int
	// backlog says that new arrivals must wait here, behind others or because no
	// handler may run.
	backlog bool
}

func (in *inbox) Len() int { return len(in.arrivals) - in.delivered }

func (in *inbox) Push(a arrival) { in.arrivals, in.backlog = append(in.arrivals, a), true }

// ReceiveBytes returns the first n bytes of a receive buffer, or all if it has fewer.
func (iface *Interface) ReceiveBytes(buffer, n int) []byte {
	b := iface.landings[buffer]
	return b[:min(uint(n), uint(len(b)))]
}

// ReceiveBuffer locates a buffer that Device.PostReceives is given.
func (iface *Interface) ReceiveBuffer(buffer int) Segment {
	return iface.receives.segment(buffer, iface.receives.size)
}

// Arrived reports a message in a receive buffer, for delivery after the poll. from is nil
// if its queue pair is gone.
func (iface *Interface) Arrived(from *Endpoint, buffer, length int) {
	iface.inbox.Push(arrival{from, buffer, length})
}

// CanDeliver reports whether a poll may call Deliver now.
func (iface *Interface) CanDeliver() bool { return !iface.inbox.backlog }

// Unused reports a receive buffer that completed without a message.
func (iface *Interface) Unused(buffer int) { iface.receives.put(buffer) }

func (iface *Interface) refill() {
	if free := iface.receives.free; len(free) > 0 {
		iface.device.PostReceives(iface, free)
		iface.receives.free = free[:0]
	}
}

// deliverArrivals leaves what its handlers add to the next Progress.
func (iface *Interface) deliverArrivals() {
	in := &iface.inbox
	for end := len(in.arrivals); in.delivered < end; {
		a := in.arrivals[in.delivered]
		in.delivered++
		if a.buffer == tagArrival {
			iface.deliverTagEvent()
			continue
		}
		iface.lend(a.buffer)
		iface.Deliver(a.from, iface.ReceiveBytes(a.buffer, a.length))
	}
	in.arrivals, in.delivered = slices.Delete(in.arrivals, 0, in.delivered), 0
	in.backlog = len(in.arrivals) > 0
}

// Deliver handles a message without a tag. A Recycler calls it in place of Arrived, while
// CanDeliver. A message of up to 64 bytes may be outside its buffer, such as in its CQE.
// The handler may post and may panic, but causes no call of Poll or Close.
//
// Each call here is the last thing on its path, so that no register needs saving.
//
//go:nosplit
func (iface *Interface) Deliver(from *Endpoint, message []byte) {
	iface.delivering.length = len(message)
	if len(message) < HeaderSize || len(message) > HeaderSize+MaxMessage {
		from.control(message)
		return
	}
	h := binary.LittleEndian.Uint32(message)
	if isAm := uint16(h)&^((uct.NumAmIDs-1)<<8) == 0; !isAm {
		from.control(message)
		return
	}
	id, data := uct.AmID(h>>8)%uct.NumAmIDs, message[HeaderSize:len(message):len(message)]
	if from != nil {
		from.credits += int(h >> 16)
		from.owed++ // the credit goes back with the next header
		if from.credits > int(from.window) || from.owed >= from.grantAt && !from.listed {
			from.attendAndDeliver(id, data)
			return
		}
	}
	iface.host.Deliver(id, data)
}

// attendAndDeliver delivers a message that has brought too many credits, or made a grant due.
func (ep *Endpoint) attendAndDeliver(id uct.AmID, data []byte) {
	ep.checkCredits()
	ep.listChores()
	ep.iface.host.Deliver(id, data)
}

// lend frees the buffer of a message that is about to be handled, unless the handler keeps
// it. It is posted again only after the handler, and is not lost if that panics.
func (iface *Interface) lend(buffer int) {
	iface.receives.put(buffer)
	iface.delivering.buffer = buffer
}

// control handles a message that is no active message. ep may be nil.
func (ep *Endpoint) control(message []byte) {
	length := len(message)
	if length < HeaderSize || length > HeaderSize+MaxMessage {
		ep.violation(fmt.Sprintf("a message of %d bytes", length))
		return
	}
	switch h := binary.LittleEndian.Uint32(message); {
	case ep == nil:
	case length == HeaderSize && uint16(h) == idGrant<<8:
		ep.grant(h)
	case length == HeaderSize && uint16(h) == idHello<<8:
		ep.grant(h)
		ep.greeted()
	case length >= tmh.HeaderSize && tmh.Op(h) == tmh.Fin:
		ep.endRendezvous(tmh.ParseHeader(message).Context, nil)
	default:
		ep.violation(fmt.Sprintf("a message of %d bytes with the header %#08x", length, h))
	}
}

// grant takes the credits in a header.
func (ep *Endpoint) grant(header uint32) {
	ep.credits += int(header >> 16)
	ep.checkCredits()
}

func (ep *Endpoint) checkCredits() {
	if ep.credits > int(ep.window) {
		ep.violation("more credits than it had taken")
	}
}

func (ep *Endpoint) violation(what string) {
	if ep != nil {
		ep.Fail(fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, what))
	}
}

// Keep implements driver.Keeper. It leaves three quarters of the buffers to the
// device, whatever the user holds.
func (iface *Interface) Keep() (token int, ok bool) {
	if iface.delivering.length < minKept || iface.kept >= iface.config.ReceiveBuffers/4 {
		return 0, false
	}
	if iface.CanDeliver() { // so this message has not been through the inbox
		iface.kept++
		return iface.device.(Recycler).Withdraw(), true
	}
	if iface.delivering.buffer == noBuffer {
		return 0, false
	}
	iface.kept++
	// lend has freed the buffer, and the handler may have released others.
	free := iface.receives.free
	free[slices.Index(free, iface.delivering.buffer)] = free[len(free)-1]
	iface.receives.take()
	return iface.delivering.buffer, true
}

// Release implements driver.Keeper.
func (iface *Interface) Release(token int) {
	iface.kept--
	iface.receives.put(token)
}

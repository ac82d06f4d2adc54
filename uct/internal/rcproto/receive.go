package rcproto

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gouct/gouct/internal/mem"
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
}

func (in *inbox) Len() int { return len(in.arrivals) - in.delivered }

func (in *inbox) Push(a arrival) { in.arrivals = append(in.arrivals, a) }

// ReceiveHead returns the start of a receive buffer, for a message that came
// inside its CQE.
func (iface *Interface) ReceiveHead(buffer int) *[64]byte {
	return (*[64]byte)(iface.landings[buffer][:])
}

// ReceiveBuffer locates a buffer that Device.PostReceives is given.
func (iface *Interface) ReceiveBuffer(buffer int) Segment {
	return Segment{mem.Addr(iface.landings[buffer][:]), bufferSize, iface.receives.key}
}

// Arrived reports a message in a receive buffer. from is nil if its queue pair
// is gone.
func (iface *Interface) Arrived(from *Endpoint, buffer, length int) {
	iface.inbox.Push(arrival{from, buffer, length})
}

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
		// The buffer is posted again only after the handler, and is not lost if
		// that panics.
		iface.receives.put(a.buffer)
		message := iface.landings[a.buffer]
		h := binary.LittleEndian.Uint32(message[:])
		id, isAm := uct.AmID(h>>8), uint16(h)&^((uct.NumAmIDs-1)<<8) == 0
		if !isAm || a.length < HeaderSize || a.length > HeaderSize+MaxMessage {
			a.from.control(message[:], a.length)
			continue
		}
		if a.from != nil {
			a.from.grant(h)
			a.from.owe()
		}
		iface.delivering.buffer, iface.delivering.length = a.buffer, a.length
		iface.host.Deliver(id, message[HeaderSize:a.length:a.length])
	}
	in.arrivals, in.delivered = slices.Delete(in.arrivals, 0, in.delivered), 0
}

// control handles a message that is no active message. ep may be nil.
func (ep *Endpoint) control(buffer []byte, length int) {
	switch h := binary.LittleEndian.Uint32(buffer); {
	case ep == nil:
	case length == HeaderSize && uint16(h) == idGrant<<8:
		ep.grant(h)
	case length == HeaderSize && uint16(h) == idHello<<8:
		ep.grant(h)
		ep.greeted()
	case length >= tmh.HeaderSize && tmh.Op(h) == tmh.Fin:
		ep.endRendezvous(tmh.ParseHeader(buffer).Context, nil)
	default:
		ep.violation(fmt.Sprintf("a message of %d bytes with the header %#08x", length, h))
	}
}

// grant takes the credits in a header.
func (ep *Endpoint) grant(header uint32) {
	ep.credits += int(header >> 16)
	if ep.credits > int(ep.window) {
		ep.violation("more credits than it had taken")
	}
}

func (ep *Endpoint) violation(what string) {
	if ep != nil {
		ep.Fail(fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, what))
	}
}

// owe counts a handled message, whose credit goes back with the next header.
func (ep *Endpoint) owe() {
	ep.owed++
	if ep.owed >= ep.grantAt {
		ep.listChores()
	}
}

// Keep implements driver.Keeper. It leaves three quarters of the buffers to the
// device, whatever the user holds.
func (iface *Interface) Keep() (token int, ok bool) {
	if iface.delivering.length < minKept || iface.kept >= iface.config.ReceiveBuffers/4 {
		return 0, false
	}
	iface.kept++
	// deliver has freed the buffer, and the handler may have released others.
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

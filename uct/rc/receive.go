package rc

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gouct/gouct/internal/tmh"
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

// ReceiveBuffer locates a buffer that Device.PostReceives is given.
func (iface *Interface) ReceiveBuffer(buffer int) Segment {
	return iface.receives.segment(buffer, bufferSize)
}

// Arrived reports a message in a receive buffer. from is nil if its queue pair
// is gone.
func (iface *Interface) Arrived(from *Endpoint, buffer, length int) {
	*iface.inbox.Extend() = arrival{from, buffer, length}
}

// Unused reports a receive buffer that completed without a message.
func (iface *Interface) Unused(buffer int) { iface.receives.put(buffer) }

func (iface *Interface) refill() {
	if free := iface.receives.free; len(free) > 0 {
		iface.device.PostReceives(iface, free)
		iface.receives.free = free[:0]
	}
}

func (iface *Interface) deliver(a arrival) {
	if a.buffer == tagArrival {
		iface.deliverTagEvent()
		return
	}
	// The buffer is posted again only after the handler, and is not lost if that
	// panics.
	iface.receives.put(a.buffer)
	message := iface.receives.bytes(a.buffer)
	h := binary.LittleEndian.Uint32(message)
	id, credits := uint8(h>>8), int(h>>16)
	if tmh.Op(h) == tmh.Fin && a.length >= tmh.HeaderSize {
		if a.from != nil {
			a.from.endRendezvous(tmh.ParseHeader(message).Context, nil)
		}
		return
	}
	if a.length < HeaderSize || a.length > HeaderSize+MaxMessage || tmh.Op(h) != tmh.NoTag || id >= uct.NumAmIDs && id != idGrant {
		a.from.violation(fmt.Sprintf("a message of %d bytes with the header %#08x", a.length, h))
		return
	}
	if ep := a.from; ep != nil {
		if ep.credits += credits; ep.credits > ep.window {
			ep.violation("more credits than it had taken")
		}
		if id != idGrant {
			ep.owe()
		}
	}
	if id != idGrant {
		iface.delivering.buffer, iface.delivering.length = a.buffer, a.length
		iface.host.Deliver(uct.AmID(id), message[HeaderSize:a.length:a.length])
	}
}

func (ep *Endpoint) violation(what string) {
	if ep != nil {
		ep.Fail(fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, what))
	}
}

// owe counts a handled message, whose credit goes back with the next header.
func (ep *Endpoint) owe() {
	if ep.owed++; ep.owed >= ep.grantAt {
		ep.listChores()
	}
}

// Keep implements uct.Keeper. It leaves three quarters of the buffers to the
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

// Release implements uct.Keeper.
func (iface *Interface) Release(token int) {
	iface.kept--
	iface.receives.put(token)
}

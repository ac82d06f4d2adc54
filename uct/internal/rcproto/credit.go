package rcproto

import (
	"encoding/binary"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A back end's driver.FastPath posts like this:
//
//	if !ep.Ready() {
//		return the general path's answer
//	}
//	encode with no flags; an active message needs HasCredit and NextHeader
//	ep.Posted(units)
//	if ep.SignalDue() || the operation needs a signal {
//		add Signal, and call ep.Signaled
//	}
//	ring

// Ready reports whether a post of up to Limits.MaxUnits has room and needs no fence.
func (ep *Endpoint) Ready() bool { return ep.run > 0 && ep.iface.spare > 0 }

// Run returns how many posts of one unit in a row would find the endpoint Ready.
func (ep *Endpoint) Run() int { return min(ep.run, ep.iface.spare) }

// Posted accounts for posts.
func (ep *Endpoint) Posted(units int) {
	ep.iface.spare -= units
	ep.run -= units
}

// SignalDue reports whether the last post must be signaled.
func (ep *Endpoint) SignalDue() bool { return ep.run <= 0 }

// Signaled notes that the last post is signaled, and ends comp, if not nil, when
// that completes.
func (ep *Endpoint) Signaled(comp *ucs.Completion) {
	ep.SignaledEarly()
	if ep.SignalDue() {
		ep.renew()
	}
	if comp != nil {
		ep.track(comp)
	}
}

// SignaledEarly is Signaled(nil), small enough to inline, for a post whose
// signal is not due.
func (ep *Endpoint) SignaledEarly() { ep.signaled = ep.posted() }

// posted returns the units posted so far. It is derived, so that a post updates
// one word of the endpoint's.
func (ep *Endpoint) posted() int { return ep.runEnd - ep.run }

// HasCredit reports whether the peer has room for an active message.
func (ep *Endpoint) HasCredit() bool { return ep.credits > 0 }

// NextHeader takes a credit, and returns the header of an active message as a
// little-endian word.
func (ep *Endpoint) NextHeader(id uct.AmID) uint32 {
	ep.credits--
	h := header(uint8(id), ep.owed)
	ep.owed = 0
	return h
}

// takeHeader is NextHeader, for grants and hellos too, into the interface's scratch.
func (ep *Endpoint) takeHeader(id uct.AmID) []byte {
	if id >= idHello {
		ep.credits++
	}
	head := ep.iface.head[:HeaderSize]
	binary.LittleEndian.PutUint32(head, ep.NextHeader(id))
	return head
}

func (ep *Endpoint) hasRoom() bool { return ep.fitsQueues() && ep.retired >= ep.heldUntil }

func (ep *Endpoint) fitsQueues() bool {
	return ep.posted()-ep.retired < int(ep.maxPosted) && ep.iface.spare >= ep.iface.minSpare
}

// hasBuffer reports whether the endpoint may take a send buffer. It may while it
// holds fewer than are free, so a stalled peer leaves some for the others.
func (ep *Endpoint) hasBuffer() bool { return int(ep.buffers) < len(ep.iface.buffers.free) }

// renew starts a run that ends with the next signal or the send queue's room.
func (ep *Endpoint) renew() {
	posted := ep.posted()
	ep.runEnd = min(ep.signaled+int(ep.signalEvery), ep.retired+int(ep.maxPosted))
	if ep.fenced {
		ep.runEnd = posted
	}
	ep.run = ep.runEnd - posted
}

// flags returns the flags of the next post.
func (ep *Endpoint) flags(signal bool) Flags {
	if ep.fenced {
		return Signal | ep.fence
	}
	if signal || ep.Run() <= ep.iface.limits.MaxUnits {
		return Signal
	}
	return 0
}

// commit accounts for a post, and rings its doorbell unless a batch is open.
func (ep *Endpoint) commit(flags Flags, units int) {
	ep.Posted(units)
	if flags != 0 {
		ep.signaled, ep.fenced = ep.posted(), false
		ep.renew()
	}
	if !ep.batching {
		ep.qp.Ring(false)
	}
}

// BeginBatch implements driver.Batcher.
func (ep *Endpoint) BeginBatch() {
	if ep.patience == nil { // else all is one batch until the peer is ready
		ep.DeferRings()
	}
}

// EndBatch implements driver.Batcher.
func (ep *Endpoint) EndBatch() {
	if ep.patience == nil {
		ep.RingDeferred()
	}
}

// DeferRings is BeginBatch for a fast path, which is off while posts are held.
func (ep *Endpoint) DeferRings() { ep.batching, ep.batchStart = true, ep.posted() }

// RingDeferred is EndBatch for a fast path.
func (ep *Endpoint) RingDeferred() {
	ep.batching = false
	if ep.posted() != ep.batchStart {
		ep.qp.Ring(ep.posted()-ep.batchStart > 1)
	}
}

package rc

import (
	"encoding/binary"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A back end's uct.FastPath posts one unit like this:
//
//	flags := Flags(0)
//	if !ep.Quiet() {
//		if !ep.SignalNext(nil) {
//			return the general path's answer
//		}
//		flags = Signal
//	}
//	encode, with NextHeader for an active message, if HasCredit
//	ep.Posted(1)
//	ring

// Quiet reports whether a post of one unit has room and needs no flags.
func (ep *Endpoint) Quiet() bool { return ep.posted < ep.quietUntil && ep.iface.spare > 0 }

// SignalNext reports whether a post of one unit may go ahead with just Signal,
// and if so ends comp when that post completes.
func (ep *Endpoint) SignalNext(comp *ucs.Completion) bool {
	if !ep.hasRoom() || ep.fenced {
		return false
	}
	ep.signaled = ep.posted + 1
	ep.renew()
	if comp != nil {
		ep.track(comp).until++
	}
	return true
}

// SignalQuiet is SignalNext(nil) for a Quiet endpoint, and small enough to inline.
func (ep *Endpoint) SignalQuiet() bool {
	if !ep.Quiet() {
		return false
	}
	ep.signaled = ep.posted + 1
	return true
}

// Posted accounts for a post.
func (ep *Endpoint) Posted(units int) {
	ep.posted += uint64(units)
	ep.iface.spare -= units
}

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

// takeHeader is NextHeader, for grants too, into the interface's scratch.
func (ep *Endpoint) takeHeader(id uct.AmID) []byte {
	if id == idGrant {
		ep.credits++
	}
	head := ep.iface.head[:HeaderSize]
	binary.LittleEndian.PutUint32(head, ep.NextHeader(id))
	return head
}

func (ep *Endpoint) hasRoom() bool {
	iface := ep.iface
	need := iface.limits.MaxUnits
	return int(ep.posted-ep.retired)+need <= iface.config.SendQueue && iface.spare+iface.config.SendCQ/2 >= need
}

// hasBuffer reports whether the endpoint may take a send buffer. It may while it
// holds fewer than are free, so a stalled peer leaves some for the others.
func (ep *Endpoint) hasBuffer() bool { return ep.buffers < len(ep.iface.buffers.free) }

// renew recomputes how far posts may go unsignaled.
func (ep *Endpoint) renew() {
	if ep.fenced {
		ep.quietUntil = 0
		return
	}
	length := uint64(ep.iface.config.SendQueue)
	ep.quietUntil = min(ep.signaled+length/4-1, ep.retired+length-uint64(ep.iface.limits.MaxUnits))
}

// flags returns the flags of the next post.
func (ep *Endpoint) flags(signal bool) Flags {
	if !signal && ep.Quiet() {
		return 0
	}
	if ep.fenced {
		return Signal | Fence
	}
	return Signal
}

// commit accounts for a post, and rings its doorbell unless a batch is open.
func (ep *Endpoint) commit(flags Flags, units int) {
	ep.Posted(units)
	if flags != 0 {
		ep.signaled, ep.fenced = ep.posted, false
		ep.renew()
	}
	if !ep.batching {
		ep.qp.Ring(false)
	}
}

// BeginBatch implements uct.Batcher.
func (ep *Endpoint) BeginBatch() { ep.batching, ep.batchStart = true, ep.posted }

// EndBatch implements uct.Batcher.
func (ep *Endpoint) EndBatch() {
	ep.batching = false
	if ep.posted != ep.batchStart {
		ep.qp.Ring(ep.posted-ep.batchStart > 1)
	}
}

package rcproto

import (
	"slices"

	"github.com/gouct/gouct/ucs"
)

// An operation is what waits for a signaled post to complete.
type operation struct {
	until int
	comp  *ucs.Completion
	dst   []byte // where the slot's contents go
	read  int    // bytes counted against rc.Config.ReadBytes
	slot  int
	holds holding
}

type holding uint8

const (
	holdsNothing holding = iota
	holdsBuffer
	holdsReply
	holdsStage
	holdsQuestion // a hello or a probe, whose end shows that the peer answers
)

// track adds an operation that ends with the last post.
func (ep *Endpoint) track(comp *ucs.Completion) *operation {
	comp.Begin()
	op := ep.waiting.Extend()
	op.until, op.comp = ep.posted(), comp
	return op
}

// trackBuffer is track for a post that uses the next send buffer.
func (ep *Endpoint) trackBuffer(comp *ucs.Completion) *operation {
	op := ep.track(comp)
	op.holds, op.slot = holdsBuffer, ep.iface.buffers.take()
	ep.buffers++
	return op
}

// Retire reports that the oldest units have completed without error.
func (ep *Endpoint) Retire(units int) {
	ep.retired += units
	ep.iface.spare += units
	ep.renew()
	if ep.waiting.Len() > 0 && !ep.ripe {
		ep.ripe = true
		ep.iface.ripe.Push(ep)
	}
}

func (ep *Endpoint) endRetired() {
	ep.ripe = false
	for ep.waiting.Len() > 0 && ep.waiting.At(0).until <= ep.retired {
		ep.endOldest(nil)
	}
	if ep.resting {
		ep.Rest()
	}
}

func (ep *Endpoint) endOldest(err error) {
	op, iface := ep.waiting.Pop(), ep.iface
	if err != nil {
		op.dst = nil
	}
	switch op.holds {
	case holdsBuffer:
		copy(op.dst, iface.buffers.bytes(op.slot))
		iface.buffers.put(op.slot)
		ep.buffers--
	case holdsReply:
		n := copy(op.dst, iface.replies.bytes(op.slot))
		if n == 4 && iface.limits.BigEndian32 || n == 8 && iface.limits.BigEndian64 {
			slices.Reverse(op.dst)
		}
		iface.replies.put(op.slot)
	case holdsStage:
		iface.device.(Stager).Unstage()
	case holdsQuestion:
		if err == nil {
			ep.answered()
		}
	}
	iface.readBytes -= op.read
	op.comp.End(err)
}

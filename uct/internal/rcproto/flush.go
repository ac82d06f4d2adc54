package rcproto

import (
	"math"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Fence implements driver.Endpoint. On most fabrics a connection keeps writes and
// sends in order with all that follows them, and only reads and atomics can be
// overtaken. For the exceptions, see Limits.Reorders and RelaxedKeys.
func (ep *Endpoint) Fence() {
	if ep.peerRelaxed && ep.visible != ep.posted() {
		if !ep.fitsQueues() {
			ep.owesFence, ep.heldUntil, ep.fenced = true, math.MaxInt, true
			ep.renew()
			ep.listChores()
			return
		}
		ep.readProbe()
	}
	if ep.iface.limits.NoFence {
		ep.heldUntil = max(ep.heldUntil, ep.lastReply)
		return
	}
	ep.fenced = true
	ep.renew()
}

// Flush implements driver.Endpoint.
func (ep *Endpoint) Flush(scope uct.FlushScope, comp *ucs.Completion) error {
	if ep.iface.limits.Dynamic {
		ep.signaled = ep.posted()
	}
	switch {
	case scope == uct.FlushRemote && ep.visible != ep.posted():
		if !ep.hasRoom() {
			return ucs.ErrNoResource
		}
		ep.readProbe()
	case ep.signaled != ep.posted():
		if !ep.hasRoom() {
			return ucs.ErrNoResource
		}
		ep.signalAll()
	case ep.retired == ep.posted() && ep.waiting.Len() == 0:
		ep.host.Finished(comp)
		return nil
	}
	if comp != nil {
		ep.track(comp)
	}
	return nil
}

// signalAll makes all that has been posted complete. It needs room.
func (ep *Endpoint) signalAll() {
	if ep.signaled == ep.posted() {
		return
	}
	if qp, ok := ep.qp.(NopQueuePair); ok {
		flags := ep.flags(true)
		ep.commit(flags, qp.Nop(flags))
	} else {
		ep.readProbe()
	}
}

// readProbe reads a word of the peer's. An acknowledged write may still be on
// its way across the peer's PCIe bus, but a read cannot pass it there.
func (ep *Endpoint) readProbe() {
	ep.fenced = ep.fenced || ep.fence == Ordered // nor may it pass one on the wire
	sink := ep.iface.sink
	if ep.iface.limits.Dynamic {
		sink = ep.qp.(DynamicQueuePair).Echo()
	}
	ep.read(ep.probe, append(ep.iface.gather[:0], sink))
	ep.visible = ep.posted()
}

package uct

import (
	"github.com/gouct/gouct/ucs"
)

// An InterfaceHost is an Interface as its driver sees it. But for Wake, it
// belongs to the worker's goroutine.
type InterfaceHost Interface

// Domain returns the interface's domain.
func (h *InterfaceHost) Domain() *Domain { return h.domain }

// Deliver runs the handler of an active message. Only Progress calls it, with
// an id below NumAmIDs.
func (h *InterfaceHost) Deliver(id AmID, data []byte) {
	h.received.Calls++
	h.received.Bytes += uint64(len(data))
	h.receivers[id](Message{data, (*Interface)(h)})
}

// Enough reports whether a handler has called Message.Enough since the last call.
// A driver that delivers in bursts may then end the burst.
func (h *InterfaceHost) Enough() bool {
	if !h.enough {
		return false
	}
	h.enough = false
	return true
}

// Watch makes the worker's sleep end while fd is readable.
func (h *InterfaceHost) Watch(fd int) error { return h.worker.poller.Add(fd) }

// Unwatch undoes Watch. It comes before fd is closed.
func (h *InterfaceHost) Unwatch(fd int) error { return h.worker.poller.Remove(fd) }

// Wake ends the worker's current or next sleep. Any goroutine may call it.
func (h *InterfaceHost) Wake() { h.worker.Wake() }

// NewTimer returns a stopped timer on the interface's worker.
func (h *InterfaceHost) NewTimer(fire func()) *Timer { return h.worker.NewTimer(fire) }

// An EndpointHost is an Endpoint as its driver sees it. It belongs to the
// worker's goroutine.
type EndpointHost Endpoint

func (ep *Endpoint) host() *EndpointHost { return (*EndpointHost)(ep) }

// Driver returns what the transport's NewEndpoint returned.
func (h *EndpointHost) Driver() EndpointDriver { return h.driver }

// Fail marks the endpoint failed. It runs no callback, so it may be called from
// anywhere. Soon after, uct calls the driver's Close with err, and then the
// user's handler. Only the first call counts.
func (h *EndpointHost) Fail(err error) { (*Endpoint)(h).stop(err, true) }

// Finished reports an operation that ended inside the call that posted it.
func (h *EndpointHost) Finished(comp *ucs.Completion) {
	if comp != nil && comp.Done != nil {
		h.iface.worker.endSoon(comp)
	}
}

// UseFastPath routes the hottest calls to fast, which may be a CopyPath.
func (h *EndpointHost) UseFastPath(fast FastPath) {
	h.shortcut = fast
	h.copier, _ = fast.(CopyPath)
	(*Endpoint)(h).route()
}

// General returns the fully checked path, which ends in the EndpointDriver.
func (h *EndpointHost) General() CopyPath { return (*general)(h) }

// Post sends one operation of a batch down the fully checked path.
func (h *EndpointHost) Post(op *BatchOp) error { return (*Endpoint)(h).postOne(op) }

// Count counts an operation that a FastPath accepted.
func (h *EndpointHost) Count(op Op, bytes int) {
	h.counters.Ops[op].Calls++
	h.counters.Ops[op].Bytes += uint64(bytes)
}

// CountAll is Count for many operations.
func (h *EndpointHost) CountAll(op Op, calls, bytes int) {
	h.counters.Ops[op].Calls += uint64(calls)
	h.counters.Ops[op].Bytes += uint64(bytes)
}

// Accepts reports whether key is an open one of this endpoint's peer.
func (h *EndpointHost) Accepts(key *RemoteKey) bool { return key != nil && key.peer == h.peer }

// CanPut reports whether key lets this endpoint write n bytes, at least one, at
// offset.
func (h *EndpointHost) CanPut(key *RemoteKey, offset uint64, n int) bool {
	return h.Accepts(key) && key.CanPut(offset, n)
}

// CanGet is CanPut for reading.
func (h *EndpointHost) CanGet(key *RemoteKey, offset uint64, n int) bool {
	return h.Accepts(key) && key.CanGet(offset, n)
}

// CanAtomic reports whether key lets this endpoint run an atomic on the word of
// size 4 or 8 at offset.
func (h *EndpointHost) CanAtomic(key *RemoteKey, offset uint64, size int) bool {
	return h.Accepts(key) && key.CanAtomic(offset, size)
}

// CanSend reports whether buf lies in region, an open one of this endpoint's
// domain.
func (h *EndpointHost) CanSend(buf []byte, region *Region) bool {
	return region != nil && region.open == h.domain && region.contains(buf)
}

// CanReceive is CanSend for a buffer that is to be written.
func (h *EndpointHost) CanReceive(buf []byte, region *Region) bool {
	return h.CanSend(buf, region) && region.access&ReadOnly == 0
}

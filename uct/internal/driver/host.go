package driver

import (
	"unsafe"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/seam"
)

// host makes the calls into uct that are off the data path.
var host = seam.Host.(interface {
	NewDomain(transport string, device uct.Device, d seam.Domain[uct.Region, uct.RemoteKey],
		open func(*uct.Interface, uct.InterfaceConfig) (seam.Interface[uct.Attributes], func(*uct.Endpoint) (Endpoint, error), error)) *uct.Domain

	Watch(iface *uct.Interface, fd int) error
	Unwatch(iface *uct.Interface, fd int) error
	DeliverEager(iface *uct.Interface, envelope uct.TagEnvelope, data []byte)
	DeliverRendezvous(iface *uct.Interface, envelope uct.TagEnvelope, r *uct.Rendezvous)
	EndTagReceive(r *uct.TagReceive)

	Command(ep *uct.Endpoint, command func())
	Config(ep *uct.Endpoint) uct.EndpointConfig
	Driver(ep *uct.Endpoint) Endpoint
	Fail(ep *uct.Endpoint, err error)
	EndSoon(ep *uct.Endpoint, comp *ucs.Completion)
	UseFastPath(ep *uct.Endpoint, fast FastPath)
	UseTags(ep *uct.Endpoint, sender TagSender)
	General(ep *uct.Endpoint) CopyPath
	Post(ep *uct.Endpoint, op *uct.BatchOp) error
	ReadKey(ep *uct.Endpoint, key *uct.RemoteKey, binding Binding, length int)
})

// An InterfaceHost is a uct.Interface as its driver sees it. But for Wake, it
// belongs to the worker's goroutine.
type InterfaceHost uct.Interface

func (h *InterfaceHost) public() *uct.Interface { return (*uct.Interface)(h) }

// Domain returns the interface's domain.
func (h *InterfaceHost) Domain() *uct.Domain { return h.public().Domain() }

// CountDrop counts a packet that has been received and thrown away.
func (h *InterfaceHost) CountDrop() { (*seam.InterfaceState)(unsafe.Pointer(h)).DroppedPackets.Add(1) }

// Deliver runs the handler of an active message. Only Progress calls it, with
// an id below uct.NumAmIDs.
func (h *InterfaceHost) Deliver(id uct.AmID, data []byte) {
	(*seam.InterfaceState)(unsafe.Pointer(h)).Received.Calls++
	(*seam.InterfaceState)(unsafe.Pointer(h)).Received.Bytes += uint64(len(data))
	(*seam.InterfaceState)(unsafe.Pointer(h)).Handlers[id](seam.Message{Data: data, Interface: (*seam.InterfaceState)(unsafe.Pointer(h))})
}

// Enough reports whether a handler has called Message.Enough since the last call.
// A driver that delivers in bursts may then end the burst.
func (h *InterfaceHost) Enough() bool {
	s := (*seam.InterfaceState)(unsafe.Pointer(h))
	if !s.Enough {
		return false
	}
	s.Enough = false
	return true
}

// Watch makes the worker's sleep end while fd is readable.
func (h *InterfaceHost) Watch(fd int) error { return host.Watch(h.public(), fd) }

// Unwatch undoes Watch. It comes before fd is closed.
func (h *InterfaceHost) Unwatch(fd int) error { return host.Unwatch(h.public(), fd) }

// Wake ends the worker's current or next sleep. Any goroutine may call it.
func (h *InterfaceHost) Wake() { h.public().Worker().Wake() }

// NewTimer returns a stopped timer on the interface's worker.
func (h *InterfaceHost) NewTimer(fire func()) *uct.Timer { return h.public().Worker().NewTimer(fire) }

// DeliverEager runs the handler of an unexpected eager message.
func (h *InterfaceHost) DeliverEager(envelope uct.TagEnvelope, data []byte) {
	host.DeliverEager(h.public(), envelope, data)
}

// DeliverRendezvous runs the handler of an unexpected rendezvous.
func (h *InterfaceHost) DeliverRendezvous(envelope uct.TagEnvelope, r *uct.Rendezvous) {
	host.DeliverRendezvous(h.public(), envelope, r)
}

// EndTagReceive hands a receive back.
func (h *InterfaceHost) EndTagReceive(r *uct.TagReceive) { host.EndTagReceive(r) }

// An EndpointHost is a uct.Endpoint as its driver sees it. It belongs to the
// worker's goroutine.
type EndpointHost uct.Endpoint

func (h *EndpointHost) public() *uct.Endpoint { return (*uct.Endpoint)(h) }

// Driver returns what the transport's NewEndpoint returned.
func (h *EndpointHost) Driver() Endpoint { return host.Driver(h.public()) }

// Config returns the endpoint's settings.
func (h *EndpointHost) Config() uct.EndpointConfig { return host.Config(h.public()) }

// Command runs a device command for the endpoint, and returns its error. Meanwhile another
// goroutine may use the worker, so the command must touch nothing that it shares with that.
func (h *EndpointHost) Command(command func() error) (err error) {
	host.Command(h.public(), func() { err = command() })
	return err
}

// Fail marks the endpoint failed. It runs no callback, so it may be called from
// anywhere. Soon after, uct calls the driver's Close with err, and then the
// user's handler. Only the first call counts.
func (h *EndpointHost) Fail(err error) { host.Fail(h.public(), err) }

// Finished reports an operation that ended inside the call that posted it.
func (h *EndpointHost) Finished(comp *ucs.Completion) {
	if comp != nil && comp.Done != nil {
		host.EndSoon((*uct.Endpoint)(h), comp)
	}
}

// UseFastPath routes the hottest calls to fast, which may be a CopyPath.
func (h *EndpointHost) UseFastPath(fast FastPath) { host.UseFastPath(h.public(), fast) }

// UseTags turns an endpoint's tagged sends on. Connect calls it if the peer has
// tag offload too.
func (h *EndpointHost) UseTags(sender TagSender) { host.UseTags(h.public(), sender) }

// General returns the fully checked path, which ends in the driver's Endpoint.
// A fast path keeps the result, since any call before its last costs it registers.
func (h *EndpointHost) General() CopyPath { return host.General(h.public()) }

// Post sends one operation of a batch down the fully checked path.
func (h *EndpointHost) Post(op *uct.BatchOp) error { return host.Post(h.public(), op) }

// ReadKey makes key read length bytes of the peer's memory.
func (h *EndpointHost) ReadKey(key *uct.RemoteKey, binding Binding, length int) {
	host.ReadKey(h.public(), key, binding, length)
}

// The rest is inlined into the fast paths. It converts its pointers in place,
// because each helper would take some of the inliner's budget from the caller.

// Count counts an operation that a FastPath accepted.
func (h *EndpointHost) Count(op uct.Op, bytes int) {
	(*seam.EndpointState)(unsafe.Pointer(h)).Ops[op].Calls++
	(*seam.EndpointState)(unsafe.Pointer(h)).Ops[op].Bytes += uint64(bytes)
}

// CountAll is Count for many operations.
func (h *EndpointHost) CountAll(op uct.Op, calls, bytes int) {
	(*seam.EndpointState)(unsafe.Pointer(h)).Ops[op].Calls += uint64(calls)
	(*seam.EndpointState)(unsafe.Pointer(h)).Ops[op].Bytes += uint64(bytes)
}

// Accepts reports whether key is an open one of this endpoint's peer.
func (h *EndpointHost) Accepts(key *uct.RemoteKey) bool {
	return (*seam.EndpointState)(unsafe.Pointer(h)).Accepts((*seam.KeyState)(unsafe.Pointer(key)))
}

// CanPut reports whether key lets this endpoint write n bytes, at least one, at
// offset.
func (h *EndpointHost) CanPut(key *uct.RemoteKey, offset uint64, n int) bool {
	k := (*seam.KeyState)(unsafe.Pointer(key))
	return (*seam.EndpointState)(unsafe.Pointer(h)).Accepts(k) && k.CanPut(offset, n)
}

// CanGet is CanPut for reading.
func (h *EndpointHost) CanGet(key *uct.RemoteKey, offset uint64, n int) bool {
	k := (*seam.KeyState)(unsafe.Pointer(key))
	return (*seam.EndpointState)(unsafe.Pointer(h)).Accepts(k) && k.CanGet(offset, n)
}

// CanAtomic reports whether key lets this endpoint run an atomic on the word of
// size 4 or 8 at offset.
func (h *EndpointHost) CanAtomic(key *uct.RemoteKey, offset uint64, size int) bool {
	k := (*seam.KeyState)(unsafe.Pointer(key))
	return (*seam.EndpointState)(unsafe.Pointer(h)).Accepts(k) && k.CanAtomic(offset, size)
}

// CanSend reports whether buf lies in region, an open one of this endpoint's
// domain.
func (h *EndpointHost) CanSend(buf []byte, region *uct.Region) bool {
	return (*seam.EndpointState)(unsafe.Pointer(h)).CanSend(buf, (*seam.RegionState)(unsafe.Pointer(region)))
}

// CanReceive is CanSend for a buffer that is to be written.
func (h *EndpointHost) CanReceive(buf []byte, region *uct.Region) bool {
	r := (*seam.RegionState)(unsafe.Pointer(region))
	return (*seam.EndpointState)(unsafe.Pointer(h)).CanSend(buf, r) && !r.ReadOnly
}

package uct

import (
	"unsafe"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// This file is uct's side of the seam to the drivers, which package seam
// describes.

type (
	domainDriver    = seam.Domain[Region, RemoteKey]
	interfaceDriver = seam.Interface[Attributes]
	endpointDriver  = seam.Endpoint[AmID, Packer, IOV, RemoteKey, Atomic, FlushScope]
	fastPath        = seam.FastPath[AmID, Region, RemoteKey, AtomicOp, BatchOp]
	copyPath        = seam.CopyPath[AmID, Region, RemoteKey, AtomicOp, BatchOp, Words, Packer]
	tagSender       = seam.TagSender[Packer, IOV, RendezvousID]
	tagReceiver     = seam.TagReceiver[TagReceive]

	// These two make the drivers of interfaces and endpoints.
	interfaceOpener = func(*Interface, InterfaceConfig) (interfaceDriver, endpointMaker, error)
	endpointMaker   = func(*Endpoint) (endpointDriver, error)
)

// The build fails unless each state comes first and has room for all ids and
// operations, and unless the two kinds of Message are alike.
var (
	_ [0]byte        = [unsafe.Offsetof(Interface{}.state) + unsafe.Offsetof(Endpoint{}.state)]byte{}
	_ [0]byte        = [unsafe.Offsetof(RemoteKey{}.state) + unsafe.Offsetof(Region{}.state)]byte{}
	_ [NumAmIDs]byte = [len(Interface{}.state.Handlers)]byte{}
	_ [0]byte        = [unsafe.Sizeof(Message{}) ^ unsafe.Sizeof(seam.Message{}) + unsafe.Offsetof(Message{}.Data)]byte{}
	_ [NumOps]byte   = [len(Endpoint{}.state.Ops)]byte{}
)

// shared returns the key's state, or nil for nil.
func (k *RemoteKey) shared() *seam.KeyState { return (*seam.KeyState)(unsafe.Pointer(k)) }

// shared returns the region's state, or nil for nil.
func (r *Region) shared() *seam.RegionState { return (*seam.RegionState)(unsafe.Pointer(r)) }

// shared returns the handler as drivers call it.
func (h Handler) shared() func(seam.Message) { return *(*func(seam.Message))(unsafe.Pointer(&h)) }

// host has the calls that drivers make. Package driver documents them.
type host struct{}

func init() { seam.Host = host{} }

func (host) NewDomain(transport string, device Device, driver domainDriver, open interfaceOpener) *Domain {
	return newDomain(transport, device, driver, open)
}

func (host) Watch(iface *Interface, fd int) error   { return iface.worker.poller.Add(fd) }
func (host) Unwatch(iface *Interface, fd int) error { return iface.worker.poller.Remove(fd) }

func (host) Command(ep *Endpoint, command func())       { ep.iface.worker.runCommand(command) }
func (host) Config(ep *Endpoint) EndpointConfig         { return ep.config }
func (host) Driver(ep *Endpoint) endpointDriver         { return ep.driver }
func (host) Fail(ep *Endpoint, err error)               { ep.stop(err, true) }
func (host) EndSoon(ep *Endpoint, comp *ucs.Completion) { ep.iface.worker.endSoon(comp) }
func (host) UseTags(ep *Endpoint, sender tagSender)     { ep.tags = sender }
func (host) General(ep *Endpoint) copyPath              { return (*general)(ep) }
func (host) Post(ep *Endpoint, op *BatchOp) error       { return ep.postOne(op) }

func (host) UseFastPath(ep *Endpoint, fast fastPath) {
	ep.shortcut = fast
	ep.copier, _ = fast.(copyPath)
	ep.route()
}

func (host) ReadKey(ep *Endpoint, key *RemoteKey, binding seam.Binding, length int) {
	peer, size := ep.state.Peer, uint64(length)
	*key = RemoteKey{
		state: seam.KeyState{Peer: peer, Readable: size, Binding: binding},
		owner: peer, size: size, access: RemoteRead, domain: ep.domain,
	}
}

func (host) DeliverEager(iface *Interface, envelope TagEnvelope, data []byte) {
	if iface.receivedTag(envelope, len(data), iface.unexpected.Eager != nil) {
		iface.unexpected.Eager(envelope, Message{Data: data, iface: iface})
	}
}

func (host) DeliverRendezvous(iface *Interface, envelope TagEnvelope, r *Rendezvous) {
	if iface.receivedTag(envelope, r.Length, iface.unexpected.Rendezvous != nil) {
		iface.unexpected.Rendezvous(envelope, r)
	}
}

func (host) EndTagReceive(r *TagReceive) {
	r.iface = nil
	r.Done(r)
}

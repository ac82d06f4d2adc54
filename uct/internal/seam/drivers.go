package seam

import (
	"io"

	"github.com/gouct/gouct/ucs"
)

// A Domain is a transport's side of a uct.Domain. uct makes one call to it,
// or to a Handle that it returned, at a time.
type Domain[Region, RemoteKey any] interface {
	// Register makes a region's pinned bytes usable with its access.
	Register(region *Region) (Registration, error)
	// UnpackKey parses the Registration.Packed of a peer, which it must not
	// trust or keep. key has its size and access already.
	UnpackKey(key *RemoteKey, packed []byte) (Binding, error)
	// Close is called last, when nothing else is open.
	Close() error
}

// A Card is a Domain whose device reaches regions by itself. Only its Register is given
// regions that are OnDemand or Implicit.
type Card[Region any] interface {
	// RegisterDMABuf is Register for a region whose bytes only name a part of a dma-buf.
	RegisterDMABuf(region *Region, buf DMABuf) (Registration, error)
}

// A Binder is a Domain that may have memory windows.
type Binder[Region any] interface {
	HasWindows() bool
	// Bind is Register for a region that is a window onto a part of parent.
	Bind(region, parent *Region) (Registration, error)
}

// A DMABuf is a place in a dma-buf.
type DMABuf struct {
	FD     int
	Offset uint64
}

// A SharedProtocol is a Domain that takes the addresses and keys of other
// transports too: of all that name the same protocol.
type SharedProtocol interface {
	Protocol() string
}

// A Port is a Domain on a network port whose addresses can change. Its methods may
// be called at any time, from any goroutine, even during Close.
type Port interface {
	// Check is uct.Domain.Check.
	Check() error
	// Resolve finds the way to the peer's interface. It may wait.
	Resolve(peer Peer) error
}

// An Allocator is a Domain that has better memory to offer than private
// anonymous pages.
type Allocator[Access any] interface {
	// Allocate returns zeroed, page-aligned memory, which uct passes to Register
	// in a Region whose Allocation is handle. Closing handle frees the memory.
	Allocate(size int, access Access) (memory []byte, handle io.Closer, err error)
}

// A Registration is a driver's record of a Region.
type Registration struct {
	// LocalKey names the region to the local device.
	LocalKey uint32
	// SwappedKey is LocalKey with its bytes reversed, for a device that takes it so.
	SwappedKey uint32
	// Shift is what to add to an address in the region to get the device's for it.
	Shift uint64
	// Packed is what a peer's UnpackKey gets.
	Packed []byte
	// Prefetch pages in a part of a region that is OnDemand or Implicit.
	Prefetch func(buf []byte, write bool) error
	// Handle, if set, is closed with the region. After that neither a peer nor
	// the device may touch the region's bytes.
	Handle io.Closer
}

// A Binding is a driver's record of a RemoteKey.
type Binding struct {
	// Base is the region's address, and Key its name, on the peer's device.
	Base uint64
	Key  uint32
	// SwappedKey is Key with its bytes reversed, for a device that takes it so.
	SwappedKey uint32
	// Digest is for a driver that must tell keys apart without a call.
	Digest uint64
	// Handle, if set, is closed with the key.
	Handle io.Closer
}

// An Interface is a transport's side of a uct.Interface.
//
// The user's callbacks run inside Progress and Endpoint.Close. They may
// create and connect endpoints and post operations, but uct never lets them
// enter Progress, Arm or either Close.
type Interface[Attributes any] interface {
	Attributes() Attributes
	// Address returns what a peer needs to reach this interface.
	Address() []byte
	// Reachable says, without sending anything, why peer cannot be reached.
	Reachable(peer Peer) error
	// Progress does a bounded amount of work without blocking, and returns how
	// much. It must return more than zero when an endpoint that answered
	// ucs.ErrNoResource may have resources again: only then is the pending
	// queue served.
	Progress() int
	// Arm returns false if Progress has work now. Otherwise it has arranged
	// that once Progress has work, a watched descriptor becomes readable, a
	// Timer fires or the worker is woken. It clears what woke the last sleep.
	Arm() bool
	// Close is called after all endpoints are closed.
	Close() error
}

// A Keeper is an Interface that can give a received buffer away. For
// other drivers, Message.Keep copies.
type Keeper interface {
	// Keep gives away the buffer of the message being delivered, or declines.
	// The buffer stays readable until Release, even after Close.
	Keep() (token int, ok bool)
	// Release takes the buffer back. It is not called after Close.
	Release(token int)
}

// A Peer is a parsed address. A driver must not trust or keep its slices.
type Peer struct {
	// Domain is the ID of the peer's Domain.
	Domain uint64
	// Interface and Endpoint are what the peer's drivers returned from Address.
	// Endpoint is empty in the address of an interface.
	Interface, Endpoint []byte
	// Connecting tells Reachable that Connect follows, and may be left to find out.
	Connecting bool
	// Announced tells Connect that this endpoint's address has been given out, so
	// that the peer may have connected already.
	Announced bool
}

// An Endpoint is a transport's side of a uct.Endpoint.
//
// Operations come only while the endpoint is connected and healthy, with their
// arguments checked against the Attributes, the key and the regions. Puts and
// gets are never empty, but for what a Packer returns; nor is an IOV. Payloads,
// headers, Packers and iov lists are on loan and may be on the caller's stack:
// a driver must never store them, not even briefly, or pass them to another
// goroutine. It may keep an IOV's buffer and region, dst, result and comp.
//
// An operation returns nil if it is accepted, and ucs.ErrNoResource, unwrapped,
// if it may be later. It runs no callback but its Packer. If it is accepted,
// the driver either calls comp.Begin now and comp.End from Progress or Close,
// or has finished it and calls EndpointHost.Finished. comp may be nil.
type Endpoint[AmID, Packer, IOV, RemoteKey, Atomic, FlushScope any] interface {
	// Address returns what the peer's endpoint needs, beyond the interface's
	// address. It is empty where endpoints connect to interfaces. It is asked for
	// again after Connect.
	Address() []byte
	// Connect does not wait for the peer. It is called once, after Reachable.
	Connect(peer Peer) error

	// AmShort sends header, little-endian, followed by payload.
	AmShort(id AmID, header uint64, payload []byte) error
	AmBcopy(id AmID, size int, pack Packer) (int, error)
	AmZcopy(id AmID, header []byte, iov []IOV, comp *ucs.Completion) error
	PutShort(data []byte, key *RemoteKey, offset uint64) error
	PutBcopy(size int, pack Packer, key *RemoteKey, offset uint64) (int, error)
	PutZcopy(iov []IOV, key *RemoteKey, offset uint64, comp *ucs.Completion) error
	GetBcopy(dst []byte, key *RemoteKey, offset uint64, comp *ucs.Completion) error
	GetZcopy(iov []IOV, key *RemoteKey, offset uint64, comp *ucs.Completion) error
	// Atomic stores the old value in result, in host order, unless that is nil.
	Atomic(a Atomic, key *RemoteKey, offset uint64, result []byte, comp *ucs.Completion) error

	// Fence cannot be refused: a driver that lacks resources remembers it.
	Fence()
	// Flush takes FlushLocal or FlushRemote. comp ends after the completions of
	// all earlier operations.
	Flush(scope FlushScope, comp *ucs.Completion) error
	// Probe checks on the peer without waiting for the keepalive interval.
	Probe()

	// Close stops all access to the buffers of unfinished operations, ends their
	// completions with reason, and releases everything, without waiting for the
	// peer. It is called once: on the user's Close or cancel, or after Fail.
	Close(reason error) error
}

// A Batcher is an Endpoint that gains from knowing that more follows.
// Operations between the two calls need not leave before EndBatch.
type Batcher interface {
	BeginBatch()
	EndBatch()
}

// A FastPath takes the hottest calls straight from the user, unchecked, and so
// saves a call frame. It handles only what EndpointHost's Can methods and its
// own limits allow, counts that with EndpointHost.Count, and hands all else to
// EndpointHost.General. uct routes calls to it only while the endpoint is
// healthy, untraced and has no queued requests.
type FastPath[AmID, Region, RemoteKey, AtomicOp, BatchOp any] interface {
	AmShort(id AmID, header uint64, payload []byte) error
	PutShort(data []byte, key *RemoteKey, offset uint64) error
	PutZcopy(buf []byte, region *Region, key *RemoteKey, offset uint64, comp *ucs.Completion) error
	GetZcopy(buf []byte, region *Region, key *RemoteKey, offset uint64, comp *ucs.Completion) error
	AtomicPost64(op AtomicOp, value uint64, key *RemoteKey, offset uint64) error
	AtomicFetch64(op AtomicOp, value uint64, key *RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error
	PostBatch(ops []BatchOp) (int, error)
}

// A CopyPath is a FastPath that takes these calls too, on the same terms. It is for
// transports whose CPU does all the work, so that a frame shows in any call.
type CopyPath[AmID, Region, RemoteKey, AtomicOp, BatchOp, Words, Packer any] interface {
	FastPath[AmID, Region, RemoteKey, AtomicOp, BatchOp]
	AmShort2(id AmID, header Words, payload []byte) error
	AmBcopy(id AmID, size int, pack Packer) (int, error)
	GetBcopy(dst []byte, key *RemoteKey, offset uint64, comp *ucs.Completion) error
	// Atomic32 and Atomic64 fetch unless result is nil, as it never is for a swap.
	Atomic32(op AtomicOp, value, compare uint32, key *RemoteKey, offset uint64, result *uint32, comp *ucs.Completion) error
	Atomic64(op AtomicOp, value, compare uint64, key *RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error
}

// A TagReceiver is an Interface that has tag offload if its Attributes say so.
type TagReceiver[TagReceive any] interface {
	// PostTagReceive returns a number for CancelTagReceive, or ErrTagListFull.
	// The driver fills r.Result and calls InterfaceHost.EndTagReceive, from
	// Progress or Close.
	PostTagReceive(r *TagReceive) (entry int, err error)
	CancelTagReceive(entry int, force bool)
}

// A TagSender sends tagged messages, under the rules of an Endpoint.
type TagSender[Packer, IOV, RendezvousID any] interface {
	TagShort(tag uint64, data []byte) error
	TagBcopy(tag, imm uint64, size int, pack Packer) (int, error)
	TagZcopy(tag, imm uint64, iov []IOV, comp *ucs.Completion) error
	TagRendezvous(tag uint64, header []byte, data IOV, comp *ucs.Completion) (RendezvousID, error)
	CancelRendezvous(id RendezvousID)
	TagRendezvousRequest(tag uint64, header []byte) error
}

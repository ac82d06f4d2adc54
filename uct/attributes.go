package uct

import (
	"fmt"
	"time"
)

// A Transport is one way of moving data, such as rc_mlx5 or tcp. Each transport's package
// has a struct that implements this interface and holds its settings. That struct's zero
// value has the defaults.
type Transport interface {
	// Name returns the transport's name, as uct_perf's -x takes it.
	Name() string
	// Capabilities says what kind of transport this is, without opening it.
	Capabilities() Capabilities
	// Devices lists the devices that Open may take, unusable ones too.
	Devices() ([]Device, error)
	// Open opens the named device, or the best usable one if the name is empty.
	Open(device string) (*Domain, error)
}

// Capabilities are what a transport declares about itself. Use them, and not
// its name or type, to tell transports apart: they survive being wrapped.
type Capabilities struct {
	Medium Medium
	// ChangesHost says that opening the transport changes the machine's
	// configuration while it is open, so a program should not do so unasked.
	ChangesHost bool
	// Directory and AnyUser are the settings of a SharedMemory transport: where
	// its sockets are, and whether it admits processes of other users.
	Directory string
	AnyUser   bool
}

// A Medium is what carries a transport's data.
type Medium uint8

// The media.
const (
	// Fabric is a network device that the process drives itself, as with RDMA
	// and AF_XDP. A peer that closes is noticed only when something is sent to it.
	Fabric Medium = iota
	// Sockets are the kernel's TCP sockets.
	Sockets
	// SharedMemory connects the processes of one host. Peers map the memory that
	// the transport allocates.
	SharedMemory
	// InProcess connects the workers of one process.
	InProcess
)

// Attributes are what an interface can do.
type Attributes struct {
	Am, Put, Get Limits
	// MaxAmHeader limits the header of AmZcopy, which also counts towards
	// Am.MaxZcopy.
	MaxAmHeader int
	// SendQueue is how many zcopy operations an endpoint can have under way, or zero if
	// that is not fixed.
	SendQueue int
	// Atomic32 and Atomic64 are the atomic operations of each size.
	Atomic32, Atomic64 AtomicSet
	// Tag is zero unless the device matches tags.
	Tag TagLimits
	// CPUAtomics says that atomics are atomic with respect to the peer's own sync/atomic
	// operations on that memory, and not just with respect to each other.
	CPUAtomics bool
	// ConnectToInterface says that an endpoint can connect to an interface's
	// address, with no endpoint on the other side.
	ConnectToInterface bool
	// NeedsTargetProgress says that puts, gets, atomics and flushes may complete only while
	// the peer is calling Progress too.
	NeedsTargetProgress bool
	// SharedTarget says that the device serves puts, gets and atomics for the whole
	// interface. So closing an endpoint does not stop those of its peer; closing the
	// region does. See EndpointConfig.OwnTarget.
	SharedTarget bool
	// PeerTimeout is the longest that a silent peer goes unnoticed, or zero if
	// keepalive is off or there is no peer to lose.
	PeerTimeout time.Duration
}

// Limits are the most bytes that each form of an operation takes. Zero means
// that the interface lacks the form. Am.MaxShort includes the 8-byte header.
type Limits struct {
	MaxShort, MaxBcopy, MaxZcopy int
	// MaxIOV is the most buffers in one zcopy operation.
	MaxIOV int
}

// An Op is a kind of operation.
type Op uint8

// The kinds of operation.
const (
	OpAmShort Op = iota
	OpAmBcopy
	OpAmZcopy
	OpPutShort
	OpPutBcopy
	OpPutZcopy
	OpGetBcopy
	OpGetZcopy
	OpAtomicPost
	OpAtomicFetch
	OpFence
	OpFlush
	OpTag
	NumOps
)

var opNames = [NumOps]string{
	"am_short", "am_bcopy", "am_zcopy", "put_short", "put_bcopy", "put_zcopy",
	"get_bcopy", "get_zcopy", "atomic_post", "atomic_fetch", "fence", "flush", "tag",
}

func (op Op) String() string {
	if op >= NumOps {
		return fmt.Sprintf("op(%d)", uint8(op))
	}
	return opNames[op]
}

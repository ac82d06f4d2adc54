package devx

import "os"

// Driver is what lies under a [Device]: one DEVX context of the kernel's
// mlx5_ib, or of a software model. It is safe for concurrent use.
//
// Commands travel in the firmware's own format. When the firmware refuses one,
// the method returns EREMOTEIO and leaves the status and syndrome in out. As in
// the kernel, the driver sets a command's uid and its umem_valid bits itself.
type Driver interface {
	// Command runs a command that names no object, such as QUERY_HCA_CAP.
	Command(in, out []byte) error
	// Create runs a command that makes an object.
	Create(in, out []byte) (Handle, error)
	// Modify runs a command that changes the object h.
	Modify(h Handle, in, out []byte) error
	// Query runs a command that reads the object h.
	Query(h Handle, in, out []byte) error
	// Destroy frees whatever a method of this interface returned h for, and
	// unmaps its pages. It fails while another object depends on it.
	Destroy(h Handle) error

	// AllocPD makes a protection domain and returns its number.
	AllocPD() (h Handle, pdn uint32, err error)
	// AllocUAR makes a page of doorbell registers and maps it.
	AllocUAR(kind UARKind) (h Handle, id uint32, page []byte, err error)
	// RegisterUMEM locks whole pages so that queues and doorbell records can
	// name them by id and an offset, which for a queue is a multiple of 4 KiB.
	// The device may write to them.
	RegisterUMEM(pages []byte) (h Handle, id uint32, err error)
	// RegisterMemory locks b, which must not move, and makes a memory key for
	// exactly its bytes, under which they start at addr. That has the same offset
	// in its page as b. The kernel makes this key rather than a command, because
	// it supports no keys over a UMEM.
	RegisterMemory(pd Handle, b []byte, addr uint64, access Access) (h Handle, key uint32, err error)
	// AllocDeviceMemory maps size bytes of the device's own memory, a multiple
	// of 64, and makes a key for local access in which they start at address 0.
	AllocDeviceMemory(pd Handle, size int) (h Handle, key uint32, mapped []byte, err error)

	// EQN returns the number of the event queue behind a completion vector,
	// taken modulo the number of vectors.
	EQN(vector int) (uint32, error)
	// OpenEvents makes an event channel: a non-blocking file, which the caller
	// closes. A read of 8 bytes returns one subscription's cookie in host byte
	// order. Unread events of one subscription may merge.
	OpenEvents() (*os.File, error)
	// Subscribe sends cookie to a channel whenever the event occurs on h, or on
	// the device if h is [NoHandle], until h is destroyed.
	Subscribe(channel *os.File, h Handle, event EventType, cookie uint64) error

	// Port describes a port, counting from 1.
	Port(num int) (PortAttr, error)
	// ResolveMAC finds the next hop of a RoCE path.
	ResolveMAC(pd Handle, route Route) ([6]byte, error)

	// Close destroys all that remains.
	Close() error
}

// AgedDriver is a Driver whose queue counters start at some value other than 0. A real
// card's always start at 0. The model starts them just below their maximum, to test
// wraparound.
type AgedDriver interface {
	StartCounters() (cq uint32, wq uint16)
}

// PagingDriver is a [Driver] that has on-demand paging. Its RegisterMemory takes
// [OnDemand], and with that a nil slice at address 0 for the whole address space.
type PagingDriver interface {
	// Prefetch pages in the n bytes at addr under a key, and waits for that.
	Prefetch(pd Handle, key uint32, addr uint64, n int, write bool) error
}

// DMABufDriver is a [Driver] that takes dma-bufs.
type DMABufDriver interface {
	// RegisterDMABuf is RegisterMemory for size bytes at offset in a dma-buf.
	RegisterDMABuf(pd Handle, fd int, offset, size, addr uint64, access Access) (h Handle, key uint32, err error)
}

// Handle names an object to the [Driver] that made it.
type Handle uint64

// NoHandle is never an object's handle.
const NoHandle Handle = 0

// UARKind is how a page of doorbell registers is mapped.
type UARKind uint8

const (
	// BlueFlame pages are write-combining, so a whole WQE can be the doorbell.
	BlueFlame UARKind = iota
	// NonCached pages take 8-byte doorbells only.
	NonCached
)

// Access is what a memory key allows besides local reads. The values are those
// of verbs.
type Access uint32

// Remote writes and atomics need LocalWrite too.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	// OnDemand locks no pages: the device has them paged in when it needs them.
	// It needs [Caps.OnDemand].
	OnDemand Access = 1 << 6
	// RelaxedOrdering lets the device reorder its writes to the memory.
	RelaxedOrdering Access = 1 << 20
)

// EventType is the firmware's number for a kind of event.
type EventType uint16

// The events that a channel can subscribe to, and the objects that raise them.
const (
	EventCompletion       EventType = 0x00 // an armed CQ has a new entry
	EventCQError          EventType = 0x04 // a CQ overran
	EventQPFatal          EventType = 0x05 // a QP failed with no CQE to say so
	EventPortChange       EventType = 0x09 // the device: a port's state or addresses changed
	EventQPInvalidRequest EventType = 0x10 // a peer sent a QP a malformed request
	EventQPAccessError    EventType = 0x11 // a peer used a wrong key or range on a QP
	EventLastWQE          EventType = 0x13 // a failed QP takes no more from its shared queue
)

package seam

import (
	"io"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
)

// Each state is the first field of the uct type that it belongs to, so that a
// driver reaches it with no call and no load.

// A Tally is a uct.Tally.
type Tally struct{ Calls, Bytes uint64 }

// Add counts one operation.
func (t *Tally) Add(bytes int) {
	t.Calls++
	t.Bytes += uint64(bytes)
}

// A Message is laid out as a uct.Message.
type Message struct {
	Data      []byte
	Interface *InterfaceState
}

// InterfaceState is the start of a uct.Interface.
type InterfaceState struct {
	Received Tally
	// Enough says that a handler has asked for the burst to end.
	Enough bool
	// Handlers has one for each active message id, and none is nil.
	Handlers [32]func(Message)
	// DroppedPackets is read by any goroutine.
	DroppedPackets atomic.Uint64
}

// EndpointState is the start of a uct.Endpoint.
type EndpointState struct {
	// Peer is the ID of the peer's domain, or zero before Connect. Domain is the
	// ID of the endpoint's own.
	Peer, Domain uint64
	// Ops has a tally for each uct.Op.
	Ops [13]Tally
}

// Accepts reports whether key is an open one of this endpoint's peer.
func (s *EndpointState) Accepts(key *KeyState) bool { return key != nil && key.Peer == s.Peer }

// CanSend reports whether buf lies in region, an open one of this endpoint's
// domain.
func (s *EndpointState) CanSend(buf []byte, region *RegionState) bool {
	return region != nil && region.Domain == s.Domain && region.Contains(buf)
}

// KeyState is the start of a uct.RemoteKey. Its checks refuse everything once
// the key is closed.
type KeyState struct {
	// Peer is the ID of the domain that packed the key, or zero once it is closed.
	Peer uint64
	// Each of these is the region's size if the access is allowed, else zero, so
	// that one comparison checks both range and permission.
	Readable, Writable, Atomic uint64
	// Skew is the region's address modulo 8.
	Skew uint64
	// Binding is what the driver's UnpackKey returned.
	Binding Binding
}

// CanPut reports whether the key allows writing n bytes, at least one, at offset.
func (k *KeyState) CanPut(offset uint64, n int) bool {
	return int64(offset) >= 0 && offset+uint64(n) <= k.Writable
}

// CanGet is CanPut for reading.
func (k *KeyState) CanGet(offset uint64, n int) bool {
	return int64(offset) >= 0 && offset+uint64(n) <= k.Readable
}

// CanAtomic reports whether the key allows an atomic on the word of size 4 or 8 at offset.
func (k *KeyState) CanAtomic(offset uint64, size int) bool {
	return int64(offset) >= 0 && offset+uint64(size) <= k.Atomic && (k.Skew+offset)&uint64(size-1) == 0
}

// RegionState is the start of a uct.Region.
type RegionState struct {
	// Domain is the ID of the region's domain, or zero once the region is closed.
	Domain uint64
	// Start and End are the addresses of its bytes.
	Start, End uint64
	ReadOnly   bool
	// Registration is what the driver's Register returned.
	Registration Registration
	// Allocation is the handle of memory that came from Allocate, or nil.
	Allocation io.Closer
	// Users counts the calls of Retain that still hold, and is negative once the
	// region is closed.
	Users atomic.Int64
}

// Contains reports whether buf lies in the region.
func (r *RegionState) Contains(buf []byte) bool {
	return mem.Addr(buf) >= r.Start && mem.Addr(buf)+uint64(len(buf)) <= r.End
}

// Retain keeps the region open until Release, and returns false if it is closed
// already. A driver that touches the bytes with the CPU after a call has
// returned holds it meanwhile. Any goroutine may call it.
func (r *RegionState) Retain() bool {
	if r.Users.Add(1) > 0 {
		return true
	}
	r.Release()
	return false
}

// Release undoes a Retain that returned true.
func (r *RegionState) Release() { r.Users.Add(-1) }

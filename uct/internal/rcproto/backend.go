package rcproto

import (
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rdmaport"
)

// A Device is a back end's side of an Interface: a send CQ of rc.Config.SendCQ
// entries, a shared receive queue for rc.Config.ReceiveBuffers, and its CQ.
type Device interface {
	Limits() Limits
	// Port returns the port that the queue pairs use.
	Port() *rdmaport.Port
	// Register registers Go memory until Close, for local reads and writes at its
	// own addresses.
	Register(buf []byte) (key uint32, err error)
	// Expose registers Go memory until Close, for peers to read.
	Expose(buf []byte) (Remote, error)
	// NewQueuePair makes a queue pair on ep.Local.
	NewQueuePair(ep *Endpoint) (QueuePair, error)
	// PostReceives posts the buffers with the given numbers, which
	// Interface.ReceiveBuffer locates.
	PostReceives(iface *Interface, buffers []int)
	// Poll reports a bounded number of completions from each CQ, through
	// Endpoint.Retire, Endpoint.Fail, Interface.Unused, Interface.Arrived and
	// Interface.Deliver, and returns how many. Their CQ entries are free when it returns.
	Poll(iface *Interface) int
	// Arm is driver.Interface.Arm for both CQs.
	Arm() bool
	Close() error
}

// A Mortal is a Device that can stop without a completion to say so.
type Mortal interface {
	// Fault returns why the device has stopped, or nil. It is called at each
	// keepalive, and when Arm has returned false.
	Fault() error
}

// A Recycler is a Device whose Poll calls Interface.Deliver. It has posted the message's
// buffer again by then, but does not tell the hardware until Poll returns.
type Recycler interface {
	// Withdraw takes that buffer back, for a handler that keeps its message.
	Withdraw() (buffer int)
}

// A Stager is a Device with memory of its own, from which it sends faster than
// from the host's.
type Stager interface {
	// Stage copies head and payload, at most Limits.MaxStaged bytes, to device
	// memory, unless that is in use.
	Stage(head, payload []byte) (Segment, bool)
	// Unstage frees what Stage returned.
	Unstage()
}

// Limits are what a Device can do.
type Limits struct {
	// MaxUnits is the most units that one post takes, at most 4.
	MaxUnits int
	// MaxInlineSend and MaxInlineWrite limit the inline bytes of one post.
	MaxInlineSend, MaxInlineWrite int
	// MaxInlineHeader limits the inline bytes of a send that gathers too. If it
	// is zero, rc gathers the header from a buffer of its own.
	MaxInlineHeader int
	// MaxStaged is zero unless the Device is a Stager.
	MaxStaged int
	// MaxSendGather limits the segments of a send, and MaxGather those of a
	// write or a read.
	MaxSendGather, MaxGather int
	// MaxTags is zero unless the Device is a TagDevice.
	MaxTags int
	// PacketSize, if not zero, is the size of a TagDevice's receive buffers, each of which
	// takes one packet of a message.
	PacketSize int
	// MaxTransfer limits the bytes of a write or a read.
	MaxTransfer        int
	Atomic32, Atomic64 uct.AtomicSet
	// BigEndian32 and BigEndian64 say that fetched values arrive big-endian.
	BigEndian32, BigEndian64 bool
	// Reorders says that a request may overtake an earlier write, unless it is
	// Ordered.
	Reorders bool
	// CanReorder says the same of the queue pairs that allow adaptive routing.
	CanReorder bool
	// RelaxedKeys says that peers' writes reach this host's memory in any order,
	// unless a read comes between them.
	RelaxedKeys bool
	// PostsDelayRetries says that each post restarts the timer after which the
	// device resends, so that steady posting hides a dead peer. It rules a fast
	// path out.
	PostsDelayRetries bool
	// NoFence says that the Fence flag must not be used, so that rc itself holds
	// posts back. Such a back end cannot have a fast path.
	NoFence bool
	// LoneFetch says that a fetching atomic must not follow work of another kind
	// until that has completed. It too rules a fast path out.
	LoneFetch bool
	// Dynamic says that the queue pairs are DynamicQueuePairs.
	Dynamic bool
}

// A QueuePair is a back end's side of an Endpoint. It is also either a
// ConnectedQueuePair or a DynamicQueuePair.
//
// The posting methods are called only when Limits.MaxUnits are free. They
// return the units taken, and keep none of their slices. One that cannot post
// calls Endpoint.Fail.
type QueuePair interface {
	Number() uint32

	// Send sends head and inline, which it copies, followed by gather.
	Send(flags Flags, head, inline []byte, gather []Segment) int
	// Write writes either inline, which it copies, or gather.
	Write(flags Flags, to Remote, inline []byte, gather []Segment) int
	Read(flags Flags, from Remote, scatter []Segment) int
	Atomic(flags Flags, at Remote, a uct.Atomic, reply Segment) int
	// Ring makes the device run the one post, or the batch, since the last Ring.
	Ring(batch bool)

	// Stop moves the queue pair to the error state, and waits briefly until it
	// takes no more from the shared receive queue.
	Stop() error
	// Close destroys the queue pair. After it, nothing touches the buffers of
	// its work and no new CQE names it; Poll still reports, with no endpoint,
	// the receives that do.
	Close() error
}

// A ConnectedQueuePair is a queue pair of the device's that talks to one other.
type ConnectedQueuePair interface {
	Connect(peer Peer) error
	// Hold says that posts must not reach the device until Hold(false) and the Ring
	// that follows it. A fast path must be off meanwhile.
	Hold(hold bool)
}

// A NopQueuePair is a QueuePair that can post work that only completes. On any
// other, rc reads a word of the peer's instead. An empty write would not do:
// after one, Soft-RoCE refuses an earlier read that has to be resent.
type NopQueuePair interface {
	Nop(flags Flags) int
}

// Flags modify a post.
type Flags uint8

// The flags. Their values are mlx5's, which spares its fast path a translation.
const (
	// Signal asks for a completion.
	Signal Flags = 1 << 3
	// Fence holds the post back until earlier reads and atomics have completed.
	Fence Flags = 4 << 5
	// Ordered, in place of Fence, holds it back until all earlier work has completed.
	Ordered Flags = 3 << 5
)

// A Segment is a piece of local registered memory, never empty.
type Segment struct {
	Addr   uint64
	Length uint32
	Key    uint32
}

// A Remote is a place in a peer's memory.
type Remote struct {
	Addr uint64
	Key  uint32
}

// remoteAt returns the place at offset in a key's region.
func remoteAt(key *uct.RemoteKey, offset uint64) Remote {
	b := &driver.KeyOf(key).Binding
	return Remote{b.Base + offset, b.Key}
}

// A Peer is the other end of a connection.
type Peer struct {
	QPN uint32
	// SendPSN numbers this end's first packet, and RecvPSN the peer's.
	SendPSN, RecvPSN uint32
	Path             ibpath.Path
}

// A Table finds a back end's queue pair by its 24-bit number, without hashing.
// The zero value is empty.
type Table[Q any] struct{ pages []*[tablePage]*Q }

const tablePage = 1 << 10

// Get returns the queue pair with that number, or nil.
func (t *Table[Q]) Get(qpn uint32) *Q {
	if pages, page := t.pages, uint(qpn/tablePage); page < uint(len(pages)) && pages[page] != nil {
		return pages[page][qpn%tablePage]
	}
	return nil
}

// Set adds a queue pair, or with nil removes one.
func (t *Table[Q]) Set(qpn uint32, q *Q) {
	page := int(qpn / tablePage)
	if page >= len(t.pages) {
		t.pages = append(t.pages, make([]*[tablePage]*Q, page+1-len(t.pages))...)
	}
	if t.pages[page] == nil {
		t.pages[page] = new([tablePage]*Q)
	}
	t.pages[page][qpn%tablePage] = q
}

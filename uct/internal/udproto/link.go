package udproto

import (
	"time"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct/internal/rdmaport"
)

// QKey is the queue key of every link.
const QKey = 0x676f7563

// A Backend is an open device.
type Backend interface {
	// OpenLink opens a link that sleeps through waiter.
	OpenLink(role Role, waiter Waiter) (Link, error)
	// Close is called when all links are closed.
	Close() error
}

// An OnPort is a Backend on an RDMA port.
type OnPort interface {
	Port() *rdmaport.Port
}

// A Role says what a link is for.
type Role uint8

// The roles of a link.
const (
	// RoleData carries an interface's traffic.
	RoleData Role = iota
	// RoleSentry carries a few packets of at most MaxSentryPacket bytes.
	RoleSentry
)

// MaxSentryPacket is the longest packet to or from a link of RoleSentry.
const MaxSentryPacket = 96

// DrainPatience bounds a wait, while closing, for the last packets to leave.
const DrainPatience = 100 * time.Millisecond

// A Waiter is what a link's owner sleeps in. Only Wake may be called from other
// goroutines.
type Waiter interface {
	// Watch makes the sleep end while fd is readable, until Unwatch.
	Watch(fd int) error
	Unwatch(fd int) error
	// Wake ends the current or next sleep.
	Wake()
}

// A Link is an unreliable datagram queue pair. It may lose, repeat and reorder
// packets, but not change them. It and its routes belong to one goroutine at a
// time.
type Link interface {
	// Address returns the link's port, with the MTU, and its queue pair number.
	Address() (port ibpath.Address, qpn uint32)
	// Route returns the way to a port.
	Route(to ibpath.Address) (Route, error)
	// Ring starts what Route.Send has queued.
	Ring()
	// Receive returns some of the packets that have arrived, without waiting.
	// They are valid until the next Receive or Arm. After an error the link is useless.
	Receive() ([][]byte, error)
	// Arm returns false if Receive may have packets now. Otherwise the Waiter
	// wakes when it does.
	Arm() bool
	// Close is called when all routes are closed. It lets queued packets leave.
	Close() error
}

// A Route leads from a link to one port.
type Route interface {
	// Send queues a copy of packet for a queue pair of that port. It returns
	// false if the link has no room now; a later Receive may find some.
	Send(qpn uint32, packet []byte) bool
	// Refresh says that packets are going unanswered, so that the way to the
	// port may have changed.
	Refresh()
	// Close releases the route. Queued packets still leave.
	Close()
}

// A Wide is a Link or a Route whose packets are not bound to InfiniBand's MTUs. A
// session's packets are as long as both links and the route allow.
type Wide interface {
	// MaxPacket is at least the port's MTU, and at most 4096.
	MaxPacket() int
}

// A Holder is a Route on which a packet costs so much that it pays to wait for
// more messages to put in it.
type Holder interface {
	// Hold is Send, but the packet may wait until the next Send, Receive or Arm,
	// or else for about a millisecond.
	Hold(qpn uint32, packet []byte) bool
	// Extend appends to the packet of the route's last Hold, and returns false if
	// that has left.
	Extend(more []byte) bool
}

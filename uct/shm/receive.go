//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/uct"
)

// burst is the most frames that one Progress takes from one channel.
const burst = 256

// progress is Progress for an active channel that is busy or has a frame.
func (c *channel) progress() (events int) {
	if c.in.streaming {
		events = c.receiveStream()
	} else {
		events = c.receiveSingle()
	}
	if c.blocked && c.tx.readerMoved() {
		c.blocked = false
		events++
	}
	linkBusy := c.link.Busy()
	if linkBusy && !c.blocked && !c.broken {
		events += c.link.Progress()
		c.heedRefusal()
	}
	c.busy = c.in.streaming || c.blocked || linkBusy
	c.used = c.used || events > 0
	return events
}

// hasWork reports whether progress would do anything.
func (c *channel) hasWork() bool {
	switch {
	case c.broken:
		return false
	case c.rx.peek() != 0:
		return true
	case c.blocked:
		return c.tx.readerMoved()
	}
	return c.link.Busy()
}

// receive handles frames until it has had so many, or so many bytes.
func (c *channel) receive(frames int, bytes uint64) (n int) {
	for start := c.rx.position(); n < frames && c.rx.position()-start < bytes && !c.broken; {
		h := c.rx.peek()
		if h == 0 {
			break
		}
		n++
		raceReceived()
		if h.validAt(c.rx.offset) && h.kind() < c.messageKinds {
			c.iface.host.Deliver(uct.AmID(h.kind()), c.rx.take(h))
		} else {
			c.receiveOther(h)
		}
		if c.rx.position()-c.roomMark >= roomStep {
			c.offerRoom()
		}
		if c.iface.host.Enough() {
			break
		}
	}
	if n > 0 {
		c.iface.batches++
		c.rx.release()
	}
	return n
}

func (c *channel) receiveOther(h header) {
	switch kind := h.kind(); {
	case !h.validAt(c.rx.offset) || kind > kindLink || kind < kindLink && c.connection.side == dialer:
		c.fail(violation("the corrupt header %#x at offset %d of the shared ring", uint64(h), c.rx.offset))
	case kind == kindLink:
		if err := c.link.Receive(c.rx.take(h)); err != nil {
			c.fail(err)
		}
		c.heedRefusal()
	default: // a message behind an access that was refused
		c.rx.take(h)
	}
}

func (c *channel) heedRefusal() {
	if c.link.Refused() {
		c.messageKinds = 0
	}
}

func (c *channel) offerRoom() {
	c.roomMark = c.rx.position()
	c.rx.release()
	if fullBarrier(); atomic.LoadUint64(c.peerParked)&wantsRoom != 0 {
		c.ringPeer()
	}
}

// drain takes all that a peer that has gone can have left.
func (c *channel) drain() {
	for start := c.rx.position(); c.rx.position()-start < ringSize && c.receive(burst, ringSize) > 0; {
		continue
	}
}

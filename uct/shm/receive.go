//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/uct"
)

// progress is Progress for a channel that is busy.
func (c *channel) progress() (events int) {
	if c.batchDue() && !c.nextBatch() {
		// Waiting counts as work, so that a loop which runs until there is none misses no frame.
		events = 1
	} else if h := c.rx.peek(); h != 0 && !c.broken {
		events = c.receive(h)
	} else {
		c.in.streak = 0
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
	c.busy = c.batchDue() || c.blocked || linkBusy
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

// receive handles the frame at the cursor, and the rest of its batch. With none, it
// returns at once, so that an answer can leave.
func (c *channel) receive(h header) (n int) {
	start := c.rx.offset
	for {
		raceReceived()
		if n++; h.kind() < c.messageKinds && h.validAt(c.rx.offset) {
			c.receiver.Deliver(uct.AmID(h.kind()%uct.NumAmIDs), c.rx.span(c.rx.take(h), h.length()))
		} else {
			c.receiveOther(h)
		}
		enough := c.receiver.Enough()
		if !c.rx.inBatch() {
			if c.in.streak++; c.in.streak >= minStreak {
				c.busy = true
			}
			break
		}
		if enough {
			break
		}
		if h = c.rx.peek(); h == 0 {
			c.rx.batchEnd = 0
			break
		}
	}
	c.used = true
	c.iface.frames += uint64(n)
	if c.rx.release(); start^c.rx.offset >= roomStep {
		c.offerRoom()
	}
	return n
}

func (c *channel) receiveOther(h header) {
	switch kind := h.kind(); {
	case c.broken || !h.validAt(c.rx.offset) || kind > kindLink || kind < kindLink && c.connection.side == dialer:
		c.rx.batchEnd = 0
		c.fail(violation("the corrupt header %#x at offset %d of the shared ring", uint64(h), c.rx.offset))
	case kind == kindLink:
		if err := c.link.Receive(c.rx.span(c.rx.take(h), h.length())); err != nil {
			c.fail(err)
		}
		c.heedRefusal()
		c.busy = c.busy || c.link.Busy()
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
	if fullBarrier(); atomic.LoadUint64(c.peerParked)&wantsRoom != 0 {
		c.ringPeer()
	}
}

// drain takes all that a peer that has gone can have left.
func (c *channel) drain() {
	for start := c.rx.position(); c.rx.position()-start < ringSize && !c.broken; {
		h := c.rx.peek()
		if h == 0 {
			return
		}
		c.receive(h)
	}
}

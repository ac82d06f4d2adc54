//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/prefetch"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
)

// progress is Progress for a channel that is busy.
func (c *channel) progress() (events int) {
	if !c.broken {
		events = c.poll()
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
	c.busy = c.blocked || linkBusy
	c.used = c.used || events > 0
	return events
}

// hasWork reports whether progress would do anything.
func (c *channel) hasWork() bool {
	switch {
	case c.broken:
		return false
	case c.rx.hasFrame():
		return true
	case c.blocked:
		return c.tx.readerMoved()
	}
	return c.link.Busy()
}

// poll handles what has arrived.
func (c *channel) poll() int {
	if c.received.behind() && !c.inBatch() && !c.nextBatch() {
		return 1 // so that a loop which runs until there is no work misses no frame
	}
	h, ok := c.rx.peek()
	if !ok {
		c.received.streak, c.received.batchEnd = 0, c.rx.position
		return 0
	}
	return c.receive(h)
}

// receive handles the frame at the cursor, and the rest of its batch. With none, it
// returns at once, so that an answer can leave.
func (c *channel) receive(h header) (n int) {
	start := c.rx.position
	c.received.frameSize = h.size()
	for more := true; more; h, more = c.rx.peek() {
		raceReceived()
		n++
		if h.kind() < c.messageKinds && h.length() <= maxMessage {
			c.receiver.Deliver(uct.AmID(h.kind()%uct.NumAmIDs), c.rx.take(h))
		} else if !c.receiveOther(h) {
			break
		}
		if c.receiver.Enough() || !c.inBatch() {
			break
		}
	}
	c.used = true
	c.received.streak++
	c.iface.frames += uint64(n)
	c.rx.release()
	if start^c.rx.position >= roomStep {
		c.offerRoom()
	}
	return n
}

// receiveOther handles a frame that goes to no handler, and reports whether to go on.
func (c *channel) receiveOther(h header) bool {
	switch kind := h.kind(); {
	case c.broken || h.length() > maxMessage || kind > kindLink || kind < kindLink && c.connection.side == dialer:
		c.fail(violation("the corrupt header %#x at offset %d of the shared ring", uint64(h), c.rx.offset()))
	case kind == kindLink:
		if err := c.link.Receive(c.rx.take(h)); err != nil {
			c.fail(err)
		}
		c.heedRefusal()
		c.busy = c.busy || c.link.Busy()
	default: // a message behind an access that was refused
		c.rx.take(h)
	}
	return !c.broken
}

// claimForAnswer expects a frame to be answered as the last one was, and prefetches that
// much room while its handler runs. Otherwise the answer would wait for its lines in turn,
// and meanwhile lose the first to the peer, which polls it.
func (c *channel) claimForAnswer() {
	w := c.answers
	size := w.position - c.answerAt
	if size == 0 {
		return
	}
	if size >= mem.MinString {
		size = cacheLine // a string move waits for no other
	}
	prefetch.ToWrite(w.data[w.offset():][:size])
	c.answerAt = w.position
}

func (c *channel) heedRefusal() {
	if c.link.Refused() {
		c.messageKinds = 0
	}
}

func (c *channel) offerRoom() {
	fullBarrier()
	if atomic.LoadUint64(c.peerParked)&wantsRoom != 0 {
		c.ringPeer()
	}
}

// drain takes all that a peer that has gone can have left.
func (c *channel) drain() {
	for start := c.rx.position; c.rx.position-start < ringSize && !c.broken; {
		h, ok := c.rx.peek()
		if !ok {
			return
		}
		c.receive(h)
	}
}

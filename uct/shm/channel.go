//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// kindLink marks a frame of the remote access protocol. Lower kinds are the ids
// of active messages.
const kindLink = uct.NumAmIDs

// roomStep is how much a reader frees between two looks for a waiting writer, and so
// also the most that it takes in one go. A writer waits only with more than that unread.
const roomStep = ringSize / 8

// A channel is one side of a connection, as its worker sees it. It is active,
// and polled by every Progress, or parked until its peer rings the bell.
type channel struct {
	tx         writer
	peerParked *uint64
	fenced     bool // each frame is followed by a barrier
	run        int  // fenced frames since the peer last parked
	sent       sentBurst

	rx           reader
	received     receivedBurst
	answers      *writer // where replies to its frames go
	answerAt     uint64  // the position of answers at the last frame
	receiver     *driver.InterfaceHost
	messageKinds uint8 // frames of lower kinds go to their handlers
	blocked      bool  // tx has refused a frame
	busy         bool  // progress has more to do than look for a frame
	active       bool
	used         bool // since the interface last parked its idle channels
	broken       bool // nothing more is read
	link         *softrma.Link

	iface      *iface
	connection *connection
	peer       *peer
	peerSlot   int // in the peer's bell; negative until it is known
	// endpoint is the dialer's own, or the one that the acceptor's peer dialed, if any.
	endpoint *endpoint

	tidiedAt, discardedAt uint64 // positions of tx
}

func (c *channel) init(i *iface, conn *connection, peerName name, host softrma.Host) {
	s, me, other := conn.segment, conn.side, conn.side.other()
	c.iface, c.connection, c.peer, c.peerSlot = i, conn, i.holdPeer(peerName), -1
	c.receiver, c.answers = i.host, &c.tx
	c.tx.cursor, c.rx.cursor = s.cursor(me), s.cursor(other)
	c.tx.padding, c.sent.announcement, c.received.announcement = cacheLine-1, s.word(me, announcement), s.word(other, announcement)
	c.peerParked, c.fenced = s.word(other, parked), true
	c.link = softrma.NewLink(softrma.PackChannel(c.sendLink), maxMessage, &i.domain.table, host)
	if !i.domain.config.NoCrossMemory && canForceBarriers() {
		atomics.StoreFenced(c.own(forcesBarriers), 1)
	}
	if me == acceptor {
		c.messageKinds = uct.NumAmIDs
	}
	i.enroll(c)
}

func (c *channel) own(word control) *uint64 {
	return c.connection.segment.word(c.connection.side, word)
}

func (c *channel) theirs(word control) *uint64 {
	return c.connection.segment.word(c.connection.side.other(), word)
}

// reserve makes sure of room for a frame that tx does not know to fit. claim says
// that its lines are worth prefetching, which they are not for a string move.
func (c *channel) reserve(size uint64, claim bool) error {
	ok, err := c.tx.reserve(size + cacheLine) // step may change its padding
	switch {
	case err != nil:
		c.fail(err)
		return err
	case !ok:
		c.blocked, c.busy = true, true
		c.iface.activate(c)
		c.endBurst()
		return ucs.ErrNoResource
	}
	c.step(size, claim)
	return nil
}

func (c *channel) send(kind uint8, size int, pack uct.Packer) (int, error) {
	w, body := &c.tx, c.tx.bodyFor(size)
	if room := w.sizeOf(body, size); !w.fits(room) {
		if err := c.reserve(room, size < mem.MinString); err != nil {
			return 0, err
		}
	}
	n, err := driver.Pack(pack, w.span(body, size))
	if err != nil {
		return 0, err
	}
	room := w.sizeOf(body, n)
	w.publish(newHeader(w.position, room, body, kind, n), room)
	if c.mustSignal() {
		c.signal()
	}
	return n, nil
}

func (c *channel) sendLink(size int, pack uct.Packer) (int, error) {
	return c.send(kindLink, size, pack)
}

// mustSignal comes after each frame.
func (c *channel) mustSignal() bool { return c.fenced || atomic.LoadUint64(c.peerParked) != 0 }

// signal rings the peer's bell if it has parked. barrier.go explains the rest.
func (c *channel) signal() {
	fullBarrier()
	if atomic.LoadUint64(c.peerParked) != 0 {
		c.run = 0
		c.setFenced(true)
		c.ringPeer()
		return
	}
	c.run++
	if c.run >= longRun && enrolled.Load() && atomic.LoadUint64(c.theirs(forcesBarriers)) != 0 {
		c.setFenced(false)
	}
}

func (c *channel) setFenced(fenced bool) {
	if c.fenced == fenced {
		return
	}
	c.fenced = fenced
	var word uint64
	if !fenced {
		word = 1
	}
	atomics.StoreFenced(c.own(unfenced), word)
}

func (c *channel) ringPeer() {
	switch wants := atomic.SwapUint64(c.peerParked, 0); {
	case wants > wantsFrames|wantsRoom:
		c.fail(violation("a corrupt control word in the shared ring"))
	case wants == 0:
	case c.peerSlot >= 0:
		c.peer.bell.ring(c.peerSlot)
	default:
		_ = sendNote(c.connection.fd, note{Kind: noteKnock}) // the switchboard reports a peer that has gone
	}
}

// askForBell is the first half of parking. It reports whether the peer is sending
// without barriers.
func (c *channel) askForBell() bool {
	wants := uint64(wantsFrames)
	if c.blocked {
		wants |= wantsRoom
	}
	atomics.StoreFenced(c.own(parked), wants)
	return !c.iface.domain.config.NoCrossMemory && atomic.LoadUint64(c.theirs(unfenced)) != 0
}

// fail stops the channel. A dialer's goes with its endpoint, and an acceptor's at
// the next Progress, since its frames may be on the stack now.
func (c *channel) fail(err error) {
	if c.broken {
		return
	}
	c.broken, c.messageKinds = true, 0
	if c.endpoint != nil {
		c.endpoint.host.Fail(err)
	} else {
		c.iface.board.abandon(c.connection, err)
	}
}

func (c *channel) close(why farewell) {
	c.broken, c.messageKinds = true, 0
	c.endBurst()
	c.iface.withdraw(c)
	c.iface.board.hangUp(c.connection, why)
	c.iface.releasePeer(c.peer)
}

// discardIfQuiet gives back the pages of a ring that has seen little use since the
// last call.
func (c *channel) discardIfQuiet(pageSize uint64) bool {
	at := c.tx.position
	quiet := at-c.tidiedAt < ringSize && at-c.discardedAt >= pageSize-controlSize && c.tx.drained()
	c.tidiedAt = at
	if quiet {
		c.discardedAt = at
		c.connection.segment.discard(c.connection.side)
	}
	return quiet
}

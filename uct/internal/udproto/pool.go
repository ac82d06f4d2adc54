package udproto

import (
	"time"

	"github.com/gouct/gouct/uct/internal/wheel"
)

// A packet is data that waits to be sent, acknowledged or delivered.
type packet struct {
	next   *packet // in the pool, or in a session's queue
	buf    []byte  // an MTU
	size   int     // of the header and the records
	stamp  uint16  // of its last transmission
	state  packetState
	lane   lane
	resent bool
	urgent bool // a flush waits for its ack
}

type packetState uint8

const (
	stateUnsent packetState = iota
	stateFlying
	stateLost
	stateArrived // selectively acknowledged
)

const (
	// keptSpares is how many packets a pool keeps however long they lie unused.
	keptSpares   = 64
	trimInterval = time.Second
)

// A pool recycles packets. It grows with demand, and lets go of what a burst has
// left behind.
type pool struct {
	spare  *packet
	spares int
	mtu    int
	unused int // the fewest spares since trim was set
	alarms *alarms
	trim   wheel.Alarm
}

// top returns the empty packet that take returns next.
func (p *pool) top() *packet {
	if p.spare == nil {
		p.spare, p.spares = &packet{buf: make([]byte, p.mtu), size: headerSize}, 1
	}
	return p.spare
}

// take follows top.
func (p *pool) take() *packet {
	top := p.spare
	p.spare, top.next = top.next, nil
	p.spares--
	p.unused = min(p.unused, p.spares)
	return top
}

func (p *pool) give(used *packet) {
	used.size, used.state, used.resent, used.urgent = headerSize, stateUnsent, false, false
	used.next, p.spare = p.spare, used
	p.spares++
	if p.spares > keptSpares && !p.trim.IsSet() {
		p.watch()
	}
}

func (p *pool) watch() {
	p.unused = p.spares
	p.alarms.set(&p.trim, trimInterval)
}

// dropUnused drops half of the spares that nothing needed for an interval.
func (p *pool) dropUnused() {
	for range (max(p.unused-keptSpares, 0) + 1) / 2 {
		p.take()
	}
	if p.spares > keptSpares {
		p.watch()
	}
}

// A queue is a list of packets, oldest first.
type queue struct {
	first, last *packet
	length      int
}

func (q *queue) push(p *packet) {
	q.length++
	if q.length == 1 {
		q.first = p
	} else {
		q.last.next = p
	}
	q.last = p
}

func (q *queue) pop() *packet {
	p := q.first
	q.first = p.next
	if q.first == nil {
		q.last = nil
	}
	q.length--
	return p
}

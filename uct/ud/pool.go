package ud

import (
	"time"

	"github.com/gouct/gouct/ucs"
)

// A packet is data that waits to be sent, acknowledged or delivered.
type packet struct {
	buf    []byte // an MTU
	size   int    // of the header and the records
	stamp  uint16 // of its last transmission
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
	spare  []*packet
	mtu    int
	unused int // the fewest spares since trim was set
	alarms *alarms
	trim   ucs.Alarm
}

// top returns the empty packet that take returns next.
func (p *pool) top() *packet {
	if len(p.spare) == 0 {
		p.grow()
	}
	return p.spare[len(p.spare)-1]
}

func (p *pool) grow() {
	p.spare = append(p.spare, &packet{buf: make([]byte, p.mtu), size: headerSize})
}

func (p *pool) take() *packet {
	top, rest := p.top(), len(p.spare)-1
	p.spare = p.spare[:rest]
	p.unused = min(p.unused, rest)
	return top
}

func (p *pool) give(used *packet) {
	used.size, used.state, used.resent, used.urgent = headerSize, stateUnsent, false, false
	p.spare = append(p.spare, used)
	if len(p.spare) > keptSpares && !p.trim.IsSet() {
		p.watch()
	}
}

func (p *pool) watch() {
	p.unused = len(p.spare)
	p.alarms.set(&p.trim, trimInterval)
}

// dropUnused drops half of the spares that nothing needed for an interval.
func (p *pool) dropUnused() {
	p.spare = p.spare[:len(p.spare)-(max(p.unused-keptSpares, 0)+1)/2]
	clear(p.spare[len(p.spare):cap(p.spare)])
	if len(p.spare) > keptSpares {
		p.watch()
	}
}

package udproto

import (
	"time"

	"github.com/gouct/gouct/uct/internal/wheel"
)

const (
	initialWindow = 32
	leastWindow   = 4
)

// congestion limits the packets in flight. The limit doubles each round trip
// until the first loss; from then on it grows by one, and halves on a loss.
type congestion struct {
	flying    int
	limit     int
	threshold int    // where doubling stops
	credit    int    // packets delivered towards the next step of limit
	recovery  uint32 // losses before this packet have been paid for
}

func newCongestion(first uint32) congestion {
	return congestion{limit: initialWindow, threshold: window, recovery: first}
}

func (c *congestion) open() bool { return c.flying < c.limit }

// wantsAck reports whether the next packet should ask for an ack, so that one
// comes before the window closes. Where answers bring the acks, it never does.
func (c *congestion) wantsAck(unasked int) bool {
	return 2*c.flying >= c.limit && (4*unasked >= c.limit || c.flying+1 == c.limit)
}

// delivered takes an ack for n of flying packets.
func (c *congestion) delivered(n, flying int, ack uint32) {
	if serialLead(ack, c.recovery) < 0 {
		return
	}
	c.recovery = ack // it must stay within half the sequence space
	switch {
	case 2*flying < c.limit: // a window that was not used has proved nothing
	case c.limit < c.threshold:
		c.limit = min(c.limit+n, c.threshold)
	default:
		c.credit += n
		if c.credit >= c.limit {
			c.limit, c.credit = min(c.limit+1, window), 0
		}
	}
}

// lose takes the loss of packet seq, with all before sent on their way.
func (c *congestion) lose(seq, sent uint32) {
	if serialLead(seq, c.recovery) >= 0 {
		c.limit = max(c.limit/2, leastWindow)
		c.threshold, c.credit, c.recovery = c.limit, 0, sent
	}
}

const (
	// ackDelay is how long an ack waits for a packet to ride on.
	ackDelay     = 2 * time.Millisecond
	leastTimeout = 2*ackDelay + wheel.Tick
	maxTimeout   = time.Second
	// timeEvery keeps the clock off the path of most packets.
	timeEvery = 256
)

// roundTrip estimates how long an ack takes.
type roundTrip struct {
	smoothed time.Duration
	started  time.Duration
	seq      uint32
	timing   bool
}

func (r *roundTrip) start(seq uint32, now time.Duration) { r.seq, r.started, r.timing = seq, now, true }

func (r *roundTrip) ends(ack uint32) bool { return r.timing && serialLead(ack, r.seq) > 0 }

func (r *roundTrip) cancel() { r.timing = false }

func (r *roundTrip) stop(now time.Duration) {
	// One pause of either worker says little about the path.
	sample := min(now-r.started, 2*r.timeout(0))
	r.smoothed = max(r.smoothed+(sample-r.smoothed)/4, 1)
	r.timing = false
}

// timeout returns how long to wait for an ack, after so many timeouts in a row.
func (r *roundTrip) timeout(timeouts int) time.Duration {
	return min((leastTimeout+2*r.smoothed)<<min(timeouts, 8), maxTimeout)
}

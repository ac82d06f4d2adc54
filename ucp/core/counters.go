package core

// A Tally counts operations and their bytes.
type Tally struct{ Count, Bytes uint64 }

func (t *Tally) add(bytes int) {
	t.Count++
	t.Bytes += uint64(bytes)
}

// Counters are what an endpoint has done.
type Counters struct {
	// Sent and Received tally tagged and active messages.
	Sent, Received Tally
	// Unexpected counts the messages that had to wait for the receiver, and
	// Dropped the active ones that had no handler.
	Unexpected, Dropped uint64
	// Pulled and Pushed count the long messages that were received by a get, and
	// in fragments.
	Pulled, Pushed uint64
	// ByRing counts the packets that came through an eager ring.
	ByRing uint64
	// Written and Read count the stream's bytes that have left and arrived.
	Written, Read uint64
	Put, Got      Tally
	Atomics       uint64
	// CreditWaits counts the times that a send found the peer's window full.
	CreditWaits uint64
	// Held is how much of the peer's credit is taken, now, by what has not been
	// received.
	Held int
	// Lanes is the number of uct endpoints in use.
	Lanes int
}

// Counters returns the endpoint's counters.
func (ep *Endpoint) Counters() Counters {
	c := ep.counters
	for _, ch := range ep.channels() {
		c.Held += ch.held + ch.overflow.held*messageCost
	}
	c.Lanes = int(flag(ep.main.ready) + flag(ep.bulk.ready))
	return c
}

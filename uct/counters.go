package uct

// A Tally counts operations and their bytes.
type Tally struct{ Calls, Bytes uint64 }

// Counters are what an endpoint has done.
type Counters struct {
	// Ops tallies the accepted operations of each kind.
	Ops [NumOps]Tally
	// NoResource counts the calls that returned ucs.ErrNoResource.
	NoResource uint64
}

// InterfaceCounters are what an interface has received.
type InterfaceCounters struct {
	// Received tallies the active messages and unexpected tagged ones that arrived.
	Received Tally
	// Dropped counts those among them that had no handler.
	Dropped uint64
}

// Counters returns the endpoint's counters.
func (ep *Endpoint) Counters() Counters {
	c := Counters{NoResource: ep.noResource}
	for op, tally := range ep.state.Ops {
		c.Ops[op] = Tally(tally)
	}
	return c
}

// Counters returns the interface's counters.
func (iface *Interface) Counters() InterfaceCounters {
	return InterfaceCounters{Tally(iface.state.Received), iface.dropped}
}

// DroppedPackets counts the packets that a ud transport has received and thrown away: those
// that were malformed, were for no connection, had come before, or came too early to be kept.
// Unlike the interface's other methods, it may be called from any goroutine.
func (iface *Interface) DroppedPackets() uint64 { return iface.state.DroppedPackets.Load() }

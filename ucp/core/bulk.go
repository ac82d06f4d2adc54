package core

// A bulkLane is a second queue pair for long transfers, so that small messages
// need not wait behind them. It is opened on the first such transfer, which like
// all others uses the main lane until this one is ready.
type bulkLane struct {
	lane
	asked, joined bool
}

const (
	// minBulk is the shortest transfer that takes the bulk lane.
	minBulk = 8 << 10
	// maxBulkLanes keeps the locked memory of a worker's second queue pairs small.
	maxBulkLanes = 64
)

// laneFor returns the lane for a transfer of n bytes.
func (ep *Endpoint) laneFor(n int) *lane {
	if n < minBulk || ep.phase != open || !ep.transport.reliableConnected() {
		return &ep.main
	}
	if ep.bulk.ready {
		return &ep.bulk.lane
	}
	ep.askBulk()
	return &ep.main
}

// askBulk tries, once, to make this side of the bulk lane. Both sides run the
// same steps, so it does not matter if they begin together.
func (ep *Endpoint) askBulk() {
	b := &ep.bulk
	if b.asked {
		return
	}
	b.asked = true
	if ep.w.bulkLanes < maxBulkLanes && b.open(ep.transport) == nil {
		ep.w.bulkLanes++
		ep.tell(control{kind: ctlLane, blob: b.link.Address()})
	}
}

func (ep *Endpoint) joinBulk(address []byte) {
	b := &ep.bulk
	if b.joined || !ep.transport.reliableConnected() {
		ep.violate("a lane too many")
		return
	}
	b.joined = true
	ep.askBulk()
	if b.link != nil && b.link.Connect(address) != nil {
		ep.closeBulk()
	}
	ep.tell(control{kind: ctlLaneReady, a: flag(b.link != nil)})
}

func (ep *Endpoint) bulkAnswered(ready bool) {
	switch b := &ep.bulk; {
	case b.ready || ready && !b.joined:
		ep.violate("an answer about no lane")
	case ready:
		b.ready = b.link != nil
	default:
		ep.closeBulk()
	}
}

func (ep *Endpoint) closeBulk() {
	if ep.bulk.link != nil {
		ep.w.bulkLanes--
		ep.bulk.close()
	}
}

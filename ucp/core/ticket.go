package core

// A ticketTable numbers the requests of one endpoint that its peer must name.
// A ticket is an index plus one, and a serial number above it.
type ticketTable struct {
	requests []*Request
	free     []uint32
	serial   uint32
}

func (t *ticketTable) issue(r *Request) {
	if len(t.free) == 0 {
		t.free = append(t.free, uint32(len(t.requests)))
		t.requests = append(t.requests, nil)
	}
	last := len(t.free) - 1
	i := t.free[last]
	t.free, t.requests[i] = t.free[:last], r
	t.serial++
	r.rendezvous.ticket = uint64(t.serial)<<32 | uint64(i+1)
}

// find returns the request that holds a ticket, if it awaits that answer.
func (t *ticketTable) find(ticket uint64, awaits func(*Request) bool) *Request {
	if i := uint32(ticket) - 1; int64(i) < int64(len(t.requests)) {
		if r := t.requests[i]; r != nil && r.rendezvous.ticket == ticket && awaits(r) {
			return r
		}
	}
	return nil
}

func (t *ticketTable) release(r *Request) {
	i := uint32(r.rendezvous.ticket) - 1
	t.requests[i], t.free, r.rendezvous.ticket = nil, append(t.free, i), 0
}

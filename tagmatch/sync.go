package tagmatch

// A Sync resolves a race in tag offload: a message can miss the card's list just before
// its receive is added, and a later message must not then take that receive.
//
// The card counts the messages for which it found no receive, and a Sync counts how many
// of those software has handled. Each operation on the list carries software's count. A
// receive that is added while the two counts differ matches nothing until they agree. The
// zero value suits a new list.
type Sync struct{ handled, reported uint16 }

// maxUnreported keeps the two 16-bit counts from agreeing by wrapping around.
const maxUnreported = 1 << 14

// Handled counts one unexpected tagged message, however many fragments it had.
// It comes after software has matched the message: counted earlier, an
// operation posted meanwhile could enable the very receive that it takes.
func (s *Sync) Handled() { s.handled++ }

// Report returns the count for a list operation that is being posted.
func (s *Sync) Report() uint16 {
	s.reported = s.handled
	return s.handled
}

// Due reports whether to post an operation only to carry the count, given how
// many receives the device holds.
func (s *Sync) Due(listed int) bool {
	unreported := s.handled - s.reported
	return unreported >= maxUnreported || unreported > 0 && listed > 0
}

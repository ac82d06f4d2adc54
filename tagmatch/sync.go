package tagmatch

// A Sync is software's half of the count that closes the race between posting a
// receive and a message that has just missed it. The device counts the messages
// that it found no receive for. Each list operation carries how many of those
// software has handled, and a receive appended while the two differ matches
// nothing until they agree, since a message on its way to software may be its
// own. The zero value suits a new list.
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

package tagmatch

import (
	"fmt"
	"io"
)

// Exact is the mask that compares every bit of a tag. A receive matches a
// message if their tags agree in the bits of the receive's mask.
const Exact = ^uint64(0)

// A Matcher holds posted receives, whose values are R, and unexpected messages,
// whose values are M. The zero value is empty.
//
// Matching a message costs one hash look-up for each distinct mask among the
// posted receives, however many there are. So does an exact receive; a wildcard
// one walks the unexpected messages up to its match.
type Matcher[R, M any] struct {
	receives queue[R]
	arrivals ageList[M]
	searched queue[M] // the oldest arrivals: those that were there at an exact search
}

// Probe returns the oldest unexpected message that a receive would match, or
// nil. Take removes it.
func (m *Matcher[R, M]) Probe(tag, mask uint64) *Entry[M] {
	if e := m.arrivals.oldest; e == nil || (e.tag^tag)&mask == 0 {
		return e
	}
	return m.searchMessages(tag, mask)
}

func (m *Matcher[R, M]) searchMessages(tag, mask uint64) *Entry[M] {
	if mask == Exact {
		m.catchUp()
		return m.searched.find(tag)
	}
	e := m.arrivals.oldest
	for e != nil && (e.tag^tag)&mask != 0 {
		e = e.newer
	}
	return e
}

// catchUp adds the newest arrivals to searched.
func (m *Matcher[R, M]) catchUp() {
	var first *Entry[M]
	for e := m.arrivals.newest; e != nil && !m.searched.holds(e); e = e.older {
		first = e
	}
	for e := first; e != nil; e = e.newer {
		m.searched.push(e, e.tag, Exact)
	}
}

// Keep queues a message for which Match has found nothing. It panics if the entry
// is queued already.
func (m *Matcher[R, M]) Keep(message *Entry[M], tag uint64) {
	if m.arrivals.holds(message) {
		panic(queuedTwice)
	}
	message.tag = tag
	m.arrivals.push(message)
}

// Take removes an unexpected message. It does nothing to one that is not kept.
func (m *Matcher[R, M]) Take(message *Entry[M]) {
	if m.Keeps(message) {
		m.arrivals.remove(message)
		if m.searched.holds(message) {
			m.searched.remove(message)
		}
	}
}

// Keeps reports whether a message was given to Keep, and not yet to Take.
func (m *Matcher[R, M]) Keeps(message *Entry[M]) bool { return m.arrivals.holds(message) }

// Keeping reports whether any message is unexpected.
func (m *Matcher[R, M]) Keeping() bool { return m.arrivals.oldest != nil }

// Post queues a receive for which Probe has found nothing. It panics if the entry
// is queued already.
func (m *Matcher[R, M]) Post(receive *Entry[R], tag, mask uint64) {
	m.receives.push(receive, tag, mask)
}

// Match removes and returns the oldest posted receive that matches a message, or
// returns nil.
func (m *Matcher[R, M]) Match(tag uint64) *Entry[R] {
	e := m.receives.find(tag)
	if e != nil {
		m.receives.remove(e)
	}
	return e
}

// MatchNext is Match for traffic that arrives in order, and small enough to
// inline. It may return nil although Match would not.
func (m *Matcher[R, M]) MatchNext(tag uint64) *Entry[R] {
	e := m.receives.first
	if e == nil || tag&e.mask != e.tag || m.receives.index.keys != 0 {
		return nil
	}
	m.receives.pop(e)
	return e
}

// Cancel removes a receive. It does nothing to one that is not posted.
func (m *Matcher[R, M]) Cancel(receive *Entry[R]) {
	if m.receives.holds(receive) {
		m.receives.remove(receive)
	}
}

// Waiting reports whether any receive is posted.
func (m *Matcher[R, M]) Waiting() bool { return !m.receives.empty() }

// Receives returns the posted receives, oldest first.
func (m *Matcher[R, M]) Receives() []*Entry[R] { return m.receives.byAge() }

// Fit returns how many bytes of a message go into a receive's buffer, and a
// *TruncatedError if that is not all. Length plays no part in matching.
func Fit(length, buffer int) (int, error) {
	if length > buffer {
		return buffer, &TruncatedError{length, buffer}
	}
	return length, nil
}

// A TruncatedError reports a message longer than the buffer of the receive that
// matched it. It matches io.ErrShortBuffer.
type TruncatedError struct{ Length, Buffer int }

func (e *TruncatedError) Error() string {
	return fmt.Sprintf("a message of %d bytes was cut to fit a buffer of %d", e.Length, e.Buffer)
}

func (e *TruncatedError) Unwrap() error { return io.ErrShortBuffer }

package tagmatch

import (
	"fmt"
	"io"
	"iter"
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
	messages queue[M]
}

// Probe returns the oldest unexpected message that a receive would match, or
// nil. Take removes it.
func (m *Matcher[R, M]) Probe(tag, mask uint64) *Entry[M] {
	if e := m.messages.oldest; e == nil || (e.tag^tag)&mask == 0 {
		return e
	}
	return m.searchMessages(tag, mask)
}

func (m *Matcher[R, M]) searchMessages(tag, mask uint64) *Entry[M] {
	q := &m.messages
	if mask == Exact {
		q.indexAll()
		return *q.slot(tag, Exact)
	}
	e := q.oldest
	for e != nil && (e.tag^tag)&mask != 0 {
		e = e.newer
	}
	return e
}

// Take removes an unexpected message, which must be queued.
func (m *Matcher[R, M]) Take(message *Entry[M]) { m.messages.remove(message) }

// Post queues a receive for which Probe has found nothing.
func (m *Matcher[R, M]) Post(receive *Entry[R], tag, mask uint64) {
	m.receives.push(receive, tag, mask)
}

// Expected returns the oldest posted receive that a message would match, or
// nil. Remove removes it.
func (m *Matcher[R, M]) Expected(tag uint64) *Entry[R] {
	if e := m.receives.oldest; e == nil || tag&e.mask == e.tag {
		return e
	}
	return m.searchReceives(tag)
}

func (m *Matcher[R, M]) searchReceives(tag uint64) (oldest *Entry[R]) {
	q := &m.receives
	q.indexAll()
	for _, use := range q.masks {
		if e := *q.slot(tag&use.mask, use.mask); e != nil && (oldest == nil || e.order < oldest.order) {
			oldest = e
		}
	}
	return oldest
}

// Remove removes a receive, which must be queued, because it was matched or is
// canceled.
func (m *Matcher[R, M]) Remove(receive *Entry[R]) { m.receives.remove(receive) }

// RemoveNext is Expected and Remove for traffic that arrives in order, and small
// enough to inline. It may return nil although Expected would not.
func (m *Matcher[R, M]) RemoveNext(tag uint64) *Entry[R] {
	e := m.receives.oldest
	if e == nil || tag&e.mask != e.tag || e.place != listed {
		return nil
	}
	if m.receives.oldest = e.newer; e.newer != nil {
		e.newer.older, e.newer = nil, nil
	} else {
		m.receives.newest = nil
	}
	e.place = outside
	return e
}

// Keeping reports whether any message is unexpected.
func (m *Matcher[R, M]) Keeping() bool { return m.messages.oldest != nil }

// Waiting reports whether any receive is posted.
func (m *Matcher[R, M]) Waiting() bool { return m.receives.oldest != nil }

// Keep queues a message for which Expected has found nothing.
func (m *Matcher[R, M]) Keep(message *Entry[M], tag uint64) { m.messages.push(message, tag, Exact) }

// Receives yields the posted receives, oldest first. The loop may remove the
// one that it was given.
func (m *Matcher[R, M]) Receives() iter.Seq[*Entry[R]] { return m.receives.all }

// Messages is Receives for the unexpected messages.
func (m *Matcher[R, M]) Messages() iter.Seq[*Entry[M]] { return m.messages.all }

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

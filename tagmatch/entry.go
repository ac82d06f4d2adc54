package tagmatch

// An Entry represents a receive or a message in a Matcher. Embed it in your own struct
// for that receive or message, and set Value to point back to that struct. A match in
// software touches only its first 48 bytes.
type Entry[T any] struct {
	Value T

	tag, mask uint64 // tag has no bit outside mask
	// In a queue's line, next is the entry behind and prev is nil. In its index,
	// they link the ring of entries with one key, by age.
	next, prev *Entry[T]
	order      uint64 // in the index

	older, newer *Entry[T] // in an ageList
	device       deviceState
}

// Tag returns a message's tag, or the bits of a receive's that its mask keeps.
func (e *Entry[T]) Tag() uint64 { return e.tag }

// Mask returns a receive's mask.
func (e *Entry[T]) Mask() uint64 { return e.mask }

// An ageList holds entries from oldest to newest.
type ageList[T any] struct{ oldest, newest *Entry[T] }

func (l *ageList[T]) holds(e *Entry[T]) bool { return e.older != nil || e == l.oldest }

func (l *ageList[T]) push(e *Entry[T]) {
	e.older = l.newest
	if l.newest != nil {
		l.newest.newer = e
	} else {
		l.oldest = e
	}
	l.newest = e
}

func (l *ageList[T]) remove(e *Entry[T]) {
	older, newer := e.older, e.newer
	if older != nil {
		older.newer = newer
	} else {
		l.oldest = newer
	}
	if newer != nil {
		newer.older = older
	} else {
		l.newest = older
	}
	e.older, e.newer = nil, nil
}

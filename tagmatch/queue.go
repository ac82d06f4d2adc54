package tagmatch

import (
	"math/bits"
	"math/rand/v2"
)

// An Entry is a receive's or a message's place in a Matcher. Embed it in what
// it stands for, and point Value back at that.
type Entry[T any] struct {
	Value T

	tag, mask    uint64 // tag has no bit outside mask
	older, newer *Entry[T]
	place        place
	device       deviceState

	// Set while the entry is indexed.
	order      uint64
	chain      *Entry[T] // the oldest entry of the bucket's next key
	prev, next *Entry[T] // the ring of entries with this key, by age
}

type place uint8

const (
	outside place = iota
	listed
	indexed
)

// Tag returns a message's tag, or the bits of a receive's that its mask keeps.
func (e *Entry[T]) Tag() uint64 { return e.tag }

// Mask returns a receive's mask.
func (e *Entry[T]) Mask() uint64 { return e.mask }

// Queued reports whether the entry is in a Matcher.
func (e *Entry[T]) Queued() bool { return e.place != outside }

// A queue holds entries by age. Most traffic matches the oldest entry, so
// entries are hashed only once a search has had to look further. Those that
// are not hashed yet are always the newest.
type queue[T any] struct {
	oldest, newest *Entry[T]

	buckets []*Entry[T]
	shift   uint8
	keys    int
	orders  uint64
	masks   []maskUse // of the indexed entries
}

type maskUse struct {
	mask    uint64
	entries int
}

// multiplier is random so that a peer cannot choose tags that collide.
var multiplier = rand.Uint64() | 1

func (q *queue[T]) push(e *Entry[T], tag, mask uint64) {
	e.tag, e.mask, e.place = tag&mask, mask, listed
	e.older = q.newest
	if q.newest != nil {
		q.newest.newer = e
	} else {
		q.oldest = e
	}
	q.newest = e
}

func (q *queue[T]) remove(e *Entry[T]) {
	if e.place == indexed {
		q.unindex(e)
	}
	older, newer := e.older, e.newer
	if older != nil {
		older.newer = newer
	} else {
		q.oldest = newer
	}
	if newer != nil {
		newer.older = older
	} else {
		q.newest = older
	}
	e.older, e.newer, e.place = nil, nil, outside
}

// slot returns the link to the oldest indexed entry with a key, or the nil link
// where it would go.
func (q *queue[T]) slot(tag, mask uint64) **Entry[T] {
	h := (tag ^ bits.RotateLeft64(mask, 17)) * multiplier
	h = (h ^ h>>32) * 0x9e3779b97f4a7c15
	link := &q.buckets[h>>(q.shift&63)]
	for e := *link; e != nil && (e.tag != tag || e.mask != mask); e = *link {
		link = &e.chain
	}
	return link
}

// indexAll hashes the entries that are not hashed yet. The queue is not empty.
func (q *queue[T]) indexAll() {
	e := q.newest
	if e.place == indexed {
		return
	}
	for e.older != nil && e.older.place != indexed {
		e = e.older
	}
	for ; e != nil; e = e.newer {
		q.index(e)
	}
}

func (q *queue[T]) index(e *Entry[T]) {
	if 2*q.keys >= len(q.buckets) {
		q.grow()
	}
	q.orders++
	e.order, e.place = q.orders, indexed
	q.countMask(e.mask, 1)
	link := q.slot(e.tag, e.mask)
	if first := *link; first != nil {
		e.prev, e.next = first.prev, first
		first.prev.next, first.prev = e, e
		return
	}
	e.prev, e.next, *link = e, e, e
	q.keys++
}

func (q *queue[T]) unindex(e *Entry[T]) {
	q.countMask(e.mask, -1)
	switch link := q.slot(e.tag, e.mask); {
	case e.next == e:
		*link = e.chain
		q.keys--
	case *link == e:
		*link, e.next.chain = e.next, e.chain
	}
	e.prev.next, e.next.prev = e.next, e.prev
	e.chain, e.prev, e.next = nil, nil, nil
}

func (q *queue[T]) countMask(mask uint64, change int) {
	for i := range q.masks {
		if use := &q.masks[i]; use.mask == mask {
			if use.entries += change; use.entries == 0 {
				last := len(q.masks) - 1
				*use, q.masks = q.masks[last], q.masks[:last]
			}
			return
		}
	}
	q.masks = append(q.masks, maskUse{mask, change})
}

func (q *queue[T]) grow() {
	old := q.buckets
	q.buckets = make([]*Entry[T], max(32, 2*len(old)))
	q.shift = uint8(64 - bits.TrailingZeros(uint(len(q.buckets))))
	for _, e := range old {
		for e != nil {
			next := e.chain
			e.chain = nil
			*q.slot(e.tag, e.mask) = e
			e = next
		}
	}
}

// all yields the entries by age. The one being yielded may be removed.
func (q *queue[T]) all(yield func(*Entry[T]) bool) {
	for e := q.oldest; e != nil; {
		next := e.newer
		if !yield(e) {
			return
		}
		e = next
	}
}

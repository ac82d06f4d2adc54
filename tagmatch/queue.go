package tagmatch

import (
	"cmp"
	"slices"
)

// A queue finds the oldest entry that matches a tag. Most traffic matches the
// oldest of all, so entries wait in a line, and move to an index only when a
// search passes them. Those in the index are older than any in the line, and
// have no links but to entries of the same key: a match among many touches no
// other entry.
type queue[T any] struct {
	first, last *Entry[T] // the line
	index       index[T]
	orders      uint64
	masks       []maskUse // of the indexed entries
}

type maskUse struct {
	mask    uint64
	entries int
}

const queuedTwice = "tagmatch: the entry is queued already"

func (q *queue[T]) empty() bool { return q.first == nil && q.index.keys == 0 }

func (q *queue[T]) holds(e *Entry[T]) bool { return e.next != nil || e == q.last }

func (q *queue[T]) push(e *Entry[T], tag, mask uint64) {
	if q.holds(e) {
		panic(queuedTwice)
	}
	e.tag, e.mask = tag&mask, mask
	link := &q.first
	if q.last != nil {
		link = &q.last.next
	}
	*link, q.last = e, e
}

// pop removes e, which is first in line.
func (q *queue[T]) pop(e *Entry[T]) {
	q.first, e.next = e.next, nil
	if q.first == nil {
		q.last = nil
	}
}

func (q *queue[T]) find(tag uint64) (oldest *Entry[T]) {
	for _, use := range q.masks {
		if link := q.index.find(tag&use.mask, use.mask); link != nil && (oldest == nil || (*link).order < oldest.order) {
			oldest = *link
		}
	}
	if oldest != nil {
		return oldest
	}
	for q.first != nil && tag&q.first.mask != q.first.tag {
		q.indexFirst()
	}
	return q.first
}

func (q *queue[T]) remove(e *Entry[T]) {
	if e.prev != nil {
		q.unindex(e)
		return
	}
	for q.first != e {
		q.indexFirst()
	}
	q.pop(e)
}

func (q *queue[T]) indexFirst() {
	e := q.first
	q.pop(e)
	q.orders++
	e.order = q.orders
	q.countMask(e.mask, 1)
	if oldest := q.index.add(e); oldest != nil {
		e.prev, e.next = oldest.prev, oldest
		oldest.prev.next, oldest.prev = e, e
	} else {
		e.prev, e.next = e, e
	}
}

func (q *queue[T]) unindex(e *Entry[T]) {
	q.countMask(e.mask, -1)
	if e.next == e {
		q.index.remove(e)
	} else {
		if link := q.index.find(e.tag, e.mask); *link == e {
			*link = e.next
		}
		e.prev.next, e.next.prev = e.next, e.prev
	}
	e.prev, e.next = nil, nil
}

func (q *queue[T]) countMask(mask uint64, change int) {
	for i := range q.masks {
		if use := &q.masks[i]; use.mask == mask {
			use.entries += change
			if use.entries == 0 {
				last := len(q.masks) - 1
				*use, q.masks = q.masks[last], q.masks[:last]
			}
			return
		}
	}
	q.masks = append(q.masks, maskUse{mask, change})
}

// byAge returns the entries, oldest first.
func (q *queue[T]) byAge() (entries []*Entry[T]) {
	for oldest := range q.index.all {
		entries = append(entries, oldest)
		for e := oldest.next; e != oldest; e = e.next {
			entries = append(entries, e)
		}
	}
	slices.SortFunc(entries, func(a, b *Entry[T]) int { return cmp.Compare(a.order, b.order) })
	for e := q.first; e != nil; e = e.next {
		entries = append(entries, e)
	}
	return entries
}

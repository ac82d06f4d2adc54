package mem

import (
	"math"
	"math/rand/v2"
)

// An Index finds, among buffers that may overlap, one that holds a given slice. Each
// call takes logarithmic time. The zero value is empty. Only Find and Gap may run concurrently.
//
// It is a treap in the order of the buffers' addresses, in which each entry knows the
// furthest end below it.
type Index[V any] struct {
	root  *Entry[V]
	added uint64
}

// An Entry is one buffer of an Index.
type Entry[V any] struct {
	value             V
	buf               []byte // which this keeps alive, and off the stack
	start, end, reach uint64
	serial            uint64 // orders those with one start
	priority          uint64
	left, right       *Entry[V]
}

// Add enters buf, which must not be empty, and returns its entry for Remove.
func (x *Index[V]) Add(buf []byte, value V) *Entry[V] {
	x.added++
	e := &Entry[V]{value: value, serial: x.added, buf: buf, start: Addr(buf), end: Addr(buf) + uint64(len(buf)), priority: rand.Uint64()}
	before, after := x.root.split(e)
	x.root = before.join(e.update()).join(after)
	return e
}

// Remove takes an entry out. Removing it again does nothing.
func (x *Index[V]) Remove(e *Entry[V]) { x.root = x.root.without(e) }

// Find returns the value of a buffer that holds all of buf, or else the zero value. Of
// several it takes the one that starts last.
func (x *Index[V]) Find(buf []byte) V { return x.FindFunc(buf, nil) }

// FindFunc is Find among the values that accept returns true for.
func (x *Index[V]) FindFunc(buf []byte, accept func(V) bool) (value V) {
	if e := x.root.find(Addr(buf), Addr(buf)+uint64(len(buf)), accept); e != nil {
		return e.value
	}
	return value
}

// Gap returns the widest range around an address that no buffer reaches into. If a buffer
// holds the address, the range is empty.
func (x *Index[V]) Gap(at uint64) (start, end uint64) {
	end = math.MaxUint64
	for e := x.root; e != nil; {
		if e.start > at {
			end, e = e.start, e.left
			continue
		}
		start = max(start, e.end)
		if e.left != nil {
			start = max(start, e.left.reach)
		}
		e = e.right
	}
	if start > at {
		return at, at
	}
	return start, end
}

func (e *Entry[V]) find(start, end uint64, accept func(V) bool) *Entry[V] {
	for ; e != nil && e.reach >= end; e = e.left {
		if e.start > start {
			continue
		}
		if found := e.right.find(start, end, accept); found != nil {
			return found
		}
		if e.end >= end && (accept == nil || accept(e.value)) {
			return e
		}
	}
	return nil
}

func (e *Entry[V]) precedes(other *Entry[V]) bool {
	return e.start < other.start || e.start == other.start && e.serial < other.serial
}

func (e *Entry[V]) update() *Entry[V] {
	e.reach = e.end
	for _, child := range [...]*Entry[V]{e.left, e.right} {
		if child != nil {
			e.reach = max(e.reach, child.reach)
		}
	}
	return e
}

func (e *Entry[V]) split(at *Entry[V]) (before, after *Entry[V]) {
	switch {
	case e == nil:
		return nil, nil
	case e.precedes(at):
		e.right, after = e.right.split(at)
		return e.update(), after
	}
	before, e.left = e.left.split(at)
	return before, e.update()
}

func (e *Entry[V]) join(after *Entry[V]) *Entry[V] {
	switch {
	case e == nil:
		return after
	case after == nil:
		return e
	case e.priority > after.priority:
		e.right = e.right.join(after)
		return e.update()
	}
	after.left = e.join(after.left)
	return after.update()
}

func (e *Entry[V]) without(gone *Entry[V]) *Entry[V] {
	switch {
	case e == nil:
		return nil
	case e == gone:
		rest := e.left.join(e.right)
		e.left, e.right, e.buf = nil, nil, nil
		return rest
	case gone.precedes(e):
		e.left = e.left.without(gone)
	default:
		e.right = e.right.without(gone)
	}
	return e.update()
}

// Package fifo has the queue of the data paths.
package fifo

// A Queue is a first-in, first-out queue that allocates only when it grows past
// its greatest length so far. The zero value is empty.
type Queue[T any] struct {
	ring       []T // a power of two long
	head, tail uint
}

// Len returns the number of elements.
func (q *Queue[T]) Len() int { return int(q.tail - q.head) }

// At returns the i'th oldest element. The pointer is valid until the next Push
// or Pop.
func (q *Queue[T]) At(i int) *T { return &q.ring[(q.head+uint(i))&uint(len(q.ring)-1)] }

// Push adds v at the back.
func (q *Queue[T]) Push(v T) { *q.Extend() = v }

// Extend adds a zero element at the back, for the caller to fill in place.
func (q *Queue[T]) Extend() *T {
	if q.Len() == len(q.ring) {
		q.grow()
	}
	q.tail++
	return &q.ring[(q.tail-1)&uint(len(q.ring)-1)]
}

// Pop removes and returns the oldest element. The queue must not be empty.
func (q *Queue[T]) Pop() T {
	var zero T
	front := q.At(0)
	v := *front
	*front = zero
	q.head++
	return v
}

func (q *Queue[T]) grow() {
	n := q.Len()
	ring := make([]T, max(4, 2*n))
	for i := range n {
		ring[i] = *q.At(i)
	}
	q.ring, q.head, q.tail = ring, 0, uint(n)
}

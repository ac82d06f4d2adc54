package mlx5sim

// fifo is a ring that grows as needed and never shrinks, so that a steady
// state allocates nothing.
type fifo[T any] struct {
	slots       []T
	first, size int
}

func (f *fifo[T]) len() int { return f.size }

// at returns the i-th oldest element.
func (f *fifo[T]) at(i int) *T { return &f.slots[(f.first+i)&(len(f.slots)-1)] }

// push adds an element and returns it as its last user left it, buffers and
// all.
func (f *fifo[T]) push() *T {
	if f.size == len(f.slots) {
		grown := make([]T, max(4, 2*f.size))
		n := copy(grown, f.slots[f.first:])
		copy(grown[n:], f.slots[:f.first])
		f.slots, f.first = grown, 0
	}
	f.size++
	return f.at(f.size - 1)
}

// drop removes the n oldest elements.
func (f *fifo[T]) drop(n int) {
	f.first = (f.first + n) & (len(f.slots) - 1)
	f.size -= n
}

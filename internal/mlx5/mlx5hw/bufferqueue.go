package mlx5hw

import (
	"math/bits"
	"unsafe"
)

// A BufferQueue is a SharedQueue whose slots hold one numbered buffer each.
type BufferQueue struct {
	SharedQueue
	first    unsafe.Pointer // slot 0
	recycled uint16         // the slot that Recycle has posted last
}

// A BufferSlot keeps its buffer's number, as UCX keeps a pointer, in bytes that the
// device does not read.
type BufferSlot struct {
	_      uint16
	next   uint16 // big-endian
	Buffer int
	data   Segment
}

// Init takes over a queue. Unless its slots have two segments, only SharedQueue's methods
// may be used.
func (q *BufferQueue) Init(shared *SharedQueue) {
	*q = BufferQueue{SharedQueue: *shared, first: unsafe.Pointer(unsafe.SliceData(shared.segments))}
}

func (q *BufferQueue) at(index uint16) *BufferSlot {
	return (*BufferSlot)(unsafe.Add(q.first, uintptr(index)*unsafe.Sizeof(BufferSlot{})))
}

// PostEach posts the buffers with the given numbers, whose data segments are in encoded.
func (q *BufferQueue) PostEach(buffers []int, encoded []Segment) {
	index := q.head
	for _, buffer := range buffers {
		slot := q.at(index)
		slot.Buffer, slot.data = buffer, encoded[buffer]
		index = bits.ReverseBytes16(slot.next)
	}
	q.head = index
	q.counter += uint32(len(buffers))
}

// Take frees the slot that a CQE's counter names. It can be read until the next Take.
func (q *BufferQueue) Take(counter uint16) *BufferSlot {
	index := counter & q.mask
	q.at(q.tail).next, q.tail = bits.ReverseBytes16(index), index
	return q.at(index)
}

// Recycle posts the buffer of the slot from Take again. The device cannot write to it
// before the next Ring.
func (q *BufferQueue) Recycle(from *BufferSlot) {
	to := q.at(q.head)
	q.recycled = q.head
	to.Buffer = from.Buffer
	to.data[0] = from.data[0]
	to.data[1] = from.data[1]
	q.head = bits.ReverseBytes16(to.next)
	q.counter++
}

// Withdraw undoes the last Recycle, with no post or Ring in between, and returns its buffer.
func (q *BufferQueue) Withdraw() (buffer int) {
	q.head = q.recycled
	q.counter--
	return q.at(q.head).Buffer
}

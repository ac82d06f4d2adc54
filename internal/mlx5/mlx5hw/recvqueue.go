package mlx5hw

import (
	"math/bits"
	"unsafe"

	"github.com/gouct/gouct/internal/mem"
)

// slots is what both kinds of receive queue share: fixed-size scatter lists,
// and a counter of those posted.
type slots struct {
	segments []Segment
	stride   int // in segments
	skip     int // segments before a slot's scatter list
	mask     uint16
	counter  uint32 // of which the device sees 16 bits
	record   *uint32
}

func newSlots(ring Ring, skip int) slots {
	return slots{
		segments: segmentsOf(ring.Buf), stride: ring.Stride / SegmentSize, skip: skip,
		mask: uint16(ring.Entries - 1), counter: ring.Start, record: mem.Uint32(ring.Record),
	}
}

func (s *slots) list(index uint16) []Segment {
	start := int(index&s.mask) * s.stride
	return s.segments[start+s.skip : start+s.stride]
}

func (s *slots) fill(index uint16, buffers []Data) {
	list := s.list(index)
	for _, d := range buffers {
		if d.Length != 0 {
			list[0].SetData(d.Addr, d.Length, d.Key)
			list = list[1:]
		}
	}
	if len(list) > 0 {
		list[0].SetData(0, 0, endKey)
	}
	s.counter++
}

// Ring tells the device of the receives posted so far.
func (s *slots) Ring() {
	toDeviceBarrier()
	*s.record = bits.ReverseBytes32(s.counter & 0xffff)
}

// Index returns the slot that a CQE's counter names.
func (s *slots) Index(counter uint16) int { return int(counter & s.mask) }

// Scatter copies a message that came inside its CQE to the buffers of its slot,
// and reports whether it fits them.
func (s *slots) Scatter(counter uint16, message []byte) bool {
	list := s.list(counter)
	for i := 0; i < len(list) && len(message) > 0 && list[i].data().Length != 0; i++ {
		message = scatter(&list[i], message)
	}
	return len(message) == 0
}

// A RecvQueue is a queue pair's own receive queue, which completes in order.
type RecvQueue struct{ slots }

// NewRecvQueue sets a queue up on its memory.
func NewRecvQueue(ring Ring) *RecvQueue { return &RecvQueue{newSlots(ring, 0)} }

// Post fills the next slot, which must be free, and returns its index.
func (q *RecvQueue) Post(buffers ...Data) int {
	index := q.Index(uint16(q.counter))
	q.fill(uint16(q.counter), buffers)
	return index
}

// A SharedQueue is a receive queue that queue pairs share. Its slots complete
// in any order, so the free ones form a list that the device follows.
type SharedQueue struct {
	slots
	head, tail uint16 // of the free slots; the tail is never posted
}

// NewSharedQueue sets a queue up on its memory, and links its slots.
func NewSharedQueue(ring Ring) *SharedQueue {
	q := &SharedQueue{slots: newSlots(ring, 1)}
	q.head = uint16(q.counter) & q.mask
	q.tail = (q.head - 1) & q.mask
	for i := range ring.Entries {
		*q.link(uint16(i)) = bits.ReverseBytes16(uint16(i+1) & q.mask)
	}
	return q
}

// slot returns the first segments of a slot, whose index must be masked.
func (q *SharedQueue) slot(index uint16) *[2]Segment {
	return (*[2]Segment)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(q.segments)), int(index)*q.stride*SegmentSize))
}

func (q *SharedQueue) link(index uint16) *uint16 { return q.slot(index)[0].link() }

// Full reports whether no slot is free.
func (q *SharedQueue) Full() bool { return q.head == q.tail }

// Post fills a free slot, and returns its index.
func (q *SharedQueue) Post(buffers ...Data) int {
	index := q.head
	q.head = bits.ReverseBytes16(*q.link(index)) & q.mask
	q.fill(index, buffers)
	return int(index)
}

// Free takes back the slot that a CQE's counter names.
func (q *SharedQueue) Free(counter uint16) {
	last, index := q.link(q.tail), counter&q.mask
	q.tail, *last = index, bits.ReverseBytes16(index)
}

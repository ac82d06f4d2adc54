package mlx5hw

import (
	"math/bits"
	"unsafe"

	"github.com/gouct/gouct/internal/mem"
)

// A SendQueue is the producer's side of a send queue.
//
// A WQE of any size is built with Begin and finished with WQE.Commit. One that
// fits a block can instead be taken with Claim and filled in place.
// Either way the device learns of it at the next Ring.
type SendQueue struct {
	buf      []byte
	record   *uint32
	register *Register
	qpn      uint64 // in its place in a control segment's first word
	mask     uint64
	head     uint64 // counts blocks
	// The bounds of the newest WQE that did not come from Claim.
	builtStart, builtEnd uint64
}

// Init sets the queue up on its memory. Queues of one goroutine may share a
// register.
func (q *SendQueue) Init(ring Ring, qpn uint32, register *Register) {
	*q = SendQueue{
		buf:      ring.Buf[:ring.Entries*BlockSize],
		record:   mem.Uint32(ring.Record),
		register: register,
		qpn:      bits.ReverseBytes64(uint64(qpn&0xffffff) << 8),
		mask:     uint64(ring.Entries - 1),
		head:     uint64(ring.Start),
	}
}

// Head returns the counter that the next WQE will have.
func (q *SendQueue) Head() uint16 { return uint16(q.head) }

// Claim adds a WQE of size bytes, at most a block, and returns it with its
// control segment written. The caller fills in the rest before the doorbell.
func (q *SendQueue) Claim(op Opcode, size int, flags Flags) *Block {
	b := (*Block)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(q.buf)), q.head&q.mask*BlockSize))
	b[0] = Segment{q.control(op, size), uint64(flags) << 24}
	*(*uint16)(unsafe.Add(unsafe.Pointer(b), 1)) = bits.ReverseBytes16(uint16(q.head))
	q.head++
	return b
}

// control returns the first word of a control segment, without its counter.
func (q *SendQueue) control(op Opcode, size int) uint64 {
	return q.qpn | uint64(uint8(op))<<24 | uint64(size+SegmentSize-1)/SegmentSize<<56
}

// Signal adds Signaled to the WQE that starts in b, before its doorbell.
func (b *Block) Signal() { b[0][1] |= uint64(Signaled) << 24 }

// Draft makes q an empty queue that no device reads, on which one WQE can be built
// for a later Repost.
func (q *SendQueue) Draft(blocks []Block) {
	*q = SendQueue{buf: unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(blocks))), len(blocks)*BlockSize), mask: uint64(len(blocks) - 1)}
}

// Repost adds a copy of the WQE that starts in the first of blocks.
func (q *SendQueue) Repost(blocks []Block) {
	const placeBits = 0x00ffffff_00ffff00 // the queue pair's number and the counter
	start, control := q.head, blocks[0][0][0]
	for i := range (control>>56&MaxSegments + segmentsPerBlock - 1) / segmentsPerBlock {
		*blockAt(q.buf, q.head&q.mask) = blocks[i]
		q.head++
	}
	blockAt(q.buf, start&q.mask)[0][0] = control&^placeBits | q.qpn | uint64(bits.ReverseBytes16(uint16(start)))<<8
	q.builtStart, q.builtEnd = start, q.head
}

// newest returns the start of the newest WQE.
func (q *SendQueue) newest() uint64 {
	if q.builtEnd == q.head {
		return q.builtStart
	}
	return q.head - 1
}

// Newest returns the first block of the newest WQE.
func (q *SendQueue) Newest() *Block { return blockAt(q.buf, q.newest()&q.mask) }

// Ring rings the doorbell for the one WQE since the last ring, by BlueFlame if
// it fits the register.
func (q *SendQueue) Ring() {
	start := q.newest()
	ring(q, blockAt(q.buf, start&q.mask), q.head-start)
}

// RingBatch rings one plain doorbell for all the WQEs since the last ring.
func (q *SendQueue) RingBatch() { ring(q, q.Newest(), plainDoorbell) }

// segment returns the i'th segment of the WQE with the given counter.
func (q *SendQueue) segment(counter uint16, i int) *Segment {
	return segmentAt(q.buf, (uint64(counter)*BlockSize+uint64(i)*SegmentSize)&uint64(len(q.buf)-1))
}

// size returns the number of segments in the WQE with the given counter.
func (q *SendQueue) size(counter uint16) int {
	return int(q.segment(counter, 0)[0] >> 56 & MaxSegments)
}

// End returns the counter after a WQE that a CQE names, and that has not been
// overwritten yet.
func (q *SendQueue) End(counter uint16) uint16 {
	return counter + uint16((q.size(counter)+segmentsPerBlock-1)/segmentsPerBlock)
}

// Bytes returns a copy, unwrapped, of the WQE with the given counter.
func (q *SendQueue) Bytes(counter uint16) []byte {
	var wqe []byte
	for i := range max(q.size(counter), 1) {
		wqe = append(wqe, q.segment(counter, i).bytes()[:]...)
	}
	return wqe
}

// scatter fills the memory of a data segment, and returns what did not fit.
func scatter(s *Segment, data []byte) []byte {
	d := s.data()
	if d.Length == 0 {
		return data
	}
	return data[copy(mem.At(d.Addr, min(int(d.Length), len(data))), data):]
}

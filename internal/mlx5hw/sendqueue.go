package mlx5hw

import (
	"math/bits"

	"github.com/gouct/gouct/internal/mem"
)

// A SendQueue is the producer's side of a send queue.
//
// A WQE of any size is built with Begin and finished with WQE.Commit. One that
// fits a block can instead be filled in at Next and finished with CommitBlock.
// Either way the device learns of it at the next Ring.
type SendQueue struct {
	buf      []byte
	record   *uint32
	register *Register
	qpn      uint64 // in its place in a control segment's first word
	mask     uint16
	head     uint16 // counts blocks
	last     uint16 // head before the newest WQE
}

// Init sets the queue up on its memory. Queues of one goroutine may share a
// register.
func (q *SendQueue) Init(ring Ring, qpn uint32, register *Register) {
	*q = SendQueue{
		buf:      ring.Buf[:ring.Entries*BlockSize],
		record:   mem.Uint32(ring.Record),
		register: register,
		qpn:      bits.ReverseBytes64(uint64(qpn&0xffffff) << 8),
		mask:     uint16(ring.Entries - 1),
		head:     uint16(ring.Start),
		last:     uint16(ring.Start),
	}
}

// Head returns the counter that the next WQE will have.
func (q *SendQueue) Head() uint16 { return q.head }

// Next returns the first block of the next WQE.
func (q *SendQueue) Next() *Block { return blockAt(q.buf, q.head&q.mask) }

// A Control is the part of a control segment's first word that is the same for
// all WQEs of one opcode and size.
type Control uint64

// ControlOf returns the Control of a WQE of size bytes.
func ControlOf(op Opcode, size int) Control {
	return Control(op>>8) | Control(op&0xff)<<24 | Control(size+SegmentSize-1)/SegmentSize<<56
}

// CommitBlock finishes a WQE that lies within b, the block from Next.
func (q *SendQueue) CommitBlock(b *Block, control Control, flags Flags) {
	b[0][0] = uint64(bits.ReverseBytes32(uint32(q.head)<<8)) | q.qpn | uint64(control)
	b[0][1] = uint64(flags) << 24
	q.last = q.head
	q.head++
}

// RingBlock rings the doorbell for b, the one WQE since the last ring.
func (q *SendQueue) RingBlock(b *Block) { ring(q, b, 1) }

// Ring rings the doorbell for the one WQE since the last ring, by BlueFlame if
// it fits the register.
func (q *SendQueue) Ring() { ring(q, blockAt(q.buf, q.last&q.mask), uint64(q.head-q.last)) }

// RingBatch rings one plain doorbell for all the WQEs since the last ring.
func (q *SendQueue) RingBatch() { ring(q, blockAt(q.buf, q.last&q.mask), plainDoorbell) }

// segment returns the i'th segment of the WQE with the given counter.
func (q *SendQueue) segment(counter uint16, i int) *Segment {
	return &blockAt(q.buf, (counter+uint16(uint(i)/segmentsPerBlock))&q.mask)[uint(i)%segmentsPerBlock]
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

// Scatter copies the reply to a read or atomic, which came inside its CQE, to
// the buffers that its WQE names. They must still be mapped. It reports whether
// the reply fits them.
func (q *SendQueue) Scatter(counter uint16, reply []byte) bool {
	size := q.size(counter)
	var first int
	switch Opcode(q.segment(counter, 0).bytes()[3]) {
	case OpRead:
		first = 2
	case OpCompareSwap, OpFetchAdd, OpMaskedSwap, OpMaskedAdd:
		first = size - 1
	default:
		return false
	}
	for i := first; i < size && len(reply) > 0; i++ {
		reply = scatter(q.segment(counter, i), reply)
	}
	return len(reply) == 0
}

// scatter fills the memory of a data segment, and returns what did not fit.
func scatter(s *Segment, data []byte) []byte {
	d := s.data()
	if d.Length == 0 {
		return data
	}
	return data[copy(mem.At(d.Addr, min(int(d.Length), len(data))), data):]
}

package mlx5hw

import "math/bits"

// A WQE is a send queue entry being built in place. Its methods append
// segments, wrapping around the end of the ring.
type WQE struct {
	q        *SendQueue
	segments int
}

// Begin starts a WQE. Until Commit the queue is unchanged, but for free blocks.
func (q *SendQueue) Begin() WQE { return WQE{q, 1} }

func (w *WQE) add() *Segment {
	w.segments++
	return w.q.segment(w.q.head, w.segments-1)
}

// Commit writes the control segment, and returns the number of blocks taken.
// imm is the immediate, or the key to invalidate.
func (w *WQE) Commit(op Opcode, flags Flags, imm uint32) int {
	q, blocks := w.q, (w.segments+segmentsPerBlock-1)/segmentsPerBlock
	b := q.Next()
	q.CommitBlock(b, ControlOf(op, w.segments*SegmentSize), flags)
	b[0][1] |= bits.ReverseBytes64(uint64(imm))
	q.head += uint16(blocks - 1)
	return blocks
}

// Remote appends the target of a write, read or atomic.
func (w *WQE) Remote(addr uint64, key uint32) { w.add().SetRemote(addr, key) }

// XRC appends the number of the target's shared receive queue.
func (w *WQE) XRC(srq uint32) { *w.add() = Segment{uint64(bits.ReverseBytes32(srq))} }

// Data appends a pointer to registered memory, unless that is empty.
func (w *WQE) Data(d Data) {
	if d.Length != 0 {
		w.add().SetData(d.Addr, d.Length, d.Key)
	}
}

// Inline appends a copy of parts, joined, unless they are empty.
func (w *WQE) Inline(parts ...[]byte) {
	length := 0
	for _, part := range parts {
		length += len(part)
	}
	if length == 0 {
		return
	}
	q := w.q
	at := int(q.head&q.mask)*BlockSize + w.segments*SegmentSize + InlineHeaderSize
	w.add().SetInline(length, 0)
	w.segments += (length + InlineHeaderSize - 1) / SegmentSize
	for _, part := range parts {
		at &= len(q.buf) - 1
		if n := copy(q.buf[at:], part); n < len(part) {
			copy(q.buf, part[n:])
		}
		at += len(part)
	}
}

// FetchAdd appends the operand of OpFetchAdd, and returns that opcode.
func (w *WQE) FetchAdd(add uint64) Opcode {
	w.add().SetOperands(add, 0)
	return OpFetchAdd
}

// CompareSwap appends the operands of OpCompareSwap, and returns that opcode.
func (w *WQE) CompareSwap(compare, swap uint64) Opcode {
	w.add().SetOperands(swap, compare)
	return OpCompareSwap
}

// MaskedAdd appends the operands of an addition on size 4 or 8 bytes that
// carries out of no bit set in boundaries, and returns its opcode.
func (w *WQE) MaskedAdd(size int, add, boundaries uint64) Opcode {
	if size == 4 {
		w.add().SetOperands(pair32(add, boundaries), 0)
		return OpMaskedAdd | modifier32
	}
	w.add().SetOperands(add, boundaries)
	return OpMaskedAdd | modifier64
}

// MaskedSwap appends the operands of an operation on size 4 or 8 bytes that
// takes the swapMask bits from swap if the compareMask bits equal compare's,
// and returns its opcode.
func (w *WQE) MaskedSwap(size int, compare, compareMask, swap, swapMask uint64) Opcode {
	if size == 4 {
		w.add().SetOperands(pair32(swap, compare), pair32(swapMask, compareMask))
		return OpMaskedSwap | modifier32
	}
	w.add().SetOperands(swap, compare)
	w.add().SetOperands(swapMask, compareMask)
	return OpMaskedSwap | modifier64
}

func pair32(first, second uint64) uint64 { return first<<32 | second&0xffffffff }

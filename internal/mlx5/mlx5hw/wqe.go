package mlx5hw

import "math/bits"

// A WQE is a send queue entry being built in place. Its methods append
// segments, wrapping around the end of the ring.
type WQE struct {
	q   *SendQueue
	end uint64 // counts bytes, as the queue's head counts blocks
}

// Begin starts a WQE. Until Commit the queue is unchanged, but for free blocks.
func (q *SendQueue) Begin() WQE { return WQE{q, q.head*BlockSize + SegmentSize} }

func (w *WQE) add() *Segment {
	w.end += SegmentSize
	return segmentAt(w.q.buf, (w.end-SegmentSize)&uint64(len(w.q.buf)-1))
}

// Commit writes the control segment, and returns the number of blocks taken.
// imm is the immediate, or the key to invalidate.
func (w *WQE) Commit(op Opcode, flags Flags, imm uint32) int {
	q, start, end := w.q, w.q.head, (w.end+BlockSize-1)/BlockSize
	b := q.Claim(op, int(w.end-start*BlockSize), flags)
	b[0][0] |= uint64(op >> 8)
	b[0][1] |= bits.ReverseBytes64(uint64(imm))
	q.head, q.builtStart, q.builtEnd = end, start, end
	return int(end - start)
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
	at := w.end + InlineHeaderSize
	w.add().SetInlineLength(length)
	w.end = (at + uint64(length) + SegmentSize - 1) &^ (SegmentSize - 1)
	for _, part := range parts {
		if len(part) > 0 {
			w.q.write(at, part)
			at += uint64(len(part))
		}
	}
}

// write copies data to the ring at a position that counts bytes.
func (q *SendQueue) write(at uint64, data []byte) {
	if n := copy(q.buf[at&uint64(len(q.buf)-1):], data); n < len(data) {
		copy(q.buf, data[n:])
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

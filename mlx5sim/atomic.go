package mlx5sim

import (
	"encoding/binary"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// atomicOp is an atomic operation in its masked form, of which the standard two
// are special cases.
type atomicOp struct {
	size   int
	masked bool
	add    bool
	value  uint64 // to add, or to swap in

	boundaries                     uint64 // bits that no carry leaves
	compare, compareMask, swapMask uint64
}

// The modifier of a masked atomic gives its size.
const (
	opmodAtomic32 = 0x08
	opmodAtomic64 = 0x09
)

func (r *request) parseAtomic(opmod uint8) bool {
	op := atomicOp{
		size: 8, masked: opmod != 0, add: r.op == opFetchAdd || r.op == opMaskedFetchAdd,
		compareMask: ^uint64(0), swapMask: ^uint64(0),
	}
	length := segmentSize
	switch {
	case r.op == opCompareSwap || r.op == opFetchAdd:
	case opmod == opmodAtomic32:
		op.size = 4
	case opmod != opmodAtomic64:
		return false
	case !op.add:
		length *= 2
	}
	b := r.next(length)
	if b == nil {
		return false
	}
	operand := func(i int) uint64 {
		if op.size == 4 {
			return uint64(be.Uint32(b[4*i:]))
		}
		return be.Uint64(b[8*i:])
	}
	op.value, op.compare = operand(0), operand(1)
	if op.masked && op.add {
		op.boundaries = operand(1)
	} else if op.masked {
		op.swapMask, op.compareMask = operand(2), operand(3)
	}
	r.atomic = op
	return true
}

// allowedBy reports whether a responder's atomic mode has the operation.
func (op *atomicOp) allowedBy(mode uint32) bool {
	switch {
	case !op.masked:
		return mode >= mlx5ifc.AtomicModeIBComp
	case op.size == 8:
		return mode >= mlx5ifc.AtomicModeCX
	}
	return mode >= mlx5ifc.AtomicMode8B
}

// apply changes the integer in target, and returns its old value. Like a
// card's, the change is atomic among adapters but not against a CPU.
func (op *atomicOp) apply(target *iovec) (old uint64) {
	var b [8]byte
	target.read(b[:op.size])
	old = binary.LittleEndian.Uint64(b[:])
	var result uint64
	switch {
	case op.add:
		result = (old&^op.boundaries + op.value&^op.boundaries) ^ (old^op.value)&op.boundaries
	case (old^op.compare)&op.compareMask == 0:
		result = old&^op.swapMask | op.value&op.swapMask
	default:
		return old
	}
	binary.LittleEndian.PutUint64(b[:], result)
	target.write(b[:op.size])
	return old
}

// deliverOldValue puts what an atomic found in its CQE, if it is within that
// limit, and else in its buffer.
func (a *Adapter) deliverOldValue(e *sendEntry, entry *cqe, limit int, buffer *iovec) {
	b, inCQE := a.fabric.reply[:], e.length <= limit
	switch {
	case e.length == 4:
		be.PutUint32(b, uint32(e.old))
	case a.cfg.BigEndianAtomics, inCQE && !a.cfg.PlainCQEReplies:
		be.PutUint64(b, e.old)
	default:
		binary.LittleEndian.PutUint64(b, e.old)
	}
	reply := a.fabric.remote.reset()
	reply.add(b[:e.length])
	if !entry.scatter(reply, limit) {
		buffer.fill(reply)
	}
}

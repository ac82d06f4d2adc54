package mlx5hw

import (
	"math/bits"
	"unsafe"
)

// TemplateBlocks is the longest WQE that a TemplateQueue builds.
const TemplateBlocks = 4

// A TemplateQueue is a SendQueue with a faster way to post. The WQE is built outside the
// ring, in a template that keeps the peer's address from one post to the next, and Post
// copies it to the ring and to the doorbell at once. So the builder need not know how long
// the address is, nor where the ring ends. It must not be copied.
type TemplateQueue struct {
	template [TemplateBlocks]Block
	SendQueue
	body       *Block // what follows the control segment and the address
	offsetMask uint64 // of bytes in the ring
	// The most segments that Post writes to the register, and the same up to a block, so
	// that one comparison finds the commonest case.
	blueFlame, oneBlock uint64
	deferring           bool
}

// Init is SendQueue.Init, for WQEs without an address.
func (q *TemplateQueue) Init(ring Ring, qpn uint32, register *Register) {
	q.SendQueue.Init(ring, qpn, register)
	q.body = (*Block)(unsafe.Pointer(&q.template[0][1]))
	q.offsetMask = uint64(len(q.buf) - 1)
	clear(ring.Record[:2]) // a counter has 16 bits, and Post may write only those
	q.DeferRings(false)
}

// SetAddress gives all later WQEs an address vector. It outdates the queue's forms.
func (q *TemplateQueue) SetAddress(av *AddressVector) {
	*(*AddressVector)(q.template[0][1:]) = *av
	q.body = &q.template[1]
	if av.Compact() {
		q.body = (*Block)(unsafe.Pointer(&q.template[0][2]))
	}
}

// DeferRings says whether Post leaves the doorbell to a later Ring or RingBatch.
func (q *TemplateQueue) DeferRings(deferring bool) {
	q.deferring, q.blueFlame = deferring, q.register.maxBlocks*segmentsPerBlock
	if deferring {
		q.blueFlame = 0
	}
	q.oneBlock = min(q.blueFlame, segmentsPerBlock)
}

// A Form is what is the same in all of a queue's WQEs for one operation.
type Form struct {
	control Segment
	// Blocks is the length without inline data.
	Blocks int
	size   uint // in bytes, padded for rounding up to segments
}

// Form returns the form of WQEs whose body has size bytes before any inline data.
func (q *TemplateQueue) Form(op Opcode, flags Flags, imm uint32, size int) Form {
	size += int(uintptr(unsafe.Pointer(q.body)) - uintptr(unsafe.Pointer(&q.template)))
	return Form{
		control: Segment{q.control(op, size), uint64(flags)<<24 | bits.ReverseBytes64(uint64(imm))},
		size:    uint(size + SegmentSize - 1), Blocks: (size + BlockSize - 1) / BlockSize,
	}
}

// Start starts a WQE in the template, and returns its body to fill in.
func (q *TemplateQueue) Start(f *Form) *Block {
	q.template[0][0] = f.control
	return q.body
}

// Extend follows Start for a WQE that ends with n bytes of inline data, and returns its
// length. The data may run past the body's first block, but not past TemplateBlocks.
func (q *TemplateQueue) Extend(f *Form, n int) (blocks int) {
	segments := (f.size + uint(n)) / SegmentSize
	q.template[0][0].bytes()[7] = byte(segments)
	return int((segments + segmentsPerBlock - 1) / segmentsPerBlock)
}

// Signal adds Signaled to the WQE in the template.
func (q *TemplateQueue) Signal() { q.template[0].Signal() }

// Post adds the WQE in the template to the queue, and rings as Ring does. It needs CanPost.
//
//go:noescape
func Post(q *TemplateQueue)

// LongData is the least that PostLong takes, and more than Block.Fill copies quickly.
const LongData = 32

// PostLong is Post after a copy of data to dst, a place in the template.
//
//go:noescape
func PostLong(q *TemplateQueue, dst *byte, data []byte)

// CanPost reports whether this CPU has the instructions that Post uses.
func CanPost() bool { return canPost }

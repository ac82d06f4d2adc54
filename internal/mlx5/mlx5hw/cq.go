package mlx5hw

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/gouct/gouct/internal/mem"
)

// A CompletionQueue is the consumer's side of a CQ.
type CompletionQueue struct {
	first        unsafe.Pointer // entry 0's CQE: its last 64 bytes
	index        uint32         // counts the entries consumed
	mask, stride uint32
	lapShift     uint32 // brings the index's lap, which the owner bit follows, down to bit 0
	record       *uint32

	armRecord *uint32
	armBell   *uint64
	number    uint32
	sequence  uint32 // counts completion events
}

const (
	armOffset = 0x20 // of the CQ doorbell in a UAR page
	indexMask = 0xffffff
)

// Init sets the queue up on its memory. uar is the page that arms it.
func (q *CompletionQueue) Init(ring Ring, number uint32, uar []byte) {
	*q = CompletionQueue{
		first:     unsafe.Pointer(&ring.Buf[:ring.Entries*ring.Stride][ring.Stride-CQESize]),
		index:     ring.Start,
		mask:      uint32(ring.Entries - 1),
		lapShift:  uint32(bits.TrailingZeros(uint(ring.Entries))),
		stride:    uint32(ring.Stride),
		record:    mem.Uint32(ring.Record),
		armRecord: mem.Uint32(ring.Record[4:]),
		armBell:   mem.Uint64(uar[armOffset:]),
		number:    number,
	}
}

// Peek returns the oldest entry, or nil if the device has not written it. It
// stays valid until Consume and Publish.
func (q *CompletionQueue) Peek() *CQE {
	cqe := (*CQE)(unsafe.Add(q.first, q.index&q.mask*q.stride))
	last := atomic.LoadUint32((*uint32)(unsafe.Pointer(&cqe[CQESize-4])))
	if (last>>24^q.index>>(q.lapShift&31))&1 != 0 || last >= uint32(KindInvalid)<<28 {
		return nil
	}
	fromDeviceBarrier()
	return cqe
}

// Fits reports whether an entry that has a payload claims no more than it can hold.
func (q *CompletionQueue) Fits(cqe *CQE) bool {
	return cqe.Length() <= cqe.room() && 2*cqe.room() <= q.stride
}

// Scattered returns the payload that came inside the entry from Peek, or nil.
// ok is false if that does not fit.
func (q *CompletionQueue) Scattered(cqe *CQE) (payload []byte, ok bool) {
	if !cqe.HasPayload() || !q.Fits(cqe) {
		return nil, !cqe.HasPayload()
	}
	return (*[BlockSize]byte)(cqe.payload())[:cqe.Length()], true
}

// payload returns where the payload starts: in the CQE or, if it takes all 64
// bytes, in the half of the entry before it.
func (c *CQE) payload() unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(c), -int(c.room()&CQESize))
}

// CopyPayload copies a payload that Fits to the start of dst, with whatever
// follows it in the entry. It goes by segments, which the compiler moves inline.
func (c *CQE) CopyPayload(dst *[BlockSize]byte) {
	to, from := (*Block)(unsafe.Pointer(dst)), (*Block)(c.payload())
	to[0] = from[0]
	to[1] = from[1]
	to[2] = from[2]
	to[3] = from[3]
}

// Consume moves past the entry from Peek.
func (q *CompletionQueue) Consume() { q.index++ }

// Index returns the number of the next entry.
func (q *CompletionQueue) Index() uint32 { return q.index }

// Publish lets the device reuse the entries consumed.
func (q *CompletionQueue) Publish() {
	fromDeviceBarrier()
	*q.record = bits.ReverseBytes32(q.index & indexMask)
}

// Arm asks for one event when the queue has an entry that is not consumed; with
// solicitedOnly, an entry of a solicited message or an error.
func (q *CompletionQueue) Arm(solicitedOnly bool) {
	word := q.sequence&3<<28 | q.index&indexMask
	if solicitedOnly {
		word |= 1 << 24
	}
	*q.armRecord = bits.ReverseBytes32(word)
	writeRegister(q.armBell, bits.ReverseBytes64(uint64(word)<<32|uint64(q.number)))
}

// EventRead must follow each completion event, or the device takes the next Arm
// for a repeat.
func (q *CompletionQueue) EventRead() { q.sequence++ }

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
	cqe, lap := (*CQE)(unsafe.Add(q.first, q.index&q.mask*q.stride)), q.index>>(q.lapShift&31)
	last := atomic.LoadUint32((*uint32)(unsafe.Pointer(&cqe[CQESize-4])))
	if (last>>24^lap)&1 != 0 || last >= uint32(KindInvalid)<<28 {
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
	return cqe.Payload(), true
}

// Payload returns a payload that Fits. It starts in the CQE or, if it has all 64 bytes, in
// the half of the entry before it.
func (c *CQE) Payload() []byte {
	return (*[CQESize]byte)(unsafe.Add(unsafe.Pointer(c), -int(c.room()&CQESize)))[:c.Length()]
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

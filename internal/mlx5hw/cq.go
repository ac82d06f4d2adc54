package mlx5hw

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/gouct/gouct/internal/mem"
)

// A CompletionQueue is the consumer's side of a CQ.
type CompletionQueue struct {
	first           unsafe.Pointer // entry 0's CQE: its last 64 bytes
	index           uint32         // counts the entries consumed
	entries, stride uint32
	record          *uint32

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
		entries:   uint32(ring.Entries),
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
	cqe := (*CQE)(unsafe.Add(q.first, q.index&(q.entries-1)*q.stride))
	opOwn := atomic.LoadUint32((*uint32)(unsafe.Pointer(&cqe[CQESize-4]))) >> 24
	if (opOwn&1 != 0) != (q.index&q.entries != 0) || Kind(opOwn>>4) == KindInvalid {
		return nil
	}
	fromDeviceBarrier()
	return cqe
}

// room returns where a payload inside the entry is, whole, or nil.
func (q *CompletionQueue) room(cqe *CQE) []byte {
	switch format := cqe.format(); {
	case format == formatScatter32:
		return cqe[:32]
	case format == formatScatter64 && q.stride > CQESize:
		return (*[64]byte)(unsafe.Add(unsafe.Pointer(cqe), -CQESize))[:]
	}
	return nil
}

// Scattered returns the payload that came inside the entry from Peek, or nil.
// ok is false if the entry claims more than it can hold.
func (q *CompletionQueue) Scattered(cqe *CQE) (payload []byte, ok bool) {
	if room := q.room(cqe); room != nil && cqe.Length() <= uint32(len(room)) {
		return room[:cqe.Length()], true
	}
	return nil, !cqe.HasPayload()
}

// CopyScattered is Scattered for an entry that has a payload. It copies that to
// the start of dst, with whatever follows it in the entry.
func (q *CompletionQueue) CopyScattered(cqe *CQE, dst *[64]byte) (ok bool) {
	room := q.room(cqe)
	if len(room) == len(dst) {
		*dst = [64]byte(room)
	} else if room != nil {
		*(*[32]byte)(dst[:]) = [32]byte(room)
	}
	return room != nil && cqe.Length() <= uint32(len(room))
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

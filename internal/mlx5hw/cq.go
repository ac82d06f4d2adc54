package mlx5hw

import (
	"math/bits"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
)

// A CompletionQueue is the consumer's side of a CQ.
type CompletionQueue struct {
	buf        []byte
	index      uint32 // counts the entries consumed
	entriesLog uint8
	strideLog  uint8
	record     *uint32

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
		buf:        ring.Buf[:ring.Entries*ring.Stride],
		index:      ring.Start,
		entriesLog: uint8(bits.TrailingZeros(uint(ring.Entries))),
		strideLog:  uint8(bits.TrailingZeros(uint(ring.Stride))),
		record:     mem.Uint32(ring.Record),
		armRecord:  mem.Uint32(ring.Record[4:]),
		armBell:    mem.Uint64(uar[armOffset:]),
		number:     number,
	}
}

// end returns the offset just past the oldest entry, whose last 64 bytes are
// the CQE.
func (q *CompletionQueue) end() int {
	return int(q.index<<(q.strideLog&31))&(len(q.buf)-1) + 1<<(q.strideLog&31)
}

// Peek returns the oldest entry, or nil if the device has not written it. It
// stays valid until Consume and Publish.
func (q *CompletionQueue) Peek() *CQE {
	cqe := (*CQE)(q.buf[q.end()-CQESize:])
	opOwn := atomic.LoadUint32(mem.Uint32(cqe[CQESize-4:])) >> 24
	if (opOwn^q.index>>(q.entriesLog&31))&1 != 0 || Kind(opOwn>>4) == KindInvalid {
		return nil
	}
	fromDeviceBarrier()
	return cqe
}

// Scattered returns the payload that came inside the entry from Peek, or nil.
// ok is false if the entry claims more than it can hold.
func (q *CompletionQueue) Scattered(cqe *CQE) (payload []byte, ok bool) {
	switch cqe.format() {
	case formatPlain:
		return nil, true
	case formatScatter32:
		payload = cqe[:32]
	case formatScatter64:
		if end := q.end(); 1<<q.strideLog > CQESize {
			payload = q.buf[end-2*CQESize : end-CQESize]
		}
	}
	if payload == nil || cqe.Length() > uint32(len(payload)) {
		return nil, false
	}
	return payload[:cqe.Length()], true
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

package mlx5hw

import (
	"math/bits"
	"unsafe"
)

// Ends is what a run of reads or writes has in common. Base leads from an offset to its remote
// address, and Shift from a buffer's address to the device's. The keys' bytes are reversed.
type Ends struct {
	Base, Shift         uint64
	RemoteKey, LocalKey uint32
}

// A span is a buffer that is not empty, and its offset at the peer.
type span = struct {
	Data   []byte
	Offset uint64
}

// AddTransfers is Claim, and the rest of an unsignaled read or write, for each span.
func AddTransfers[S ~span](q *SendQueue, op Opcode, spans []S, ends Ends) {
	addTransfers(q, q.control(op, 3*SegmentSize), unsafe.Slice((*span)(unsafe.Pointer(unsafe.SliceData(spans))), len(spans)), &ends)
}

func addTransfers(q *SendQueue, control uint64, spans []span, ends *Ends) {
	ring, mask, head := unsafe.Pointer(unsafe.SliceData(q.buf)), q.mask, q.head
	q.head += uint64(len(spans))
	for _, s := range spans {
		b := (*Block)(unsafe.Add(ring, head&mask*BlockSize))
		b[0] = Segment{control}
		*(*uint16)(unsafe.Add(unsafe.Pointer(b), 1)) = bits.ReverseBytes16(uint16(head))
		b[1].SetSwappedRemote(ends.Base+s.Offset, ends.RemoteKey)
		b[2].SetSwappedData(uint64(uintptr(unsafe.Pointer(unsafe.SliceData(s.Data))))+ends.Shift, uint32(len(s.Data)), ends.LocalKey)
		head++
	}
}

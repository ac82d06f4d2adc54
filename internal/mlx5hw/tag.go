package mlx5hw

import "encoding/binary"

// A TagOp is the first byte of every message to a tag matching queue.
type TagOp uint8

// The kinds of message.
const (
	TagNone TagOp = iota
	TagRendezvous
	TagFin
	TagEager
)

// The sizes of the headers that a matching device parses.
const (
	TagHeaderSize        = 16
	RendezvousHeaderSize = 16
)

// A TagHeader starts every message but those of TagNone.
type TagHeader struct {
	Op      TagOp
	Context uint32
	Tag     uint64
}

// Put writes the header to the start of b.
func (h TagHeader) Put(b []byte) {
	binary.BigEndian.PutUint64(b, uint64(h.Op)<<56|uint64(h.Context))
	binary.BigEndian.PutUint64(b[8:], h.Tag)
}

// ParseTagHeader reads the header at the start of b.
func ParseTagHeader(b []byte) TagHeader {
	return TagHeader{TagOp(b[0]), binary.BigEndian.Uint32(b[4:]), binary.BigEndian.Uint64(b[8:])}
}

// PutRendezvous writes the header that follows the TagHeader of a rendezvous,
// and tells the receiver what to read.
func PutRendezvous(b []byte, source Data) {
	binary.BigEndian.PutUint64(b, source.Addr)
	binary.BigEndian.PutUint64(b[8:], pair32(uint64(source.Key), uint64(source.Length)))
}

// ParseRendezvous reads what PutRendezvous wrote.
func ParseRendezvous(b []byte) Data {
	return Data{Addr: binary.BigEndian.Uint64(b), Key: binary.BigEndian.Uint32(b[8:]), Length: binary.BigEndian.Uint32(b[12:])}
}

// A ListAction is what an OpTagList WQE does.
type ListAction uint8

// The actions on a tag list.
const (
	ListSync ListAction = iota
	ListAppend
	ListRemove
)

// A ListOp is an operation on a device's tag list.
type ListOp struct {
	Action ListAction
	// Signaled asks for a CQE on the tag matching queue's CQ.
	Signaled bool
	// Unexpected is how many unexpected messages software has seen, if Counted.
	Counted    bool
	Unexpected uint16
	// Index is the entry to remove. An append fills the list's tail, and Index
	// is the new tail.
	Index     uint16
	Tag, Mask uint64
	// Buffer is where an appended entry receives.
	Buffer Data
}

// TagList appends all the segments of an OpTagList WQE.
func (w *WQE) TagList(op ListOp) {
	first := uint64(op.Action)<<60 | uint64(op.Index)<<32 | uint64(op.Unexpected)
	if op.Signaled {
		first |= 0x80 << 48
	}
	if op.Counted {
		first |= 0x40 << 48
	}
	w.add().SetOperands(first, 0)
	w.add().SetOperands(op.Tag, op.Mask)
	switch {
	case op.Action != ListAppend:
	case op.Buffer.Length == 0:
		w.add().SetData(0, 0, endKey)
	default:
		w.Data(op.Buffer)
	}
}

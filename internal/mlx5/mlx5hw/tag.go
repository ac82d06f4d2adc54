package mlx5hw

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

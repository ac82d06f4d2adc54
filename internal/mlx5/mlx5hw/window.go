package mlx5hw

import "math/bits"

// BindBlocks is the size of a WQE that binds a memory window.
const BindBlocks = 3

// A Window is a key that lets one queue pair's peer reach a part of another key's memory.
type Window struct {
	Key                 uint32 // only its low byte can change
	Addr                uint64 // of its first byte, under Key
	QPN                 uint32
	Target              Data
	Read, Write, Atomic bool
}

// The flags of a UMR request.
const (
	umrInlineList = 1 << 7
	umrMustBeFree = 1 << 5
	umrHasOffset  = 1 << 4
	umrMustBeOurs = 1 << 3 // the key is bound to this queue pair
)

// The fields of a key that a UMR request changes.
const (
	umrLength  = 1 << 0
	umrAddr    = 1 << 6
	umrLowByte = 1 << 13
	umrQPN     = 1 << 14
	umrRights  = 0xf << 18 // local write, and the three remote ones
	umrFree    = 1 << 29
)

// Bind appends the segments of an OpUMR that binds a free window. The immediate is the
// window's key so far.
func (w *WQE) Bind(window Window) {
	const listSegments = BlockSize / SegmentSize // a list fills whole blocks
	var rights uint64
	for i, granted := range [...]bool{window.Read, window.Write, window.Atomic} {
		if granted {
			rights |= 1 << (44 + i)
		}
	}
	w.umrControl(umrMustBeFree, listSegments, umrLength|umrAddr|umrRights)
	w.words(rights|uint64(window.QPN<<8|window.Key&0xff), 0, window.Addr, uint64(window.Target.Length), 0, 0, 0, 0)
	w.words(uint64(window.Target.Length)<<32|uint64(window.Target.Key), window.Target.Addr, 0, 0, 0, 0, 0, 0)
}

// Invalidate appends the segments of an OpUMR that frees a window, whose key is also
// the immediate.
func (w *WQE) Invalidate(key uint32) {
	const free, anyQP = 1 << 62, 0xffffff
	w.umrControl(umrMustBeOurs, 0, 0)
	w.words(free|anyQP<<8|uint64(key&0xff), 0, 0, 0, 0, 0, 0, 0)
}

func (w *WQE) umrControl(check, listSegments, fields uint64) {
	w.words((umrInlineList|umrHasOffset|check)<<56|listSegments<<16, fields|umrLowByte|umrQPN|umrFree, 0, 0, 0, 0)
}

// words appends an even number of big-endian words.
func (w *WQE) words(words ...uint64) {
	for i := 0; i < len(words); i += 2 {
		*w.add() = Segment{bits.ReverseBytes64(words[i]), bits.ReverseBytes64(words[i+1])}
	}
}

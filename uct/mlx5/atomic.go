package mlx5

import (
	"math"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
)

// InfiniBand has only 64-bit fetch-and-add and compare-and-swap. The rest are
// built from the device's masked forms of those two.
const plainAtomics uct.AtomicSet = 1<<uct.AtomicAdd | 1<<uct.AtomicCompareSwap

func atomicsOf(caps devx.AtomicCaps) (set32, set64 uct.AtomicSet) {
	if caps.Masked32 {
		set32 = uct.AllAtomics
	}
	if caps.Plain {
		set64 = plainAtomics
	}
	if caps.Masked64 {
		set64 |= uct.AllAtomics &^ plainAtomics
	}
	return set32, set64
}

// appendAtomic appends the operands of a, and returns its opcode.
func appendAtomic(w *mlx5hw.WQE, a uct.Atomic) mlx5hw.Opcode {
	const all = math.MaxUint64
	size := int(a.Size)
	switch a.Op {
	case uct.AtomicAdd:
		if size == 8 {
			return w.FetchAdd(a.Value)
		}
		return w.MaskedAdd(size, a.Value, 0)
	case uct.AtomicXor: // an addition in which no bit carries
		return w.MaskedAdd(size, a.Value, all)
	case uct.AtomicAnd: // takes the operand's zeros
		return w.MaskedSwap(size, 0, 0, a.Value, ^a.Value)
	case uct.AtomicOr: // takes the operand's ones
		return w.MaskedSwap(size, 0, 0, a.Value, a.Value)
	case uct.AtomicSwap:
		return w.MaskedSwap(size, 0, 0, a.Value, all)
	}
	if size == 8 {
		return w.CompareSwap(a.Compare, a.Value)
	}
	return w.MaskedSwap(size, a.Compare, all, a.Value, all)
}

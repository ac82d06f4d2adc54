package softrma

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
)

// Apply runs a valid atomic operation with the CPU on the aligned word at the
// start of b. It stores the old value in result, in host order, unless that is
// nil.
func Apply(a uct.Atomic, b, result []byte) {
	if a.Size == 8 {
		if old := Apply64(a.Op, mem.Uint64(b), a.Value, a.Compare); result != nil {
			binary.NativeEndian.PutUint64(result, old)
		}
	} else if old := Apply32(a.Op, mem.Uint32(b), uint32(a.Value), uint32(a.Compare)); result != nil {
		binary.NativeEndian.PutUint32(result, old)
	}
}

// sync/atomic is not generic, so each size has its own few lines. A compare-and-swap
// does not load first, which would fetch a contended line twice.

// Apply64 is Apply on a word of 64 bits, and returns the old value.
func Apply64(op uct.AtomicOp, word *uint64, value, compare uint64) uint64 {
	switch op {
	case uct.AtomicAdd:
		return atomic.AddUint64(word, value) - value
	case uct.AtomicSwap:
		return atomic.SwapUint64(word, value)
	case uct.AtomicCompareSwap:
		for !atomic.CompareAndSwapUint64(word, compare, value) {
			if old := atomic.LoadUint64(word); old != compare {
				return old
			}
		}
		return compare
	}
	for {
		old := atomic.LoadUint64(word)
		if next := combine(op, old, value); atomic.CompareAndSwapUint64(word, old, next) {
			return old
		}
	}
}

// Apply32 is Apply64 for 32 bits.
func Apply32(op uct.AtomicOp, word *uint32, value, compare uint32) uint32 {
	switch op {
	case uct.AtomicAdd:
		return atomic.AddUint32(word, value) - value
	case uct.AtomicSwap:
		return atomic.SwapUint32(word, value)
	case uct.AtomicCompareSwap:
		for !atomic.CompareAndSwapUint32(word, compare, value) {
			if old := atomic.LoadUint32(word); old != compare {
				return old
			}
		}
		return compare
	}
	for {
		old := atomic.LoadUint32(word)
		if next := combine(op, old, value); atomic.CompareAndSwapUint32(word, old, next) {
			return old
		}
	}
}

// combine returns what and, or or xor makes of old.
func combine[W uint32 | uint64](op uct.AtomicOp, old, value W) W {
	switch op {
	case uct.AtomicAnd:
		return old & value
	case uct.AtomicOr:
		return old | value
	}
	return old ^ value
}

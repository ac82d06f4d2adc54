// Package atomics carries out a peer's atomic operations with the CPU.
package atomics

import "sync/atomic"

// An Op is an operation, numbered as uct.AtomicOp is.
type Op uint8

// The operations.
const (
	Add Op = iota
	And
	Or
	Xor
	Swap
	CompareSwap
)

// sync/atomic is not generic, so each size has its own few lines. A compare-and-swap
// does not load first, which would fetch a contended line twice.

// Apply64 applies op to a word, and returns the old value.
func Apply64(op Op, word *uint64, value, compare uint64) uint64 {
	switch op {
	case Add:
		return atomic.AddUint64(word, value) - value
	case Swap:
		return atomic.SwapUint64(word, value)
	case CompareSwap:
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
func Apply32(op Op, word *uint32, value, compare uint32) uint32 {
	switch op {
	case Add:
		return atomic.AddUint32(word, value) - value
	case Swap:
		return atomic.SwapUint32(word, value)
	case CompareSwap:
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
func combine[W uint32 | uint64](op Op, old, value W) W {
	switch op {
	case And:
		return old & value
	case Or:
		return old | value
	}
	return old ^ value
}

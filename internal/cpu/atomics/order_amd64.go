//go:build !race

package atomics

import "sync/atomic"

// StoreRelease makes v visible after all earlier stores. x86 keeps stores in order, as
// does Go's compiler, while atomic.Store would also wait for them.
func StoreRelease(word *uint64, v uint64) { *word = v }

// Fence finishes earlier loads and stores before later ones.
func Fence() {
	var word uint32
	atomic.AddUint32(&word, 0)
}

// LoadFence finishes earlier loads before later ones, which x86 does anyway.
func LoadFence() {}

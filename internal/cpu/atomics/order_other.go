//go:build !amd64 || race

package atomics

import "sync/atomic"

// StoreRelease makes v visible after all earlier stores.
func StoreRelease(word *uint64, v uint64) { atomic.StoreUint64(word, v) }

// Fence finishes earlier loads and stores before later atomic ones.
func Fence() {
	var word uint32
	atomic.AddUint32(&word, 0)
}

// LoadFence finishes earlier loads before later atomic ones.
func LoadFence() { Fence() }

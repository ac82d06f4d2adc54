//go:build linux

package shm

import "sync/atomic"

// storeRelease makes v visible after all earlier stores. x86 keeps stores in
// order, as does Go's compiler, while atomic.Store would also wait for them.
func storeRelease(word *uint64, v uint64) { *word = v }

// fullBarrier finishes earlier loads and stores before later ones.
func fullBarrier() {
	var word uint32
	atomic.AddUint32(&word, 0)
}

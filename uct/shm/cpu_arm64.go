//go:build linux

package shm

import "sync/atomic"

// storeRelease makes v visible after all earlier stores.
func storeRelease(word *uint64, v uint64) { atomic.StoreUint64(word, v) }

// fullBarrier finishes earlier loads and stores before later ones.
func fullBarrier()

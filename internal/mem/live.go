package mem

import "sync/atomic"

var live atomic.Int64

// Live returns how many of this package's mappings have not been released, since
// the kernel cannot tell them from the Go heap.
func Live() int { return int(live.Load()) }

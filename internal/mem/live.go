package mem

import "sync/atomic"

var live atomic.Int64

// Live returns how many mappings Map has made and Unmap has not released, since
// the kernel cannot tell them from the Go heap.
func Live() int { return int(live.Load()) }

package atomics

import "sync/atomic"

// StoreFenced stores v in mapped memory before any later atomic load. atomic.StoreUint64
// promises that too, but under the race detector it keeps the promise only on Go's heap.
func StoreFenced(word *uint64, v uint64) { atomic.SwapUint64(word, v) }

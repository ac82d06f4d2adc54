package testenv

import "runtime"

// HeapInUse returns the bytes that live objects take.
func HeapInUse() int {
	runtime.GC()
	runtime.GC() // pools and objects with clean-ups outlive one cycle
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

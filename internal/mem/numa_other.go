//go:build !linux

package mem

// NodeOf knows the NUMA node of no memory on this system.
func NodeOf([]byte) (node int, known bool) { return 0, false }

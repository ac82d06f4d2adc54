//go:build !linux

package locality

// IsNear prefers no NUMA node.
func IsNear(int) bool { return true }

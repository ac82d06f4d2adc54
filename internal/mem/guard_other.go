//go:build !linux

package mem

// writable cannot tell here, which leaves it to Guard.
func writable(*byte) bool { return true }

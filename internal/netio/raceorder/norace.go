//go:build !race

package raceorder

// Enabled says that the race detector is on.
const Enabled = false

// Release goes before a write.
func Release() {}

// Acquire goes after a read.
func Acquire() {}

//go:build !race

package testbed

// Race says that the race detector is on, which makes long runs too slow.
const Race = false

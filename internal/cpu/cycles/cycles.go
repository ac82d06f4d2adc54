// Package cycles reads the processor's constant-rate counter, which costs less
// than reading the time.
package cycles

// Now returns the counter. It orders nothing, and its rate is the machine's: a
// caller learns that by reading Go's clock beside it.
func Now() uint64

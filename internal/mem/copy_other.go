//go:build !amd64 || race

package mem

// Copy is copy, which here has no faster form, or must be seen by the race detector.
func Copy(dst, src []byte) int { return copy(dst, src) }

// HandOver is Copy for a destination that another core has read last and will read next.
func HandOver(dst, src []byte) int { return copy(dst, src) }

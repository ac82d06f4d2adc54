//go:build !race

package mem

import "golang.org/x/sys/cpu"

const (
	// minVector is the length from which a store for each cache line has paid for the
	// call, and minString that from which a string move has paid for its start.
	minVector = 64
	minString = 4 << 10
)

// hasVectors leaves out the first processors with AVX-512, which slow down for it.
var hasVectors = cpu.X86.HasAVX512F && cpu.X86.HasAVX512VBMI2

// Copy is copy for buffers that do not overlap, one of which another core has just
// used or is about to. A string move writes whole cache lines without fetching
// them first, which between cores that share no cache is several times as fast.
func Copy(dst, src []byte) int {
	if len(src) < minVector {
		return copy(dst, src)
	}
	return copyLong(dst, src)
}

func copyLong(dst, src []byte) int {
	switch n := min(len(dst), len(src)); {
	case n >= minString && cpu.X86.HasERMS:
		moveString(&dst[0], &src[0], n)
		return n
	case n >= minVector && hasVectors:
		moveVectors(&dst[0], &src[0], n)
		return n
	}
	return copy(dst, src)
}

//go:noescape
func moveString(dst, src *byte, n int)

// moveVectors needs n to be at least minVector.
//
//go:noescape
func moveVectors(dst, src *byte, n int)

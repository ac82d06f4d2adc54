//go:build !race

package mem

import "golang.org/x/sys/cpu"

const (
	// A string move is up to 30 times slower on AMD's Zen 3 if, by their offsets
	// in a page, the destination leads the source by less than minLead. Copying an
	// aligned buffer in behind a header does just that.
	minLead, leadPage = 32, 4 << 10
)

// Copy is copy for buffers that do not overlap, one of which another core has just
// used or is about to. On most processors a string move writes whole cache lines without
// fetching them first, which between cores that share no cache is several times as fast.
func Copy(dst, src []byte) int {
	if len(src) < MinString {
		return copy(dst, src)
	}
	return copyLong(dst, src)
}

func copyLong(dst, src []byte) int {
	n := min(len(dst), len(src))
	lead := (Addr(dst) - Addr(src)) % leadPage
	if n < MinString || !cpu.X86.HasERMS || 0 < lead && lead < minLead {
		return copy(dst, src)
	}
	moveString(&dst[0], &src[0], n)
	return n
}

//go:noescape
func moveString(dst, src *byte, n int)

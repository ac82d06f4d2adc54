//go:build race

package mlx5sim

import "github.com/gouct/gouct/internal/mem"

// dmaCopy is copy, hidden from the race detector, which cannot see that mapped
// queues order the device's accesses and software's. The built-in reports to it
// even from a function that is exempt.
//
//go:norace
//go:nocheckptr
func dmaCopy(dst, src []byte) int {
	n := min(len(dst), len(src))
	i := 0
	for ; i+8 <= n; i += 8 {
		*mem.Uint64(dst[i:]) = *mem.Uint64(src[i:])
	}
	for ; i < n; i++ {
		dst[i] = src[i]
	}
	return n
}

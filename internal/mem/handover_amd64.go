//go:build !race

package mem

import "golang.org/x/sys/cpu"

const lineSize = 64

// slowToReclaim says that this is AMD's Zen 3 or Zen 4, family 0x19. There even a string move
// waits for the lines that another core has read, and moves only 2 GB/s if that shares no cache.
var slowToReclaim = func() bool {
	const amd = 'A' | 'u'<<8 | 't'<<16 | 'h'<<24 // how "AuthenticAMD" starts
	_, vendor := cpuid(0)
	version, _ := cpuid(1)
	return vendor == amd && version>>8&0xf+version>>20&0xff == 0x19
}()

// HandOver is Copy for a destination that another core has read last and will read next. Where
// taking the lines back is slow, it uses non-temporal stores, which go past the caches.
func HandOver(dst, src []byte) int {
	if len(src) < MinString {
		return copy(dst, src)
	}
	return handOverLong(dst, src)
}

func handOverLong(dst, src []byte) int {
	if !slowToReclaim || !cpu.X86.HasAVX2 {
		return copyLong(dst, src)
	}
	return copyStreaming(dst, src)
}

func copyStreaming(dst, src []byte) int {
	src = src[:min(len(dst), len(src))]
	start := min(int(-Addr(dst)%lineSize), len(src))
	end := start + (len(src)-start)&^(lineSize-1)
	copy(dst, src[:start])
	if start < end {
		streamLines(&dst[start], &src[start], end-start)
	}
	return end + copy(dst[end:], src[end:])
}

// streamLines copies whole lines to an aligned destination. Later stores do not overtake it.
//
//go:noescape
func streamLines(dst, src *byte, n int)

func cpuid(leaf uint32) (eax, ebx uint32)

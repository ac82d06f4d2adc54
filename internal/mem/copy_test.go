package mem_test

import (
	"crypto/rand"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
)

// compareWithBuiltIn copies between buffers of each pair of lengths, to an offset in the destination.
func compareWithBuiltIn(t *testing.T, subject func(dst, src []byte) int, lengths []int, at int) {
	src := make([]byte, slices.Max(lengths)+mem.MinString)
	_, _ = rand.Read(src) // never fails
	for _, from := range lengths {
		for _, to := range lengths {
			got, want := make([]byte, len(src)), make([]byte, len(src))
			require.Equal(t, copy(want[at:][:to], src[5:][:from]), subject(got[at:][:to], src[5:][:from]))
			require.True(t, slices.Equal(want, got))
		}
	}
}

func TestCopyAgreesWithTheBuiltIn(t *testing.T) {
	for _, at := range []int{3, 5, 13} {
		compareWithBuiltIn(t, mem.Copy, []int{0, 1, mem.MinString - 1, mem.MinString, mem.MinString + 1, 65_539}, at)
	}
}

func BenchmarkCopyByLead(b *testing.B) {
	const size = 64 << 10
	buf := make([]byte, 3*size)
	for _, lead := range []int{0, 1, 8, 31, 32, 1000} {
		b.Run(strconv.Itoa(lead), func(b *testing.B) {
			b.SetBytes(size)
			for b.Loop() {
				mem.Copy(buf[size+lead:], buf[:size])
			}
		})
	}
}

func TestCopyShortAgreesWithTheBuiltIn(t *testing.T) {
	src := make([]byte, mem.MaxShort+20)
	_, _ = rand.Read(src) // never fails
	for n := range src {
		got, want := make([]byte, len(src)), make([]byte, len(src))
		copy(want[:mem.MaxShort], src[:n])
		mem.CopyShort((*[mem.MaxShort]byte)(got), src[:n])
		require.Equal(t, want, got)
	}
}

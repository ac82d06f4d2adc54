package mem_test

import (
	"crypto/rand"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
)

func TestCopyAgreesWithTheBuiltIn(t *testing.T) {
	src, lengths := make([]byte, 70_000), []int{0, 1, 4095, 4096, 4097, 65_539}
	_, _ = rand.Read(src) // never fails
	for _, from := range lengths {
		for _, to := range lengths {
			got, want := make([]byte, len(src)), make([]byte, len(src))
			require.Equal(t, copy(want[3:][:to], src[5:][:from]), mem.Copy(got[3:][:to], src[5:][:from]))
			require.True(t, slices.Equal(want, got))
		}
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

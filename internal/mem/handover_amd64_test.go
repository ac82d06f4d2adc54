//go:build !race

package mem

import (
	"crypto/rand"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/cpu"
)

// This calls copyStreaming itself, which HandOver does only on some processors.
func TestStreamingAgreesWithTheBuiltIn(t *testing.T) {
	if !cpu.X86.HasAVX2 {
		t.Skip("the processor lacks AVX2")
	}
	src, lengths := make([]byte, 2*MinString), []int{0, 1, lineSize - 1, lineSize, 2*lineSize - 1, MinString, MinString + 1}
	_, _ = rand.Read(src) // never fails
	for _, from := range lengths {
		for _, to := range lengths {
			for at := range lineSize {
				got, want := make([]byte, len(src)), make([]byte, len(src))
				require.Equal(t, copy(want[at:][:to], src[5:][:from]), copyStreaming(got[at:][:to], src[5:][:from]))
				require.True(t, slices.Equal(want, got))
			}
		}
	}
}

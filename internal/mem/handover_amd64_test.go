//go:build !race

package mem_test

import (
	"testing"

	"golang.org/x/sys/cpu"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/testenv"
)

func TestStreamingAgreesWithTheBuiltIn(t *testing.T) {
	if !cpu.X86.HasAVX2 {
		testenv.Missing(t, "a processor with AVX2")
	}
	lengths := []int{0, 1, mem.LineSize - 1, mem.LineSize, 2*mem.LineSize - 1, mem.MinString, mem.MinString + 1}
	for at := range mem.LineSize {
		compareWithBuiltIn(t, mem.CopyStreaming, lengths, at)
	}
}

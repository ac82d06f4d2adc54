package iova_test

import (
	"math/bits"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/rdma/iova"
)

func TestAnAddressHas42RandomBitsAndKeepsItsPlaceInAHugePage(t *testing.T) {
	const addr, size = 0x7f12_3456_789a, 1 << 40
	var varied uint64
	first := iova.Random(addr, size)
	for range 200 {
		start := iova.Random(addr, size)
		require.EqualValues(t, addr%(2<<20), start%(2<<20))
		require.LessOrEqual(t, start+size, uint64(1<<63))
		varied |= start ^ first
	}
	require.Equal(t, 42, bits.OnesCount64(varied))
}

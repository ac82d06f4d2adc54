package fifo

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestQueueMatchesASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var q Queue[int]
	var want []int
	for i := 1; i < 5000; i++ {
		switch choice := random.IntN(5); {
		case choice < 2 && len(want) > 0:
			require.Equal(t, want[0], q.Pop())
			want = want[1:]
		case choice == 2:
			require.Zero(t, *q.Extend())
			want = append(want, 0)
		default:
			q.Push(i)
			want = append(want, i)
		}
		require.Equal(t, len(want), q.Len())
		if len(want) > 0 {
			at := random.IntN(len(want))
			require.Equal(t, want[at], *q.At(at))
		}
	}
	require.Zero(t, testing.AllocsPerRun(10_000, func() { q.Push(q.Pop()) }))
}

package tagmatch

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestIndexHoldsMoreCollisionsThanItCanCount(t *testing.T) {
	var x index[int]
	var entries []*Entry[int]
	for tag := uint64(0); len(entries) < 400; tag++ {
		if hashOf(tag, Exact).bucket()%128 == 127 { // the last bucket, at every size
			entries = append(entries, &Entry[int]{tag: tag, mask: Exact})
			require.Nil(t, x.add(entries[len(entries)-1]))
		}
	}
	require.GreaterOrEqual(t, x.buckets[127].marks, allPasses)
	for _, e := range entries {
		require.Same(t, e, x.add(&Entry[int]{tag: e.tag, mask: Exact}))
		x.remove(e)
		require.Nil(t, x.find(e.tag, Exact))
	}
	require.Zero(t, x.keys)
}

package mem

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestIndexAgreesWithASearchOfEveryBuffer(t *testing.T) {
	type span struct{ from, to int }
	rng, memory := rand.New(rand.NewPCG(1, 2)), make([]byte, 300)
	pick := func() *span {
		from := rng.IntN(250)
		return &span{from, from + 1 + rng.IntN(40)}
	}
	var index Index[*span]
	var added []*span
	entries := map[*span]*Entry[*span]{}
	for range 10_000 {
		if s := pick(); rng.IntN(100) > len(entries) {
			entries[s], added = index.Add(memory[s.from:s.to], s), append(added, s)
		} else if len(added) > 0 {
			i := rng.IntN(len(added))
			index.Remove(entries[added[i]])
			index.Remove(entries[added[i]])
			delete(entries, added[i])
			added = slices.Delete(added, i, i+1)
		}
		want, even := pick(), func(s *span) bool { return s.to%2 == 0 }
		holders := slices.DeleteFunc(slices.Collect(maps.Keys(entries)), func(s *span) bool { return s.from > want.from || s.to < want.to })
		for _, found := range []*span{index.Find(memory[want.from:want.to]), index.FindFunc(memory[want.from:want.to], even)} {
			require.True(t, slices.Contains(holders, found) || found == nil && len(holders) == 0)
			holders = slices.DeleteFunc(holders, func(s *span) bool { return !even(s) })
		}
		base, start, end := Addr(memory), uint64(0), uint64(math.MaxUint64)
		at := base + uint64(want.from)
		for s := range entries {
			if s.from > want.from {
				end = min(end, base+uint64(s.from))
			} else {
				start = max(start, base+uint64(s.to))
			}
		}
		if start > at {
			start, end = at, at
		}
		gotStart, gotEnd := index.Gap(at)
		require.Equal(t, [2]uint64{start, end}, [2]uint64{gotStart, gotEnd})
	}
}

func (e *Entry[V]) depth() int {
	if e == nil {
		return 0
	}
	return 1 + max(e.left.depth(), e.right.depth())
}

func TestIndexStaysShallowForAscendingAndEqualBuffers(t *testing.T) {
	memory := make([]byte, 10_000)
	var index Index[int]
	for i := range memory {
		index.Add(memory[i:i+1], i)
		index.Add(memory, -1)
	}
	require.Less(t, index.root.depth(), 100)
	require.Equal(t, 77, index.Find(memory[77:78]))
	require.Zero(t, testing.AllocsPerRun(10, func() { index.Find(memory[5:50]) }))
}

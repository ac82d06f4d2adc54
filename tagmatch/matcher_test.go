package tagmatch_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/tagmatch"
)

type entry = tagmatch.Entry[int]

var masks = []uint64{tagmatch.Exact, tagmatch.Exact, tagmatch.Exact, 0, 0x3, 0xc, ^uint64(1)}

func matches(receive *entry, tag uint64) bool { return tag&receive.Mask() == receive.Tag() }

// takeFirst is the plain list matcher that the others must agree with.
func takeFirst(list *[]*entry, wanted func(*entry) bool) *entry {
	i := slices.IndexFunc(*list, wanted)
	if i < 0 {
		return nil
	}
	e := (*list)[i]
	*list = slices.Delete(*list, i, i+1)
	return e
}

func TestMatcherAgreesWithAPlainList(t *testing.T) {
	for seed := range uint64(60) {
		rng := rand.New(rand.NewPCG(seed, 1))
		tags := uint64(2) << (seed % 10)
		var m tagmatch.Matcher[int, int]
		var receives, messages []*entry
		for step := range 3000 {
			tag, mask := rng.Uint64N(tags), masks[rng.IntN(len(masks))]
			e := &entry{Value: step}
			switch choice := rng.IntN(10) + step/500%2*3; { // by turns, each queue grows
			case choice < 6:
				got := m.Probe(tag, mask)
				require.Same(t, takeFirst(&messages, func(e *entry) bool { return (e.Tag()^tag)&mask == 0 }), got, "seed %d", seed)
				if got != nil {
					require.True(t, m.Keeps(got))
					m.Take(got)
					require.False(t, m.Keeps(got))
				} else {
					m.Post(e, tag, mask)
					receives = append(receives, e)
				}
			case choice == 6 && len(receives) > 0:
				victim := receives[rng.IntN(len(receives))]
				m.Cancel(takeFirst(&receives, func(e *entry) bool { return e == victim }))
			default:
				got := m.MatchNext(tag)
				if got == nil {
					got = m.Match(tag)
				}
				require.Same(t, takeFirst(&receives, func(e *entry) bool { return matches(e, tag) }), got, "seed %d", seed)
				if got == nil {
					m.Keep(e, tag)
					messages = append(messages, e)
				}
			}
		}
		require.True(t, slices.Equal(receives, m.Receives()))
		for _, e := range messages {
			require.Same(t, e, m.Probe(0, 0))
			m.Take(e)
		}
		require.False(t, m.Keeping())
	}
}

func TestMisusedEntriesLeaveTheOthersAlone(t *testing.T) {
	var m tagmatch.Matcher[int, int]
	var receive, message, stray entry
	m.Post(&receive, 1, tagmatch.Exact)
	m.Keep(&message, 2)
	for range 2 { // the searches move both to the index
		require.Panics(t, func() { m.Post(&receive, 3, tagmatch.Exact) })
		require.Panics(t, func() { m.Keep(&message, 3) })
		m.Cancel(&stray)
		m.Take(&stray)
		require.Nil(t, m.Match(3))
		require.Nil(t, m.Probe(3, tagmatch.Exact))
	}
	require.Same(t, &receive, m.Match(1))
	require.Same(t, &message, m.Probe(0, 0))
}

func TestFitCutsLongMessages(t *testing.T) {
	n, err := tagmatch.Fit(8, 8)
	require.NoError(t, err)
	require.Equal(t, 8, n)
	n, err = tagmatch.Fit(9, 8)
	require.ErrorIs(t, err, io.ErrShortBuffer)
	require.Equal(t, 8, n)
}

// crowd posts n receives, and returns a step that matches and reposts one.
func crowd(n int) func(tag uint64) {
	m := new(tagmatch.Matcher[int, int])
	m.Post(new(entry), 1<<40, tagmatch.Exact) // never matched, so that every match is a search
	entries := make([]entry, n)
	for i := range entries {
		m.Post(&entries[i], uint64(i), tagmatch.Exact)
	}
	return func(tag uint64) {
		e := m.Match(tag)
		m.Post(e, tag, tagmatch.Exact)
	}
}

func TestMatchingAllocatesNothing(t *testing.T) {
	step := crowd(1000)
	require.Zero(t, testing.AllocsPerRun(100, func() { step(7); step(900) }))
}

// BenchmarkMatch matches among many posted receives: ten busy tags, every tag
// in turn, and every tag at random, which adds cache misses to the same work.
func BenchmarkMatch(b *testing.B) {
	for _, pattern := range []string{"busy", "in-turn", "random"} {
		for _, n := range []int{10, 100_000} {
			b.Run(fmt.Sprintf("%s/posted=%d", pattern, n), func(b *testing.B) {
				step, rng := crowd(n), rand.New(rand.NewPCG(1, 1))
				tags := make([]uint64, 200_000)
				for i := range tags {
					tags[i] = uint64(map[string]int{"busy": i % 10 * (n / 10), "in-turn": i % n, "random": rng.IntN(n)}[pattern])
				}
				for i := 0; b.Loop(); i++ {
					step(tags[i%200_000])
				}
			})
		}
	}
}

func Example() {
	var m tagmatch.Matcher[string, string]
	m.Post(&tagmatch.Entry[string]{Value: "any odd tag"}, 1, 1)
	m.Post(&tagmatch.Entry[string]{Value: "tag 7"}, 7, tagmatch.Exact)
	for range 2 {
		fmt.Println(m.Match(7).Value)
	}
	// Output:
	// any odd tag
	// tag 7
}

package main

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/internal/bench"
	"github.com/gouct/gouct/test/sidebyside/internal/workload"
)

func TestSweepsCoverBothSidesOfTheThresholdsInTheSource(t *testing.T) {
	found, err := readThresholds()
	require.NoError(t, err)
	require.Len(t, found, len(thresholds))

	s := sweep{link: tcp, api: workload.UCT, least: 8, most: 5000}
	made := map[string][]int{"uct/tcp": {2048}, "ucp": {128}, "uct/shm": {512}}
	require.Equal(t, []int{8, 61, 1000, 1983, 2049, 4099, 5000}, s.sizes(made))
	s.api = workload.Conn
	require.Subset(t, s.sizes(made), []int{95, 129})
}

func TestSweepsHaveNamesOfTheirOwn(t *testing.T) {
	seen := map[string]bool{}
	for _, s := range sweeps {
		require.False(t, seen[s.name()], s.name())
		seen[s.name()] = true
	}
}

func TestGridShowsTheWorstSizeOfEachBandAndTheCliffs(t *testing.T) {
	point := func(size int, peer, ours float64) comparison {
		return comparison{row{size: size}, bench.Near, []pair{{peer, ours}}}
	}
	s := sweep{link: tcp, api: workload.Conn, loop: workload.Stream}
	page := surveyMarkdown([]finding{
		{s, []comparison{point(1, 300, 10), point(61, 259, 100), point(8000, 400, 200), point(8193, 399, 400)}},
		{s, nil},
	})
	require.Contains(t, page, "| tcp/conn/stream | near | 2.5 | | **0.99** (1/2) | | | | | |\n| tcp/conn/stream | not run |")
	require.Contains(t, page, "Cliffs:\n\n- socket/tcp/conn/stream: 200 ns at 8000 B, 400 ns at 8193 B\n")
}

func TestLossesAreListedWorstFirst(t *testing.T) {
	point := func(size int, ratio float64) comparison {
		return comparison{row{size: size}, bench.Far, []pair{{100 * ratio, 100}}}
	}
	over := func(l link, points ...comparison) finding {
		return finding{sweep{link: l, api: workload.Conn, loop: workload.Stream}, points}
	}
	table := lossTable([]finding{
		over(tcp, point(8, 0.9), point(61, 0.96)),
		over(shm, point(8, 0.96)),
		over(tls, point(8, 0.8), point(1000, 0.5), point(4099, 2)),
	})
	require.Contains(t, table, "Of 6 comparisons, 3 are under 0.95x.")
	require.Regexp(t, `\|\n`+regexp.QuoteMeta("| tls/conn/stream | a socket | far | 2 of 3 | 1000 | 0.50x |\n| tcp/conn/stream | a socket | far | 1 of 2 | 8 | 0.90x |\n")+`$`, table)
}

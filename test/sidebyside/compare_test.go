package main

import (
	"encoding/xml"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/internal/bench"
)

// script returns its values in turn.
func script[T any](values ...T) func() (T, error) {
	return func() (v T, _ error) {
		v, values = values[0], values[1:]
		return v, nil
	}
}

func timings(values ...float64) func(row) (float64, error) {
	next := script(values...)
	return func(row) (float64, error) { return next() }
}

func TestRatioIsTheMedianOfPairsAtOneDistance(t *testing.T) {
	g := rig{
		ucx:  timings(10, 999, 100, 90, 80),
		ours: timings(10, 1, 50, 60, 20),
		// One pair is near, one sees the CPUs move, and three are far.
		distance: script(bench.Near, bench.Near, bench.Near, bench.Near, bench.Near, bench.Far, bench.Far, bench.Far, bench.Far, bench.Far, bench.Far, bench.Far, bench.Far, bench.Far, bench.Far),
	}
	c, err := g.compare(row{link: shm, test: "am_bw", layout: "short", size: 8, near: 1.5, far: 2.01}, 3)
	require.NoError(t, err)
	require.Equal(t, "| shm/am_bw/8 | short | far | 90.0 | 50.0 | 2.00x | 1.50x to 4.00x | 2.01x | **missed** |",
		strings.Join(strings.Fields(c.markdown()), " "))
	c.distance = bench.Near
	require.Contains(t, c.markdown(), "| met ")
}

func TestCPUsThatKeepMovingGiveAMarkedRowWithTheHigherTarget(t *testing.T) {
	var looks, runs int
	g := rig{
		ucx:  func(row) (float64, error) { runs++; return float64(runs), nil },
		ours: func(row) (float64, error) { return 10, nil },
		distance: func() (bench.Distance, error) {
			looks++
			return []bench.Distance{bench.Near, bench.Far}[looks%2], nil
		},
	}
	c, err := g.compare(row{link: shm, test: "am_bw", layout: "short", size: 8, near: 1.5, far: 2.5}, 3)
	require.NoError(t, err)
	require.Equal(t, "| shm/am_bw/8 | short | both | 23.0 | 10.0 | 2.30x | 2.20x to 2.40x | 2.50x | **missed** |",
		strings.Join(strings.Fields(c.markdown()), " "))
}

func TestResultIsFoundAmongOtherOutput(t *testing.T) {
	const header = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"
	times, err := parseResults("UCX WARN \"a\", b\n" + header + "UCX WARN c\n1000,0.005,0.007,0.007,1.5,1.5,1,125000000\n")
	require.NoError(t, err)
	require.InDelta(t, 8, times[""], 1e-9)
	times, err = parseResults("b," + header + "64,2,1,1,45454.545,1,1,22,22\n")
	require.NoError(t, err)
	require.InDelta(t, 45454545, times["64"], 1e-3, "a low rate has too few digits")
	_, err = parseResults(header)
	require.ErrorContains(t, err, "no result")
}

func TestPlotPlacesPointsOnLogarithmicAxes(t *testing.T) {
	point := func(size int, ucx, ours float64) comparison {
		return comparison{row{link: shm, size: size}, bench.Near, []pair{{ucx, ours}}}
	}
	var picture struct {
		Lines []struct {
			Points string `xml:"points,attr"`
		} `xml:"polyline"`
	}
	svg := charts[0].svg([][]comparison{{point(8, 1000, 100), point(64, 1000, 100), point(512, 10_000, 1000)}})
	require.NoError(t, xml.Unmarshal([]byte(svg), &picture))
	require.Len(t, picture.Lines, 2)
	require.Equal(t, "60.0,380.0 340.0,380.0 620.0,268.0", picture.Lines[0].Points)
	require.Equal(t, "60.0,268.0 340.0,268.0 620.0,156.0", picture.Lines[1].Points)
}

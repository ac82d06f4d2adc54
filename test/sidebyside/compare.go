package main

import (
	"github.com/gouct/gouct/test/internal/bench"
)

// A pair is one run of each program, in nanoseconds a message. In the survey a
// plain socket may stand in for UCX.
type pair struct{ ucx, ours float64 }

// A comparison is the pairs of one row, and the distance at which they ran.
type comparison struct {
	row      row
	distance bench.Distance
	pairs    []pair
}

// A rig runs the two programs.
type rig struct {
	ucx, ours func(row) (float64, error)
	distance  func() (bench.Distance, error)
}

// compare runs pairs until it has enough at one distance.
func (g rig) compare(r row, pairs int) (comparison, error) {
	kept, d, err := bench.Pairs(pairs, bench.AttemptsPerPair, g.distance,
		func(p *pair) (err error) { p.ours, err = g.ours(r); return err },
		func(p *pair) (err error) { p.ucx, err = g.ucx(r); return err })
	return comparison{r, d, kept}, err
}

// sorted returns one figure of each pair, in order.
func (c comparison) sorted(figure func(pair) float64) []float64 { return bench.Sorted(c.pairs, figure) }

func (c comparison) median(figure func(pair) float64) float64 { return bench.Median(c.pairs, figure) }

func (p pair) ucxTime() float64 { return p.ucx }
func (p pair) ourTime() float64 { return p.ours }

// ratio is how many times faster than UCX we were.
func (p pair) ratio() float64 { return p.ucx / p.ours }

// target is the higher of the row's two if the CPUs did not stay put.
func (c comparison) target() float64 {
	switch c.distance {
	case bench.Near:
		return c.row.near
	case bench.Far:
		return c.row.far
	default:
		return max(c.row.near, c.row.far)
	}
}

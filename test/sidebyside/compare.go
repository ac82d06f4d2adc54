package main

import (
	"errors"
	"slices"
)

// A pair is one run of each program, in nanoseconds a message. In the survey a
// plain socket may stand in for UCX.
type pair struct{ ucx, ours float64 }

// A comparison is the pairs of one row, all run with the CPUs at one distance.
type comparison struct {
	row      row
	distance distance
	pairs    []pair
}

// A rig runs the two programs.
type rig struct {
	ucx, ours func(row) (float64, error)
	distance  func() (distance, error)
}

// attemptsPerPair bounds the wait for CPUs that keep moving.
const attemptsPerPair = 8

var errMoving = errors.New("the CPUs kept moving between near and far")

// compare runs pairs until it has enough at one distance. It drops a pair during
// which the distance changed.
func (g rig) compare(r row, pairs int) (comparison, error) {
	kept := map[distance][]pair{}
	for attempt := range pairs * attemptsPerPair {
		p, d, err := g.runPair(r, attempt%2 == 0)
		if err != nil {
			return comparison{row: r}, err
		}
		if kept[d] = append(kept[d], p); d != "" && len(kept[d]) == pairs {
			return comparison{r, d, kept[d]}, nil
		}
	}
	return comparison{row: r}, errMoving
}

// runPair returns no distance if that changed.
func (g rig) runPair(r row, ucxFirst bool) (p pair, d distance, err error) {
	d, err = inTurn(g.distance, ucxFirst,
		func() (err error) { p.ours, err = g.ours(r); return err },
		func() (err error) { p.ucx, err = g.ucx(r); return err })
	return p, d, err
}

// inTurn runs the turns, and returns the distance if that stayed the same.
func inTurn(measure func() (distance, error), reversed bool, turns ...func() error) (distance, error) {
	if reversed {
		slices.Reverse(turns)
	}
	d, err := measure()
	if err != nil {
		return "", err
	}
	for _, turn := range turns {
		if err := turn(); err != nil {
			return "", err
		}
		if now, err := measure(); err != nil || now != d {
			return "", err
		}
	}
	return d, nil
}

// sorted returns one figure of each pair, in order.
func (c comparison) sorted(figure func(pair) float64) (all []float64) {
	for _, p := range c.pairs {
		all = append(all, figure(p))
	}
	slices.Sort(all)
	return all
}

func (c comparison) median(figure func(pair) float64) float64 {
	all := c.sorted(figure)
	return (all[(len(all)-1)/2] + all[len(all)/2]) / 2
}

func (p pair) ucxTime() float64 { return p.ucx }
func (p pair) ourTime() float64 { return p.ours }

// ratio is how many times faster than UCX we were.
func (p pair) ratio() float64 { return p.ucx / p.ours }

func (c comparison) target() float64 {
	if c.distance == far {
		return c.row.far
	}
	return c.row.near
}

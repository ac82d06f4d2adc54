package main

import (
	"errors"
	"slices"
)

// A pair is one run of each program, in nanoseconds a message.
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
	return comparison{row: r}, errors.New("the CPUs kept moving between near and far")
}

// runPair returns no distance if that changed.
func (g rig) runPair(r row, ucxFirst bool) (p pair, d distance, err error) {
	turns := []struct {
		run  func(row) (float64, error)
		time *float64
	}{{g.ours, &p.ours}, {g.ucx, &p.ucx}}
	if ucxFirst {
		slices.Reverse(turns)
	}
	if d, err = g.distance(); err != nil {
		return p, "", err
	}
	for _, turn := range turns {
		if *turn.time, err = turn.run(r); err != nil {
			return p, "", err
		}
		if now, err := g.distance(); err != nil || now != d {
			return p, "", err
		}
	}
	return p, d, nil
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

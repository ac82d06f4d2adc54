// Package bench holds the method that the benchmark commands share: two programs
// run in turn, in namespaces of their own, with the CPUs at a known distance.
package bench

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// AttemptsPerPair bounds the wait for CPUs that keep moving.
const AttemptsPerPair = 8

// ErrMoving says that the attempts ran out.
var ErrMoving = errors.New("the CPUs kept moving between near and far")

// Pairs runs the turns, each of which fills in its part of a P, until it has
// count of them at one distance. It changes their order each time, and drops a
// pair during which the distance changed.
func Pairs[P any](count int, measure func() (Distance, error), turns ...func(*P) error) ([]P, Distance, error) {
	kept := map[Distance][]P{}
	for attempt := range count * AttemptsPerPair {
		var p P
		var bound []func() error
		for _, turn := range turns {
			bound = append(bound, func() error { return turn(&p) })
		}
		d, err := InTurn(measure, attempt%2 == 0, bound...)
		if err != nil {
			return nil, "", err
		}
		kept[d] = append(kept[d], p)
		if d != "" && len(kept[d]) == count {
			return kept[d], d, nil
		}
	}
	return nil, "", ErrMoving
}

// InTurn runs the turns, and returns the distance if that stayed the same.
func InTurn(measure func() (Distance, error), reversed bool, turns ...func() error) (Distance, error) {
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

// Sorted returns one figure of each pair, in order.
func Sorted[P any](pairs []P, figure func(P) float64) (all []float64) {
	for _, p := range pairs {
		all = append(all, figure(p))
	}
	slices.Sort(all)
	return all
}

// Median returns the median of one figure of the pairs.
func Median[P any](pairs []P, figure func(P) float64) float64 {
	all := Sorted(pairs, figure)
	return (all[(len(all)-1)/2] + all[len(all)/2]) / 2
}

// Times prints a ratio. It rounds down, so that a miss never reads as its target.
func Times(ratio float64) string { return fmt.Sprintf("%.2fx", math.Floor(ratio*100+1e-9)/100) }

// Package bench holds the method that the benchmark commands share: two programs
// run in turn, in namespaces of their own, with the CPUs at a known distance.
package bench

import (
	"fmt"
	"math"
	"slices"
)

// AttemptsPerPair bounds the wait for CPUs that keep moving.
const AttemptsPerPair = 8

// Pairs runs the turns, each of which fills in its part of a P, until it has
// count of them at one distance. It changes their order each time. If the attempts
// run out first, it returns the last count pairs, as being at Both.
func Pairs[P any](count, attemptsPerPair int, measure func() (Distance, error), turns ...func(*P) error) ([]P, Distance, error) {
	var all []P
	at := map[Distance][]P{}
	for attempt := range count * attemptsPerPair {
		var p P
		var bound []func() error
		for _, turn := range turns {
			bound = append(bound, func() error { return turn(&p) })
		}
		d, err := InTurn(measure, attempt%2 == 0, bound...)
		if err != nil {
			return nil, "", err
		}
		all, at[d] = append(all, p), append(at[d], p)
		if d != Both && len(at[d]) == count {
			return at[d], d, nil
		}
	}
	return all[len(all)-count:], Both, nil
}

// InTurn runs the turns and returns their distance, which is Both if the CPUs moved.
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
		now, err := measure()
		if err != nil {
			return "", err
		}
		d = d.With(now)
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

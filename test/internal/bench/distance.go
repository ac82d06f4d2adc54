package bench

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A Distance says whether two CPUs share a last-level cache. On a virtual
// machine that can change at any time, and it moves shared-memory figures
// several times over.
type Distance string

// The distances.
const (
	Near Distance = "near"
	Far  Distance = "far"
	// Both is for figures whose pairs were not all at one distance.
	Both Distance = "both"
)

// With returns the distance of figures at d, which may be none, and at other.
func (d Distance) With(other Distance) Distance {
	if d == "" || d == other {
		return other
	}
	return Both
}

// farHop is the least time in which a cache line is taken to have left its cache.
const farHop = 70 * time.Nanosecond

// MeasureDistance bounces a cache line between two CPUs.
func MeasureDistance(cpus [2]int) (Distance, error) {
	const batches, trips = 9, 200
	line := new(struct {
		_    [128]byte
		ball atomic.Int64
		_    [128]byte
	})
	var hops []time.Duration
	play := func(side int64) {
		for batch := range int64(batches) {
			start := time.Now()
			for trip := range int64(trips) {
				turn := 2*(batch*trips+trip) + side
				for line.ball.Load() != turn {
				}
				line.ball.Store(turn + 1)
			}
			if side == 0 {
				hops = append(hops, time.Since(start)/(2*trips))
			}
		}
	}
	if err := onBoth(cpus, play); err != nil {
		return "", err
	}
	slices.Sort(hops)
	if hops[batches/2] < farHop {
		return Near, nil
	}
	return Far, nil
}

// onBoth runs play on each of the CPUs at once, or on neither.
func onBoth(cpus [2]int, play func(side int64)) error {
	pinned, start, done := make(chan error), make(chan bool), make(chan struct{})
	for side, cpu := range cpus {
		go func() {
			runtime.LockOSThread() // for good, so that the pinned thread ends with the goroutine
			var set unix.CPUSet
			set.Set(cpu)
			err := unix.SchedSetaffinity(0, &set)
			if err != nil {
				err = fmt.Errorf("run on CPU %d: %w", cpu, err)
			}
			pinned <- err
			if <-start {
				play(int64(side))
			}
			done <- struct{}{}
		}()
	}
	err := errors.Join(<-pinned, <-pinned)
	start <- err == nil
	start <- err == nil
	<-done
	<-done
	return err
}

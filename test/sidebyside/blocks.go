package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucp"
)

// Rows of scattered blocks count, and time, single blocks. An iteration of uct_perf's is a
// transfer of all of them.
const (
	blocksTest = "blocks_get"
	blockCount = 4096
)

func (r row) scattered() bool { return r.test == blocksTest }

// perIteration is how many of the row's messages an iteration of uct_perf's has.
func (r row) perIteration() float64 {
	if r.scattered() {
		return blockCount
	}
	return 1
}

func (r row) ourBlockFlags() []string {
	return strings.Fields(fmt.Sprintf("-t %s -s %d --blocks %d -n %d -w 1 -f -v", blocksTest, r.size, blockCount, r.iterations/blockCount))
}

// ucxBlockFlags keep many gets in flight. All of them read the same bytes, which stay in the
// CPU's cache: ucx_perftest cannot scatter them.
func (r row) ucxBlockFlags() []string {
	return strings.Fields(fmt.Sprintf("-t ucp_get -s %d -O 64 -n %d -w 200 -f -v", r.size, r.iterations))
}

// copyBlocks does the row's copies within this process, on one CPU, and returns the
// nanoseconds that each took.
func (r row) copyBlocks(cpu int) (_ float64, err error) {
	var before, only unix.CPUSet
	only.Set(cpu)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := errors.Join(unix.SchedGetaffinity(0, &before), unix.SchedSetaffinity(0, &only)); err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, unix.SchedSetaffinity(0, &before)) }()
	var areas [2][]byte
	for i := range areas {
		m, allocateErr := ucp.Allocate(blockCount*r.size, ucp.RemoteRead|ucp.RemoteWrite)
		if allocateErr != nil {
			return 0, allocateErr
		}
		defer func() { err = errors.Join(err, m.Close()) }()
		areas[i] = m.Bytes()
		clear(areas[i])
	}
	to, from, rounds := rand.Perm(blockCount), rand.Perm(blockCount), r.iterations/blockCount
	start := time.Now()
	for range rounds {
		for i := range blockCount {
			copy(areas[0][to[i]*r.size:][:r.size], areas[1][from[i]*r.size:])
		}
	}
	return float64(time.Since(start)) / float64(rounds*blockCount), nil
}

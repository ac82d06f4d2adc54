package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"runtime/pprof"
	"sync/atomic"
	"syscall"
	"time"
)

const jobVariable = "GOUCT_REALPROGRAMS_JOB"

// A job is the part of one process in a run. The process prints a line of JSON
// when it is ready, which from a server is its address. A byte on its input starts
// the timing, after which it prints its usage. It exits when its input ends.
type job struct {
	Contender, Row string
	// Socket is set in the baseline's run.
	Socket bool
	// Host is given to the server, and Address to the client.
	Host, Address string
	Time          time.Duration
	Bulk          int
	Verify        bool
	Profile       string
}

// usage is what one process did while it was timed.
type usage struct {
	Elapsed, CPU time.Duration
	Allocations  uint64
	// Only the client fills these in.
	Requests int
	P99      time.Duration
}

func doJob(encoded string) error {
	var j job
	if err := json.Unmarshal([]byte(encoded), &j); err != nil {
		return err
	}
	c, contenderErr := findContender(j.Contender)
	r, rowErr := findRow(j.Row)
	if err := errors.Join(contenderErr, rowErr); err != nil {
		return err
	}
	over, w := c.ours, r.workload
	if j.Socket {
		over = c.socket
		if r.againstTCP && !c.network {
			over = tcpSocket
		}
		if r.baseline != nil {
			w = r.baseline
		}
	}
	s := setting{
		size: r.size, bulk: j.Bulk, verify: j.Verify, fail: fail,
		dial: func(ctx context.Context) (net.Conn, error) { return over.dial(ctx, j.Address) },
	}
	var u usage
	var err error
	if j.Address == "" {
		u, err = j.beServer(s, w, r, over)
	} else {
		u, err = j.beClient(s, w, r)
	}
	if err != nil {
		return err
	}
	if err := json.NewEncoder(os.Stdout).Encode(u); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func fail(err error) {
	fmt.Fprintln(os.Stderr, err)
	os.Exit(1)
}

func (j job) beServer(s setting, w *workload, r row, over way) (usage, error) {
	l, err := over.listen(j.Host, w.handlers)
	if err != nil {
		return usage{}, err
	}
	go func() { fail(w.serve(s, l)) }()
	var idle atomic.Bool
	if r.busy {
		for range runtime.GOMAXPROCS(0) {
			go func() {
				for !idle.Load() {
				}
			}()
		}
	}
	defer idle.Store(true)
	return j.timed(l.Addr().String(), func() { time.Sleep(j.Time) })
}

func (j job) beClient(s setting, w *workload, r row) (usage, error) {
	l, err := startLoad(s, w, r.callers, r.rate)
	if err != nil {
		return usage{}, err
	}
	u, err := j.timed("ready", func() { l.run(j.Time) })
	if err != nil {
		return u, err
	}
	latencies := l.result()
	u.Requests, u.P99 = latencies.count(), latencies.p99()
	return u, nil
}

// timed says that the process is ready, waits for the start, and measures span.
func (j job) timed(ready string, span func()) (u usage, err error) {
	if err := json.NewEncoder(os.Stdout).Encode(ready); err != nil {
		return u, err
	}
	if _, err := os.Stdin.Read(make([]byte, 1)); err != nil {
		return u, err
	}
	if j.Profile != "" {
		file, createErr := os.Create(j.Profile)
		if createErr != nil {
			return u, createErr
		}
		defer func() { err = errors.Join(err, file.Close()) }()
		if err := pprof.StartCPUProfile(file); err != nil {
			return u, err
		}
		defer pprof.StopCPUProfile()
	}
	allocated := allocations()
	began, used := now(), cpuTime()
	span()
	u.Elapsed, u.CPU = now()-began, cpuTime()-used
	u.Allocations = allocations() - allocated
	return u, nil
}

func cpuTime() time.Duration {
	var r syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &r) // fails only on bad arguments
	return time.Duration(r.Utime.Nano() + r.Stime.Nano())
}

func allocations() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

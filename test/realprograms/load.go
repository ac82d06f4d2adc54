package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/bits"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A load is the client's callers, at work.
type load struct {
	setting
	oneWay bool
	// due says when each request of a steady load should have begun. Latency counts
	// from then, so that a stall shows in every request that it delayed. Without it,
	// each caller goes as fast as it can.
	due chan time.Duration

	timing, stopped atomic.Bool
	counted         atomic.Bool // some request has been timed
	callers         sync.WaitGroup
	latencies       []*histogram
}

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// startLoad returns when every caller has made a request and checked its reply.
func startLoad(s setting, w *workload, callers, rate int) (*load, error) {
	l := &load{setting: s, oneWay: w.oneWay}
	another, err := w.connect(s)
	if err != nil {
		return nil, err
	}
	if rate > 0 {
		l.due = make(chan time.Duration, 10*rate)
	}
	var ready sync.WaitGroup
	begin := make(chan struct{})
	defer close(begin)
	for range callers {
		call, err := another()
		if err != nil {
			return nil, err
		}
		latencies := new(histogram)
		l.latencies = append(l.latencies, latencies)
		ready.Add(1)
		l.callers.Go(func() {
			request := payload(s.size)
			err := l.request(call, request, true)
			if err == nil {
				ready.Done()
				<-begin
				err = l.repeat(call, request, latencies)
			}
			if err != nil {
				s.fail(err)
			}
		})
	}
	ready.Wait()
	if rate > 0 {
		go func() {
			if err := l.pace(time.Second / time.Duration(rate)); err != nil {
				s.fail(err)
			}
		}()
	}
	return l, nil
}

var serial atomic.Uint64

func (l *load) request(call caller, request []byte, check bool) error {
	check = check && !l.oneWay
	if check {
		binary.LittleEndian.PutUint64(request, serial.Add(1)) // no other reply will do
	}
	reply, err := call(request)
	if err == nil && check && !bytes.Equal(request, reply) {
		return errChanged
	}
	return err
}

func (l *load) repeat(call caller, request []byte, latencies *histogram) error {
	for began := now(); ; {
		if l.due != nil {
			var more bool
			began, more = <-l.due
			if !more {
				return nil
			}
		} else if l.stopped.Load() {
			return nil
		}
		if err := l.request(call, request, l.verify); err != nil {
			return err
		}
		ended := now()
		if l.timing.Load() && (l.due != nil || !l.stopped.Load()) {
			latencies.add(ended - began)
			if !l.counted.Load() {
				l.counted.Store(true)
			}
		}
		began = ended
	}
}

// pace uses a timerfd, since the timers of an idle Go process fire only once a
// millisecond, which would turn a steady load into bursts.
func (l *load) pace(period time.Duration) (err error) {
	defer close(l.due)
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("timerfd_create", err)
	}
	timer := os.NewFile(uintptr(fd), "timer")
	defer func() { err = errors.Join(err, timer.Close()) }()
	every, due := unix.NsecToTimespec(int64(period)), now()
	if err := unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Interval: every, Value: every}, nil); err != nil {
		return os.NewSyscallError("timerfd_settime", err)
	}
	ticks := make([]byte, 8)
	for !l.stopped.Load() {
		if _, err := timer.Read(ticks); err != nil {
			return err
		}
		for range binary.NativeEndian.Uint64(ticks) {
			due += period
			l.due <- due
		}
	}
	return nil
}

// run times the load for d, or until a request has ended if that takes longer.
func (l *load) run(d time.Duration) {
	l.timing.Store(true)
	time.Sleep(d)
	for !l.counted.Load() {
		time.Sleep(time.Millisecond)
	}
	l.stopped.Store(true)
	if l.due != nil {
		l.callers.Wait() // for the requests that are overdue
	}
}

// result waits for the callers, and returns the latencies of their timed requests.
func (l *load) result() *histogram {
	l.callers.Wait()
	all := new(histogram)
	for _, h := range l.latencies {
		for i, n := range h {
			all[i] += n
		}
	}
	return all
}

// A histogram counts durations by their leading six bits, so to within 3%.
type histogram [64 * steps]uint32

const steps = 32 // in each power of two

func (h *histogram) add(d time.Duration) {
	ns := uint64(max(d, 0))
	shift := bits.Len64(ns / (2 * steps))
	h[shift*steps+int(ns>>shift)]++
}

func (h *histogram) count() (total int) {
	for _, n := range h {
		total += int(n)
	}
	return total
}

// p99 returns a duration that at most one in a hundred exceeded.
func (h *histogram) p99() time.Duration {
	above := h.count() / 100
	for i := len(h) - 1; i > 0; i-- {
		above -= int(h[i])
		if above < 0 {
			shift := max(i/steps-1, 0)
			return time.Duration(i-shift*steps+1)<<shift - 1
		}
	}
	return 0
}

package tcp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// spin runs step on another goroutine while measure runs.
func spin(step func(), measure func()) {
	var stop atomic.Bool
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for !stop.Load() {
			step()
		}
	}()
	defer func() { stop.Store(true); <-stopped }()
	measure()
}

// bareSocket takes conn's socket away from the netpoller, and sets nothing.
func bareSocket(b *testing.B, conn net.Conn) socket {
	file, err := conn.(*net.TCPConn).File()
	require.NoError(b, err)
	fd, err := unix.Dup(int(file.Fd()))
	require.NoError(b, errors.Join(err, file.Close(), conn.Close()))
	b.Cleanup(func() { _ = socket(fd).close() })
	return socket(fd)
}

// bareTransfer returns a function that moves count buffers of size bytes over
// plain polled sockets, with the system's settings. With ask, each is requested.
func bareTransfer(b *testing.B, size int, ask bool) func(count int) {
	x, y := socketPair(b)
	from, to := bareSocket(b, x), bareSocket(b, y)
	src, dst, request := noise(size), make([]byte, size), make([]byte, 1)
	return func(count int) {
		left, unsent := count, src[:0]
		spin(func() {
			if len(unsent) == 0 && left > 0 {
				if n, _ := from.receive(nil, request); n > 0 || !ask {
					left, unsent = left-1, src
				}
			} else if len(unsent) > 0 {
				n, _ := from.send(unsent, false)
				unsent = unsent[n:]
			}
		}, func() {
			for range count {
				if ask {
					_, _ = to.send([]byte{1}, false)
				}
				for rest := dst; len(rest) > 0; {
					n, _ := to.receive(nil, rest)
					rest = rest[n:]
				}
			}
		})
	}
}

// transfer is bareTransfer by put, or by one get at a time.
func transfer(b *testing.B, size int, get bool) func(count int) {
	near, far, ep, _ := connected(b, -1)
	buf := noise(size)
	region, key := near.register(buf), far.share(noise(size), near)
	operation, comp := ep.PutZcopy, new(ucs.Completion)
	if get {
		operation = ep.GetZcopy
	}
	await := func() {
		for comp.Pending() > 0 {
			near.Worker().Progress()
		}
	}
	return func(count int) {
		spin(func() { far.Worker().Progress() }, func() {
			for range count {
				for errors.Is(operation(buf, region, key, 0, comp), ucs.ErrNoResource) {
					near.Worker().Progress()
				}
				await()
			}
			require.NoError(b, ep.Flush(uct.FlushRemote, comp))
			await()
		})
	}
}

func timed(f func()) float64 {
	start := time.Now()
	f()
	return float64(time.Since(start))
}

func median(samples []float64) float64 {
	slices.Sort(samples)
	return samples[len(samples)/2]
}

// BenchmarkAgainstBareSockets times the two in turn, and reports medians. It
// needs two idle cores.
func BenchmarkAgainstBareSockets(b *testing.B) {
	for _, operation := range []string{"put", "get"} {
		for _, size := range []int{50 << 10, 300 << 10, 1 << 20, 13 << 20} {
			b.Run(fmt.Sprint(operation, "/", size), func(b *testing.B) {
				ours, bare := transfer(b, size, operation == "get"), bareTransfer(b, size, operation == "get")
				count := 128 << 20 / size
				var times, bareTimes, ratios []float64
				for b.Loop() {
					t, bareT := timed(func() { ours(count) }), timed(func() { bare(count) })
					times, bareTimes, ratios = append(times, t), append(bareTimes, bareT), append(ratios, bareT/t)
				}
				b.ReportMetric(median(times)/float64(count), "ns/op")
				b.ReportMetric(median(bareTimes)/float64(count), "bare-ns/op")
				b.ReportMetric(median(ratios), "x-bare")
			})
		}
	}
}

func BenchmarkProgressWithQuietEndpoints(b *testing.B) {
	for _, endpoints := range []int{1, 2, 1000} {
		b.Run(fmt.Sprint(endpoints), func(b *testing.B) {
			near, far := newNode(b, Transport{}, 0), newNode(b, Transport{}, 0)
			before := liveHeap()
			quietEndpoints(b, near, far, endpoints)
			each := (liveHeap() - before) / (2 * endpoints)
			for b.Loop() {
				near.Worker().Progress()
			}
			if endpoints == 1000 { // enough to hide the interfaces' shared buffers
				b.ReportMetric(float64(each), "B/endpoint")
			}
		})
	}
}

// BenchmarkFirstMessage runs from nothing open, on both sides, to a delivery.
func BenchmarkFirstMessage(b *testing.B) {
	for b.Loop() {
		near, far := newNode(b, Transport{}, 0), newNode(b, Transport{}, 0)
		require.NoError(b, near.connect(far.Address()).AmShort(1, 0, nil))
		require.NoError(b, far.Worker().ProgressUntil(b.Context(), func() bool { return len(far.received) > 0 }))
		b.StopTimer()
		require.NoError(b, errors.Join(near.Worker().Close(), far.Worker().Close()))
		b.StartTimer()
	}
}

// BenchmarkHeldMessage times the second of two messages, from a sender that
// never calls again to a receiver that sleeps.
func BenchmarkHeldMessage(b *testing.B) {
	_, far, ep, _ := connected(b, -1)
	for b.Loop() {
		far.received = nil
		require.NoError(b, errors.Join(ep.AmShort(1, 0, nil), ep.AmShort(1, 0, nil)))
		require.NoError(b, far.Worker().ProgressUntil(context.Background(), func() bool { return len(far.received) == 2 }))
	}
}

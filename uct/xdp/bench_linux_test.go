package xdp

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// openInterface returns an interface of h, and the function that closes it.
func openInterface(b *testing.B, h host) (*uct.Interface, func()) {
	domain, err := openOn(h, Transport{})
	require.NoError(b, err)
	worker, err := uct.NewWorker()
	require.NoError(b, err)
	iface, err := domain.OpenInterface(worker, uct.InterfaceConfig{})
	require.NoError(b, err)
	return iface, func() { require.NoError(b, errors.Join(worker.Close(), domain.Close())) }
}

// greet sends a message on a new endpoint, and waits for its ack.
func greet(b *testing.B, from, to *uct.Interface) {
	var flushed ucs.Completion
	ep, err := from.Connect(to.Address(), uct.EndpointConfig{})
	require.NoError(b, err)
	require.NoError(b, errors.Join(ep.AmShort(0, 0, nil), ep.Flush(uct.FlushRemote, &flushed)))
	for flushed.Pending() > 0 {
		to.Worker().Progress()
		from.Worker().Progress()
	}
	require.NoError(b, flushed.Err())
}

// One op is from Open to the ack of the first message.
func BenchmarkStartUp(b *testing.B) {
	here, there := cable(b, "")
	target, closeTarget := openInterface(b, there)
	defer closeTarget()
	for b.Loop() {
		iface, closeIface := openInterface(b, here)
		greet(b, iface, target)
		b.StopTimer()
		closeIface()
		time.Sleep(100 * time.Millisecond) // until the kernel has released the queue
		b.StartTimer()
	}
}

func resident(b *testing.B) int {
	debug.FreeOSMemory()
	text, err := os.ReadFile("/proc/self/statm")
	require.NoError(b, err)
	var size, pages int
	_, err = fmt.Sscan(string(text), &size, &pages)
	require.NoError(b, err)
	return pages * os.Getpagesize()
}

// One op is a Progress with nothing to do.
func BenchmarkQuietEndpoints(b *testing.B) {
	for _, count := range []int{1, 10_000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			here, there := cable(b, "")
			target, closeTarget := openInterface(b, there)
			defer closeTarget()
			iface, closeIface := openInterface(b, here)
			defer closeIface()
			before := resident(b)
			for range count {
				greet(b, iface, target)
			}
			grown := resident(b) - before
			for worker := iface.Worker(); b.Loop(); {
				worker.Progress()
			}
			if count > 1 {
				b.ReportMetric(float64(grown)/float64(count), "resident-B/endpoint")
			}
		})
	}
}

//go:build linux

package shm

import (
	"fmt"
	"os"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// BenchmarkStartUp times starting a process, opening both sides, connecting, and
// the arrival of a first message. The target is 10 ms.
func BenchmarkStartUp(b *testing.B) {
	for b.Loop() {
		p := ucttest.NewPair(b, acrossProcesses(b, Transport{}))
		p.Works(p.Endpoint)
		b.StopTimer()
		p.Peer.Close()
		require.NoError(b, p.Worker.Close())
		b.StartTimer()
	}
}

// BenchmarkPeerDeath times from SIGKILL to the failure of the survivor's endpoint,
// with default settings. The target is 100 ms.
func BenchmarkPeerDeath(b *testing.B) {
	var worst time.Duration
	for b.Loop() {
		b.StopTimer()
		p := ucttest.NewPairWith(b, acrossProcesses(b, Transport{}), uct.InterfaceConfig{})
		p.Works(p.Endpoint)
		b.StartTimer()
		start := time.Now()
		p.Peer.Kill()
		require.NoError(b, p.Worker.ProgressUntil(b.Context(), func() bool { return len(p.Failures) > 0 }))
		worst = max(worst, time.Since(start))
	}
	b.ReportMetric(float64(worst.Microseconds())/1000, "worst-ms")
}

func residentKiB(b *testing.B) float64 {
	debug.FreeOSMemory()
	statm, err := os.ReadFile("/proc/self/statm")
	require.NoError(b, err)
	var size, resident int
	_, err = fmt.Sscan(string(statm), &size, &resident)
	require.NoError(b, err)
	return float64(resident*os.Getpagesize()) / 1024
}

// BenchmarkQuietEndpoints times an empty Progress among endpoints that have each
// sent and received a message, and reports their memory. The targets are no
// slowing, and 16 KiB each at a thousand.
func BenchmarkQuietEndpoints(b *testing.B) {
	for _, count := range []int{1, 1000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			p := ucttest.NewPair(b, acrossProcesses(b, Transport{}))
			p.Works(p.Endpoint)
			before := residentKiB(b)
			crowd(p, count-1)
			hearFromAll(p)
			grown := residentKiB(b) - before
			for b.Loop() {
				p.Worker.Progress()
			}
			if count > 1 {
				b.ReportMetric(grown/float64(count-1), "KiB/endpoint")
			}
		})
	}
}

// BenchmarkStoppedPeer reports how much a sender grows while it keeps trying to
// send to a stopped process. The target is a stated cap of a few MiB.
func BenchmarkStoppedPeer(b *testing.B) {
	p := ucttest.NewPair(b, acrossProcesses(b, Transport{}))
	p.Works(p.Endpoint)
	p.Peer.Stop()
	payload, before := make([]byte, 1000), residentKiB(b)
	for b.Loop() {
		_ = p.Endpoint.AmShort(1, 0, payload) // refused once the ring is full
		p.Worker.Progress()
	}
	b.ReportMetric(residentKiB(b)-before, "KiB")
}

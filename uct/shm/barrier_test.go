//go:build linux

package shm

import (
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// twoWorkers returns an endpoint, and the channel on which another worker reads it.
func twoWorkers(t *testing.T) (ep *uct.Endpoint, reader *channel) {
	p, q := ucttest.NewPair(t, inProcess(Transport{})), ucttest.NewPair(t, inProcess(Transport{}))
	ep, err := p.Interface.NewEndpoint(uct.EndpointConfig{})
	require.NoError(t, err)
	partner, err := q.Interface.Connect(ep.Address(), uct.EndpointConfig{})
	require.NoError(t, err)
	require.NoError(t, ep.Connect(partner.Address()))
	require.NoError(t, q.Interface.SetHandler(1, nil))
	p.Until("the welcome", func() bool { return driverOf(ep).ready })
	q.Until("the hello", func() bool { return driverOf(partner).inbound != nil })
	return ep, driverOf(partner).inbound
}

// requireNoLostWakeUp runs event against the parking of c, on two threads and at every
// small offset in time. Each time, c must stay active or have its bell rung. A missing
// barrier shows within a few hundred rounds whenever both threads have a processor.
func requireNoLostWakeUp(t *testing.T, c *channel, prepare, event func()) {
	var started, ended atomic.Int64
	await := func(counter *atomic.Int64, past int64) {
		for polls := 1; counter.Load() == past; polls++ {
			if polls%100_000 == 0 {
				runtime.Gosched()
			}
		}
	}
	dally := func() {
		for range rand.IntN(1 << rand.IntN(10)) {
			started.Load()
		}
	}
	var other sync.WaitGroup
	defer other.Wait()
	defer started.Store(-1)
	other.Go(func() {
		for round := int64(0); ; round++ {
			await(&started, round)
			if started.Load() < 0 {
				return
			}
			dally()
			event()
			ended.Add(1)
		}
	})
	for round, end := int64(0), time.Now().Add(500*time.Millisecond); round < 20_000 && time.Now().Before(end); round++ {
		c.iface.activate(c)
		prepare()
		c.used = false
		started.Add(1)
		dally()
		c.iface.parkIdle()
		await(&ended, round)
		require.True(t, c.active || atomic.LoadUint64(c.own(parked)) == 0, "the wake-up of round %d was lost", round)
	}
}

func TestFrameWakesAReaderThatIsParking(t *testing.T) {
	for name, fenced := range map[string]bool{"after its own barrier": true, "after a forced barrier": false} {
		t.Run(name, func(t *testing.T) {
			ep, reader := twoWorkers(t)
			if !fenced && !membarrier(membarrierRegisterGlobalExpedited) {
				testenv.Missing(t, "the membarrier system call")
			}
			requireNoLostWakeUp(t, reader, func() {
				reader.drain()
				driverOf(ep).run = 0
				driverOf(ep).setFenced(fenced)
			}, func() { _ = ep.AmShort(1, 0, nil) })
		})
	}
}

func TestRoomWakesAWriterThatIsParking(t *testing.T) {
	ep, reader := twoWorkers(t)
	requireNoLostWakeUp(t, &driverOf(ep).channel, func() {
		for err := error(nil); err == nil; {
			_, err = ep.AmBcopy(1, roomStep, func(dst []byte) int { return len(dst) })
		}
	}, func() {
		h, _ := reader.rx.peek()
		reader.receive(h)
	})
}

func TestLongRunDropsItsBarriersUntilTheReaderParks(t *testing.T) {
	ep, reader := twoWorkers(t)
	if !membarrier(membarrierRegisterGlobalExpedited) {
		testenv.Missing(t, "the membarrier system call")
	}
	require.Eventually(t, enrolled.Load, 20*time.Second, time.Millisecond)
	for range longRun {
		require.True(t, driverOf(ep).fenced)
		require.NoError(t, ep.AmShort(1, 0, nil))
	}
	require.False(t, driverOf(ep).fenced)
	reader.drain()
	reader.used = false
	reader.iface.parkIdle()
	require.NoError(t, ep.AmShort(1, 0, nil))
	require.True(t, driverOf(ep).fenced)
}

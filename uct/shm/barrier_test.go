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
	"golang.org/x/sys/unix"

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

// A contest is a sleeper and a waker, of whom at least one must see the other.
type contest struct {
	prepare func()
	// warm reads what the waker will, so that its loads hit its cache and can pass its store.
	warm, wake func()
	sleep      func()
	noticed    func() bool
}

// run has the two meet on two threads, at every small offset in time. A missing barrier
// shows within a few thousand rounds, whenever both threads have a processor.
func (c contest) run(t *testing.T) {
	var started, ended atomic.Int64
	await := func(counter *atomic.Int64, past int64) {
		for polls := 1; counter.Load() == past; polls++ {
			if polls%100_000 == 0 {
				runtime.Gosched()
			}
		}
	}
	dally := func() {
		for range rand.IntN(1 << rand.IntN(13)) {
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
			c.warm()
			dally()
			c.wake()
			ended.Add(1)
		}
	})
	for round, end := int64(0), time.Now().Add(500*time.Millisecond); round < 20_000 && time.Now().Before(end); round++ {
		c.prepare()
		started.Add(1)
		dally()
		c.sleep()
		await(&ended, round)
		require.True(t, c.noticed(), "the wake-up of round %d was lost", round)
	}
}

// parking is a contest in which c must stay active, or have its bell rung by other.
func parking(c, other *channel, prepare, wake func()) contest {
	return contest{
		prepare: func() {
			c.iface.activate(c)
			prepare()
			c.used = false
		},
		warm: func() {
			atomic.LoadUint64(other.peerParked)
			other.rx.peek()
		},
		wake:    wake,
		sleep:   c.iface.parkIdle,
		noticed: func() bool { return c.active || atomic.LoadUint64(c.own(parked)) == 0 },
	}
}

func TestBellWakesAWorkerThatIsArming(t *testing.T) {
	ep, _ := twoWorkers(t)
	b, armed := &driverOf(ep).iface.bell, false
	contest{
		prepare: func() {
			b.disarm()
			b.answer(func(int) {})
		},
		warm:  func() { atomic.LoadUint64(b.asleep()) },
		wake:  func() { b.ring(0) },
		sleep: func() { armed = b.arm() },
		noticed: func() bool {
			_, err := unix.Read(b.eventfd, make([]byte, wordSize))
			return !armed || err == nil
		},
	}.run(t)
}

func TestFrameWakesAReaderThatIsParking(t *testing.T) {
	for name, fenced := range map[string]bool{"after its own barrier": true, "after a forced barrier": false} {
		t.Run(name, func(t *testing.T) {
			ep, reader := twoWorkers(t)
			if !fenced && !membarrier(membarrierRegisterGlobalExpedited) {
				testenv.Missing(t, "the membarrier system call")
			}
			parking(reader, &driverOf(ep).channel, func() {
				reader.drain()
				driverOf(ep).run = 0
				driverOf(ep).setFenced(fenced)
			}, func() { _ = ep.AmShort(1, 0, nil) }).run(t)
		})
	}
}

func TestRoomWakesAWriterThatIsParking(t *testing.T) {
	ep, reader := twoWorkers(t)
	parking(&driverOf(ep).channel, reader, func() {
		for err := error(nil); err == nil; {
			_, err = ep.AmBcopy(1, roomStep, func(dst []byte) int { return len(dst) })
		}
	}, func() {
		h, _ := reader.rx.peek()
		reader.receive(h)
	}).run(t)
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

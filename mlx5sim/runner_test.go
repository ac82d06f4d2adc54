package mlx5sim_test

import (
	"context"
	"fmt"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
)

// running returns a connection, among quiet others, on a fabric that runs by
// itself.
func running(t testing.TB, quiet int) (a, b *endpoint) {
	n := newNode(t, mlx5sim.NewFabric(mlx5sim.FabricConfig{}), mlx5sim.Config{})
	for range quiet {
		e := n.newRC()
		e.connectTo(e, 1, nil)
	}
	a, b = n.newRC(), n.newRC()
	connect(a, b, nil)
	return a, b
}

func (q *completions) await() cqe {
	for {
		if c, ok := q.poll(); ok {
			return c
		}
		runtime.Gosched()
	}
}

func TestRunsByItselfWithoutAllocating(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := running(t, 500)
	buffer, data, target, operand := pointer(b.memory, 0, 64), inline(pattern(50)), remote(b.memory, 128), operands(8, 1)
	reply := pointer(a.memory, 256, 8)
	assert.Zero(t, testing.AllocsPerRun(200, func() { // which also sets GOMAXPROCS to 1
		b.srq.post(buffer)
		a.post(opSend, 0, data)
		a.post(opFAdd, 0, target, operand, reply)
		a.post(opRead, signaled, target, reply)
		b.rx.await()
		a.tx.await()
	}))
	assert.Equal(t, pattern(50), b.memory.Bytes[:50])
	assert.EqualValues(t, 201, a.memory.Bytes[256])
	assert.NoError(t, a.fabric.Violations())
}

func TestAnIdleFabricWakesASleeper(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := running(t, 0)
	events := must(a.dev.OpenEvents())
	require.NoError(t, events.SubscribeCQ(a.tx.CQ, devx.EventCompletion, 9))
	a.tx.arm(0, false)
	time.Sleep(50 * time.Millisecond)
	a.post(opNOP, signaled)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	assert.EqualValues(t, 9, must(events.Wait(ctx)))
}

// BenchmarkRoundTrip times the model, from a post to its completion.
func BenchmarkRoundTrip(b *testing.B) {
	for _, quiet := range []int{0, 4000} {
		b.Run(fmt.Sprint("quiet=", quiet), func(b *testing.B) {
			e, peer := running(b, quiet)
			target, data := remote(peer.memory, 0), inline(pattern(8))
			for b.Loop() {
				e.post(opWrite, signaled, target, data)
				e.tx.await()
			}
		})
	}
}

// BenchmarkIdle reports the share of a core that an idle fabric takes.
func BenchmarkIdle(b *testing.B) {
	running(b, 1000)
	time.Sleep(500 * time.Millisecond) // for the naps to grow
	cpuTime := func() time.Duration {
		var usage syscall.Rusage
		require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := cpuTime()
	for b.Loop() {
		time.Sleep(time.Second)
	}
	b.ReportMetric(100*float64(cpuTime()-before)/float64(b.Elapsed()), "%CPU")
}

package core_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

// burst sends messages, most of them short enough for a ring, and checks that they
// arrive in order.
func (p *pair) burst(rng *rand.Rand) {
	src := testbed.Bytes(20_000, rng.Uint64())
	var want [][]byte
	for range 1 + rng.IntN(60) {
		want = append(want, src[rng.IntN(100):][:rng.IntN([]int{9, 9, 9, 200, 260, 19_000}[rng.IntN(6)])])
		p.send(uint64(len(want)), want[len(want)-1])
	}
	for i, data := range want {
		got := p.recv(0, 0, make([]byte, len(data)))
		p.succeed(got)
		require.EqualValues(p, i+1, got.Tag())
		testbed.SameBytes(p, data, got.Bytes())
	}
}

func (p *pair) earnRing(rng *rand.Rand) {
	for before := p.b.Counters().ByRing; p.b.Counters().ByRing < before+300; {
		p.burst(rng)
	}
}

func TestOrderIsKeptAcrossTheRingAndTheQueue(t *testing.T) {
	bed, rng := testbed.Model(t, mlx5sim.Config{}), rand.New(rand.NewPCG(3, 3))
	bed.Adapter.SetFaults(mlx5sim.Faults{Delay: 8})
	p := newPair(t, bed, core.Config{})
	for range 3 {
		p.earnRing(rng)
		require.NotZero(t, bed.Adapter.Stats().Writes)
		p.send(1, nil)
		p.wb.Arm() // closes the ring, with traffic under way
		p.succeed(p.recv(1, exact, nil))
		p.burst(rng)
	}
	p.earnRing(rng)
	p.succeed(p.send(1, []byte("last")), p.post(p.a.Shutdown))
	require.Equal(t, "last", string(p.recv(1, exact, make([]byte, 4)).Bytes()))
}

func TestASleeperGetsARingMessageFromASenderThatMakesNoProgress(t *testing.T) {
	p, rng := newPair(t, testbed.Model(t, mlx5sim.Config{}), core.Config{}), rand.New(rand.NewPCG(4, 4))
	p.earnRing(rng)
	p.roundTrip()
	p.roundTrip()
	got, before := p.recv(1, exact, make([]byte, 4)), p.b.Counters().ByRing
	for !p.wb.Arm() {
		p.wb.Progress()
	}
	require.NoError(t, p.a.TrySend(1, []byte("wake")))
	require.NoError(t, p.wb.Sleep(testbed.Context(t)))
	require.NoError(t, p.wb.ProgressUntil(testbed.Context(t), func() bool { return !got.Pending() }))
	require.Equal(t, "wake", string(got.Bytes()))
	require.Equal(t, before+1, p.b.Counters().ByRing)
}

func TestRingsCanBeTurnedOff(t *testing.T) {
	bed, rng := testbed.Model(t, mlx5sim.Config{}), rand.New(rand.NewPCG(3, 3))
	p := newPair(t, bed, core.Config{NoEagerRings: true})
	for range 50 {
		p.burst(rng)
	}
	require.Zero(t, bed.Adapter.Stats().Writes)
}

package mlx5_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/ucttest"
	"github.com/gouct/gouct/uct/ud"
)

// udSubject returns two adapters on a fabric that runs by itself.
func udSubject(t *testing.T, hardware mlx5.Hardware, models [2]mlx5sim.Config, faults mlx5sim.Faults) (ucttest.Subject, [2]*mlx5sim.Adapter) {
	fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{Seed: 1})
	var adapters [2]*mlx5sim.Adapter
	for side, model := range models {
		adapter, err := fabric.NewAdapter(model)
		require.NoError(t, err)
		adapter.SetFaults(faults)
		adapters[side] = adapter
		t.Cleanup(func() {
			require.NoError(t, fabric.Violations())
			require.Zero(t, adapter.Objects())
			require.Zero(t, adapter.Stats().ErrorCompletions)
		})
	}
	return ucttest.Subject{Open: func(side ucttest.Side) (*uct.Domain, error) {
		transport := mlx5.UD{Hardware: hardware, Config: ud.Config{PeerTimeout: time.Second}}
		transport.Sim = adapters[side].Open
		return transport.Open(mlx5.SimDevice)
	}}, adapters
}

func TestUDConformance(t *testing.T) {
	t.Run("compact addresses", func(t *testing.T) {
		subject, _ := udSubject(t, mlx5.Hardware{}, [2]mlx5sim.Config{}, mlx5sim.Faults{})
		ucttest.Run(t, subject)
	})
	t.Run("global addresses, unequal MTUs and counters near their wrap", func(t *testing.T) {
		large := mlx5sim.Config{RoCE: true, WQCounter: math.MaxUint16 - 20, CQCounter: 1<<24 - 20}
		small := large
		small.MTU = 1024
		subject, _ := udSubject(t, mlx5.Hardware{NoBlueFlame: true, CQESize: 64}, [2]mlx5sim.Config{large, small}, mlx5sim.Faults{})
		subject.Slow = true
		ucttest.Run(t, subject)
	})
}

func TestUDDeliversThroughLoss(t *testing.T) {
	subject, adapters := udSubject(t, mlx5.Hardware{}, [2]mlx5sim.Config{}, mlx5sim.Faults{DatagramLoss: 0.2, Delay: 3})
	p := ucttest.NewPair(t, subject)
	p.Peer.StartStream(1, 2000)
	p.AwaitStream(1, 2000)
	assert.Positive(t, adapters[ucttest.Target].Stats().DroppedDatagrams)
}

func TestUDAnswersForAWorkerThatIsBusy(t *testing.T) {
	subject, _ := udSubject(t, mlx5.Hardware{}, [2]mlx5sim.Config{}, mlx5sim.Faults{})
	p := ucttest.NewPairWith(t, subject, uct.InterfaceConfig{Keepalive: 10 * time.Millisecond})
	p.Peer.Pause()
	start := time.Now()
	p.Until("the timeout passes", func() bool { return time.Since(start) > p.Interface.Attributes().PeerTimeout*5/4 })
	p.Peer.Resume()
	p.Works(p.Endpoint)
}

// One op is one message through the public endpoint to the doorbell, as in
// BenchmarkPost. The model and the receiver run between bursts, untimed.
func BenchmarkPostUD(b *testing.B) {
	b.Run("am_short", timeDatagrams(mlx5sim.Config{}, 8, 1, burstAmShort))
	b.Run("am_short_global", timeDatagrams(mlx5sim.Config{RoCE: true}, 8, 1, burstAmShort))
	b.Run("am_short_batch", timeDatagrams(mlx5sim.Config{}, 8, batchSize, burstBatch))
	b.Run("am_short_128B", timeDatagrams(mlx5sim.Config{}, 120, 1, burstAmPayload))
	b.Run("am_bcopy_1KiB", timeDatagrams(mlx5sim.Config{}, 1024, 1, burstAmBcopy))
	b.Run("am_bcopy_4000B", timeDatagrams(mlx5sim.Config{}, 4000, 1, burstAmBcopy))
}

func timeDatagrams(model mlx5sim.Config, size, perPacket int, burst func(*poster, int) error) func(*testing.B) {
	const burstSize = 32 // the first congestion window, so that no message waits
	return func(b *testing.B) {
		r, transport := newRig(b), new(mlx5.UD)
		sender, target := r.hostOf(model, transport, &transport.Hardware), r.hostOf(model, transport, &transport.Hardware)
		require.NoError(b, target.iface.SetHandler(0, func(uct.Message) {}))
		ep, _ := sender.connect(target)
		p := &poster{ep: ep, data: make([]byte, size), ops: make([]uct.BatchOp, batchSize)}
		var flushed ucs.Completion
		flush := func() {
			if err := ep.Flush(uct.FlushLocal, &flushed); err != nil || r.await(&flushed) != nil {
				b.Fatal(err, flushed.Err())
			}
		}
		flush()

		timeBursts(b, burstSize, p, burst, flush)
		require.EqualValues(b, b.N, target.iface.Counters().Received.Calls)
		require.GreaterOrEqual(b, int(sender.adapter.Stats().Sends), b.N/perPacket, "messages have shared packets")
	}
}

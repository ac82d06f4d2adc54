package mlx5_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
)

// onRCAndDC runs test on a sender, and a receiver that has few buffers.
func onRCAndDC(t *testing.T, buffers int, test func(r *rig, from, to *host)) {
	queues := rc.Config{ReceiveBuffers: buffers, Window: 100}
	t.Run("RC", func(t *testing.T) {
		r := newRig(t)
		test(r, r.host(mlx5sim.Config{}, mlx5.Transport{}), r.host(mlx5sim.Config{}, mlx5.Transport{RC: queues}))
	})
	t.Run("DC", func(t *testing.T) {
		r := newRig(t)
		test(r, r.dcHost(mlx5sim.Config{}, mlx5.DC{}), r.dcHost(mlx5sim.Config{}, mlx5.DC{RC: queues}))
	})
}

func (r *rig) send(ep *uct.Endpoint, message []byte) {
	r.post(func() error {
		_, err := ep.AmBcopy(0, len(message), func(dst []byte) int { return copy(dst, message) })
		return err
	})
}

func TestAHandlerThatPanicsCostsNoReceiveBuffer(t *testing.T) {
	onRCAndDC(t, 1, func(r *rig, from, to *host) {
		ep, _ := from.connect(to)
		require.NoError(r, to.iface.SetHandler(0, func(m uct.Message) { panic(string(m.Data)) }))
		for size := range 10 {
			message := random(1, 10*size)
			r.send(ep, message)
			require.PanicsWithValue(r, string(message), r.settle)
		}
	})
}

// Closing an endpoint polls the CQ, but may run no handler.
func TestMessagesStayInOrderAndKeptOnesIntactAcrossAClose(t *testing.T) {
	onRCAndDC(t, 15, func(r *rig, from, to *host) {
		ep, _ := from.connect(to)
		var kept []uct.Kept
		require.NoError(r, to.iface.SetHandler(0, func(m uct.Message) { kept = append(kept, m.Keep()) }))
		for round := range 8 {
			var sent [][]byte
			for i, size := range []int{1000, 8, 60, 300, 0, 2000, 20, 100, 500, 4000} {
				sent = append(sent, random(uint64(round*10+i), size))
				r.send(ep, sent[i])
				if i == round {
					r.fabric.Settle()
					require.NoError(r, to.newEndpoint().Close())
					require.Empty(r, kept)
				}
			}
			r.until(func() bool { return len(kept) == len(sent) })
			for i, k := range kept {
				require.Equal(r, string(sent[i]), string(k.Data))
				k.Release()
			}
			kept = nil
		}
	})
}

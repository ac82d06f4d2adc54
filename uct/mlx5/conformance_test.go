package mlx5_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
	"github.com/gouct/gouct/uct/ucttest"
)

func TestConformance(t *testing.T) {
	for name, c := range map[string]struct {
		transport  mlx5.Transport
		initiators int // if not zero, the transport is DC
		model      mlx5sim.Config
		faults     mlx5sim.Faults
		slow       bool
	}{
		"defaults":    {},
		"tag offload": {transport: mlx5.Transport{TagOffload: true}, slow: true},
		"multi-packet receives, with the fewest buffers, on a slow card with a small MTU": {
			transport: mlx5.Transport{MultiPacket: true, RC: rc.Config{ReceiveBuffers: 1, Window: 64}},
			model:     mlx5sim.Config{RoCE: true, MTU: 1024, WQCounter: math.MaxUint16 - 20},
			faults:    mlx5sim.Faults{Delay: 2, FlushReceives: true},
			slow:      true,
		},
		"a slow and unlucky RoCE card near its counters' wrap": {
			model:  mlx5sim.Config{RoCE: true, MTU: 1024, BigEndianAtomics: true, WQCounter: math.MaxUint16 - 20, CQCounter: 1<<24 - 20},
			faults: mlx5sim.Faults{Delay: 4, FlushReceives: true},
			slow:   true,
		},
		"adaptive routing that cannot be refused, and plain replies": {
			model: mlx5sim.Config{AdaptiveRouting: true, NoForcedOrder: true, PlainCQEReplies: true},
			slow:  true,
		},
		"relaxed keys, and adaptive routing that can be refused": {
			model: mlx5sim.Config{AdaptiveRouting: true, RelaxedKeysOnly: true, RoCE: true, Bonded: true},
			slow:  true,
		},
		"a card with few features, and the smallest queues": {
			transport: mlx5.Transport{
				Hardware: mlx5.Hardware{CQESize: 64},
				RC:       rc.Config{SendQueue: 16, SendCQ: 16, SendBuffers: 2, ReceiveBuffers: 7, Window: 2, ReadBytes: 100},
			},
			model: mlx5sim.Config{NoBlueFlame: true, NoMaskedAtomics: true, NoDeviceMemory: true},
			slow:  true,
		},
		"DC": {initiators: 32, slow: true},
		"DC on one initiator of a slow RoCE card that reorders, near its counters' wrap": {
			initiators: 1,
			transport:  mlx5.Transport{Hardware: mlx5.Hardware{CQESize: 64}, RC: rc.Config{SendQueue: 16, SendCQ: 64, ReceiveBuffers: 7, Window: 2}},
			model: mlx5sim.Config{
				RoCE: true, MTU: 1024, BigEndianAtomics: true, AdaptiveRouting: true, NoForcedOrder: true, RelaxedKeysOnly: true,
				WQCounter: math.MaxUint16 - 20,
			},
			faults: mlx5sim.Faults{Delay: 4},
			slow:   true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{Seed: 1})
			var adapters [2]*mlx5sim.Adapter
			for side := range adapters {
				var err error
				adapters[side], err = fabric.NewAdapter(c.model)
				require.NoError(t, err)
				adapters[side].SetFaults(c.faults)
			}
			ucttest.Run(t, ucttest.Subject{Slow: c.slow, Open: func(side ucttest.Side) (*uct.Domain, error) {
				transport := c.transport
				transport.Sim, transport.Path.AckTimeout = adapters[side].Open, 100*time.Millisecond
				if c.initiators > 0 {
					return mlx5.DC{Hardware: transport.Hardware, RC: transport.RC, Initiators: c.initiators}.Open(mlx5.SimDevice)
				}
				return transport.Open(mlx5.SimDevice)
			}})
			require.NoError(t, fabric.Violations())
			require.Zero(t, adapters[0].Objects())
			require.Zero(t, adapters[1].Objects())
		})
	}
}

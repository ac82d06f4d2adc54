package mlx5_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/ucttest"
)

// The peer comes back on the same adapter, where it gets the same address and
// may get the same queue pair numbers and keys. Each time, the survivor's first
// attempt to connect fails in the firmware.
func TestASurvivorOutlivesRestartsAndFailedTransitions(t *testing.T) {
	testenv.CheckLeaks(t)
	fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{})
	var adapters [2]*mlx5sim.Adapter
	for side := range adapters {
		var err error
		adapters[side], err = fabric.NewAdapter(mlx5sim.Config{})
		require.NoError(t, err)
	}
	subject := ucttest.Subject{Open: func(side ucttest.Side) (*uct.Domain, error) {
		hardware := mlx5.Hardware{Sim: adapters[side].Open, Path: devx.PathOptions{AckTimeout: time.Millisecond}}
		return mlx5.Transport{Hardware: hardware}.Open(mlx5.SimDevice)
	}}
	p := ucttest.NewPair(t, subject)
	steady, steadyPeer, survivor := p.Endpoint, p.Peer, adapters[ucttest.Initiator]
	before := [2]mlx5sim.Objects{adapters[0].Objects(), adapters[1].Objects()}

	var old *ucttest.Window
	for life := range 100 {
		p.Peer = ucttest.StartPeer(t, subject, -1)
		unlucky, err := p.Interface.NewEndpoint(uct.EndpointConfig{})
		require.NoError(t, err)
		address := acceptAtPeer(p.Peer, unlucky.Address())
		transition := []string{"INIT2RTR_QP", "RTR2RTS_QP"}[life%2]
		survivor.Fail(mlx5sim.Failure{Call: transition, Syndrome: 0x5eed})
		var refusal *devx.Error
		require.ErrorAs(t, unlucky.Connect(address), &refusal)
		require.Equal(t, []any{transition, uint32(0x5eed)}, []any{refusal.Step, refusal.Syndrome})
		require.Error(t, unlucky.AmShort(1, 0, nil))
		require.NoError(t, unlucky.Close())

		p.Endpoint = p.Connect(p.Peer)
		window := p.Expose(ucttest.Allocated, 8, uct.RemoteWrite)
		if old != nil {
			require.ErrorIs(t, p.Endpoint.PutShort([]byte("too late"), old.Key, 0), ucs.ErrStale)
			require.NoError(t, old.Key.Close())
		}
		window.Want[0] = byte(life)
		p.Post(func() error { return p.Endpoint.PutShort(window.Want[:1], window.Key, 0) })
		p.Flush()
		window.Check()

		p.Peer.Kill()
		require.NoError(t, p.Endpoint.Close())
		old, p.Endpoint, p.Peer = window, steady, steadyPeer
		p.Works(steady)
	}
	require.NoError(t, old.Key.Close())
	require.Equal(t, before, [2]mlx5sim.Objects{adapters[0].Objects(), adapters[1].Objects()})
	require.NoError(t, fabric.Violations())
}

// acceptAtPeer returns the address of a new endpoint there, connected to ours.
var acceptAtPeer = ucttest.Remote(func(n *ucttest.Node, ours []byte) []byte {
	ep, err := n.Interface.NewEndpoint(uct.EndpointConfig{})
	require.NoError(n.T, err)
	require.NoError(n.T, ep.Connect(ours))
	return ep.Address()
})

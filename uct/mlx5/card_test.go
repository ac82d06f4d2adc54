package mlx5_test

import (
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
)

func TestAClosedKeyNeverOpensALaterRegion(t *testing.T) {
	r := newRig(t)
	a, b, _ := r.pair(mlx5sim.Config{}, mlx5.Transport{})
	memory := make([]byte, 8)
	region, err := b.domain.Register(memory, uct.RemoteAll)
	require.NoError(t, err)
	stale := a.keyOf(region)
	for range 256 { // which brings the device's key round to the same number
		require.NoError(t, region.Close())
		region, err = b.domain.Register(memory, uct.RemoteAll)
		require.NoError(t, err)
	}
	ep, _ := a.connect(b)
	var comp ucs.Completion
	require.NoError(t, ep.PutShort([]byte("intruder"), stale, 0))
	require.NoError(t, ep.Flush(uct.FlushRemote, &comp))
	require.ErrorIs(t, r.await(&comp), ucs.ErrRemoteAccess)
	require.Equal(t, make([]byte, 8), memory)
}

func TestPostingRightAfterConnectWaitsForNoResend(t *testing.T) {
	const size = 1 << 20
	for _, announced := range []bool{false, true} {
		for name, transport := range map[string]mlx5.Transport{
			"defaults": {}, "tag offload": {TagOffload: true}, "small queues": {RC: rc.Config{SendQueue: 16, SendCQ: 16}},
		} {
			t.Run(fmt.Sprintf("%s, addresses exchanged first: %v", name, announced), func(t *testing.T) {
				r := newRig(t)
				a, b := r.host(mlx5sim.Config{}, transport), r.host(mlx5sim.Config{}, transport)
				early, late := a.newEndpoint(), b.newEndpoint()
				var address []byte
				if announced {
					address = early.Address()
				}
				require.NoError(t, early.Connect(late.Address()))
				if !announced {
					address = early.Address()
				}
				source := a.allocate(size)
				copy(source.Bytes(), random(1, size))
				target, key := b.expose(size, a)
				require.NoError(t, early.PutZcopy(source.Bytes(), source, key, 0, nil))
				sent := 0
				for early.AmShort(0, uint64(sent), nil) == nil {
					sent++
				}
				r.settle()

				require.NoError(t, late.Connect(address))
				require.NoError(t, late.AmShort(0, 0, nil))
				r.until(func() bool { return len(a.inbox) == 1 && len(b.inbox) == sent })
				require.Equal(t, source.Bytes(), target)
				require.Zero(t, a.adapter.Stats().Timeouts+b.adapter.Stats().Timeouts)
			})
		}
	}
}

func TestAFlushRightAfterConnectWaitsForNoResend(t *testing.T) {
	r := newRig(t)
	a, b := r.host(mlx5sim.Config{}, mlx5.Transport{}), r.host(mlx5sim.Config{}, mlx5.Transport{})
	early, late := a.newEndpoint(), b.newEndpoint()
	earlyAddress := early.Address()
	require.NoError(t, early.Connect(late.Address()))
	r.settle()
	require.NoError(t, late.Connect(earlyAddress))
	r.flush(early, uct.FlushLocal)
	require.Zero(t, a.adapter.Stats().Timeouts)
}

// reordering are the cards on which a later request may pass a put.
var reordering = map[string]mlx5sim.Config{
	"adaptive routing":                    {AdaptiveRouting: true},
	"adaptive routing, not to be refused": {AdaptiveRouting: true, NoForcedOrder: true},
	"relaxed keys":                        {RelaxedKeysOnly: true},
	"both":                                {AdaptiveRouting: true, NoForcedOrder: true, RelaxedKeysOnly: true, RoCE: true},
}

func TestFenceAndFlushOrderPutsOnACardThatReorders(t *testing.T) {
	for name, model := range reordering {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			a, b, ep := r.pair(model, mlx5.Transport{RC: rc.Config{SendQueue: 16}})
			target, key := b.expose(16, a)
			le := binary.LittleEndian
			data, flag := target[:8], target[8:]
			post := func(value, offset uint64) {
				for ep.PutShort(le.AppendUint64(nil, value), key, offset) != nil {
					r.step()
					require.GreaterOrEqual(t, le.Uint64(data), le.Uint64(flag), "the flag passed its data")
				}
			}
			for round := range uint64(300) {
				post(round, 0)
				require.NoError(t, ep.Fence())
				post(round, 8)
				require.NoError(t, ep.Fence())
			}
			for round := range uint64(50) {
				post(1000+round, 0)
				r.flush(ep, uct.FlushRemote)
				require.Equal(t, 1000+round, le.Uint64(data))
			}
		})
	}
}

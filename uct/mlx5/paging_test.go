package mlx5_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/self"
)

func TestRegionsArePagedOnDemand(t *testing.T) {
	t.Run("RC", func(t *testing.T) {
		r := newRig(t)
		pageOnDemand(t, r, r.host(mlx5sim.Config{}, mlx5.Transport{}), r.host(mlx5sim.Config{}, mlx5.Transport{}))
	})
	t.Run("DC", func(t *testing.T) {
		r := newRig(t)
		pageOnDemand(t, r, r.dcHost(mlx5sim.Config{}, mlx5.DC{}), r.dcHost(mlx5sim.Config{}, mlx5.DC{}))
	})
}

func pageOnDemand(t *testing.T, r *rig, a, b *host) {
	const size = 30_000
	ep, _ := a.connect(b)
	source, target := random(1, size), make([]byte, 2*size)
	local, err := a.domain.Register(source, uct.Implicit|uct.ReadOnly)
	if errors.Is(err, errors.ErrUnsupported) {
		testenv.Missing(t, "Linux 5.14 or later, on which the model can page: %v", err)
	}
	require.NoError(t, err)
	remote, err := b.domain.Register(target, uct.RemoteAll|uct.OnDemand)
	require.NoError(t, err)
	require.NoError(t, errors.Join(local.Prefetch(source), remote.Prefetch(target[:size])))
	require.ErrorIs(t, local.Prefetch(target), ucs.ErrInvalid)

	for faults, offset := range []int{0, size} {
		require.NoError(t, ep.PutZcopy(source, local, a.keyOf(remote), uint64(offset), nil))
		r.flush(ep, uct.FlushRemote)
		require.Equal(t, source, target[offset:][:size])
		require.EqualValues(t, faults, a.adapter.Stats().PageFaults+b.adapter.Stats().PageFaults)
	}

	refused := a.adapter.Fail(mlx5sim.Failure{Call: "CREATE_MKEY"})
	_, err = a.domain.Register(target, uct.Implicit)
	require.NoError(t, err)
	require.False(t, refused(), "implicit regions share one key")
	_, err = a.domain.Register(target, uct.Implicit|uct.RemoteRead)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	require.NoError(t, remote.Close())
	require.ErrorIs(t, remote.Prefetch(target), ucs.ErrClosed)
}

func TestMemoryThatADeviceLacksIsUnsupported(t *testing.T) {
	ofCPU, err := self.Transport{}.Open("")
	require.NoError(t, err)
	defer func() { require.NoError(t, ofCPU.Close()) }()
	buf := make([]byte, 64)
	for _, domain := range []*uct.Domain{ofCPU, newRig(t).host(mlx5sim.Config{NoODP: true}, mlx5.Transport{}).domain} {
		for _, access := range []uct.Access{uct.OnDemand, uct.Implicit} {
			_, err = domain.Register(buf, access)
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.ErrorContains(t, err, "no on-demand paging")
		}
		_, err = domain.RegisterDMABuf(buf, 0, 0, 0)
		require.ErrorIs(t, err, errors.ErrUnsupported)
	}
}

package mlx5_test

import (
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

// newRunningRig is newRig with adapters that work by themselves, since binding waits for one.
func newRunningRig(t *testing.T) *rig {
	r, stop := newRig(t), make(chan struct{})
	var stepping sync.WaitGroup
	stepping.Go(func() {
		for {
			select {
			case <-stop:
				return
			case <-time.After(50 * time.Microsecond):
				r.fabric.Step()
			}
		}
	})
	t.Cleanup(func() { close(stop); stepping.Wait() })
	return r
}

func TestAWindowOpensItsOwnBytesUntilItCloses(t *testing.T) {
	r := newRunningRig(t)
	a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
	memory := random(1, 10_000)
	parent, err := b.domain.Register(memory, 0)
	require.NoError(t, err)
	var first *uct.RemoteKey
	keys := 0
	for i := range 257 { // the last has the key's number and low byte of the first
		part := memory[1+i:][:5000]
		window, err := parent.Window(part, uct.RemoteRead|uct.RemoteWrite)
		require.NoError(t, err)
		key, got := a.keyOf(window), make([]byte, len(part))
		require.NoError(t, ep.PutShort([]byte{byte(i), 7}, key, uint64(len(part)-2)))
		r.flush(ep, uct.FlushRemote)
		require.NoError(t, ep.GetBcopy(got, key, 0, nil))
		r.flush(ep, uct.FlushLocal)
		require.Equal(t, part, got)
		require.Equal(t, []byte{byte(i), 7}, part[len(part)-2:])
		require.ErrorIs(t, parent.Close(), ucs.ErrBusy)
		if i == 0 {
			first, keys = key, b.adapter.Objects().MemoryKeys
		}
		if i < 256 {
			require.NoError(t, window.Close())
		}
	}
	require.Equal(t, keys, b.adapter.Objects().MemoryKeys)
	require.NoError(t, ep.GetBcopy(make([]byte, 1), first, 0, nil))
	r.until(func() bool { return ep.Err() != nil })
	require.ErrorIs(t, ep.Err(), ucs.ErrRemoteAccess)
	// The domain's Close takes the last window before its parent.
}

func TestAClosedWindowIsRefusedEvenIfTheCardHasStalled(t *testing.T) {
	t.Parallel()
	for _, stall := range []bool{false, true} {
		r := newRunningRig(t)
		a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
		parent := b.allocate(100)
		window, err := parent.Window(parent.Bytes()[10:20], uct.RemoteWrite)
		require.NoError(t, err)
		key := a.keyOf(window)
		b.adapter.SetFaults(mlx5sim.Faults{Stall: stall})
		require.NoError(t, window.Close())
		b.adapter.SetFaults(mlx5sim.Faults{})
		require.NoError(t, errors.Join(ep.PutShort([]byte{1}, key, 0), ep.Probe()))
		r.until(func() bool { return ep.Err() != nil })
		require.ErrorIs(t, ep.Err(), ucs.ErrRemoteAccess)
		require.Equal(t, make([]byte, 100), parent.Bytes())
	}
}

func TestImpossibleWindowsAreRefused(t *testing.T) {
	r, memory := newRunningRig(t), make([]byte, 100)
	h := r.host(mlx5sim.Config{}, mlx5.Transport{})
	parent, err := h.domain.Register(memory[10:90], uct.ReadOnly)
	require.NoError(t, err)
	window, err := parent.Window(memory[10:20], uct.RemoteRead)
	require.NoError(t, err)
	for _, bad := range []struct {
		of     *uct.Region
		buf    []byte
		access uct.Access
	}{
		{parent, memory[9:20], uct.RemoteRead}, {parent, memory[80:91], uct.RemoteRead}, {parent, memory[20:20], uct.RemoteRead},
		{parent, memory[10:20], 0}, {parent, memory[10:20], uct.RemoteWrite}, {parent, memory[10:20], uct.RemoteRead | uct.OnDemand},
		{window, memory[10:20], uct.RemoteRead},
	} {
		_, err := bad.of.Window(bad.buf, bad.access)
		require.ErrorIs(t, err, ucs.ErrInvalid)
	}
	require.NoError(t, errors.Join(window.Close(), parent.Close()))
	_, err = parent.Window(memory[10:20], uct.RemoteRead)
	require.ErrorIs(t, err, ucs.ErrClosed)

	parent = r.host(mlx5sim.Config{NoWindows: true}, mlx5.Transport{}).allocate(100)
	_, err = parent.Window(parent.Bytes(), uct.RemoteRead)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.NoError(t, parent.Close())
}

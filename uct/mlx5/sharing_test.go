package mlx5_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

// An interloper is a lock whose next holder runs as soon as it is released.
type interloper func()

func (interloper) Lock()     {}
func (i interloper) Unlock() { i() }

func TestOtherEndpointsWorkWhileFirmwareDoes(t *testing.T) {
	r := newRig(t)
	a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
	memory, key := b.expose(8, a)
	turns := 0
	lock := interloper(func() {
		turns++
		require.NoError(t, ep.PutShort([]byte{byte(turns)}, key, 0))
		r.flush(ep, uct.FlushRemote)
		require.EqualValues(t, turns, memory[0])
	})
	stopped := false
	a.worker.Share(lock, func() { stopped = true })
	unlocks := func(call func() error) {
		before := turns
		a.worker.Unlocking(func() { require.NoError(t, call()) })
		require.Greater(t, turns, before)
	}
	var fresh *uct.Endpoint
	theirs := b.newEndpoint()
	unlocks(func() (err error) {
		fresh, err = a.iface.NewEndpoint(uct.EndpointConfig{})
		return err
	})
	unlocks(func() error { return fresh.Connect(theirs.Address()) })
	require.NoError(t, theirs.Connect(fresh.Address()))
	r.post(func() error { return fresh.AmShort(0, 7, nil) })
	r.until(func() bool { return len(b.inbox) == 1 })

	// The teardown of an endpoint that stops elsewhere waits for Unlocking too.
	canceled := false
	require.NoError(t, fresh.Flush(uct.FlushCancel, &ucs.Completion{Done: func(error) { canceled = true }}))
	a.worker.Progress()
	require.True(t, stopped && !canceled)
	unlocks(func() error { return nil })
	require.True(t, canceled)
}

func TestABatchOfTransfersEndsInOneCompletion(t *testing.T) {
	const count, size = 24, 1000
	r := newRig(t)
	a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
	memory, key := b.expose(count*size, a)
	local := a.allocate(count * size)
	for seed, op := range []uct.Op{uct.OpGetZcopy, uct.OpPutZcopy, uct.OpGetBcopy, uct.OpPutBcopy} {
		copy(memory, random(uint64(seed), len(memory)))
		copy(local.Bytes(), random(uint64(seed)+10, len(memory)))
		var ops []uct.BatchOp
		for i := range count {
			ops = append(ops, uct.BatchOp{Op: op, Data: local.Bytes()[i*size:][:size], Region: local, Key: key, Offset: uint64(i * size)})
		}
		scope, want := uct.FlushLocal, string(memory)
		if op == uct.OpPutZcopy || op == uct.OpPutBcopy {
			ops, scope, want = append(ops, uct.BatchOp{Op: uct.OpFlush}), uct.FlushRemote, string(local.Bytes())
		}
		before := a.adapter.Stats().Completions
		n, err := ep.PostBatch(ops)
		require.NoError(t, err)
		require.Len(t, ops, n)
		r.flush(ep, scope)
		require.True(t, want == string(memory) && want == string(local.Bytes()), op)
		if op == uct.OpGetZcopy || op == uct.OpPutZcopy {
			require.EqualValues(t, 1, a.adapter.Stats().Completions-before, op)
		}
	}
}

func TestOnlyAnEndpointThatAsksIsRoutedAdaptively(t *testing.T) {
	for _, adaptive := range []bool{false, true} {
		r := newRig(t)
		model, config := mlx5sim.Config{AdaptiveRouting: true}, uct.EndpointConfig{AdaptiveRouting: adaptive}
		a, b := r.host(model, mlx5.Transport{}), r.host(model, mlx5.Transport{})
		ep, err := a.iface.NewEndpoint(config)
		require.NoError(t, err)
		theirs, err := b.iface.Connect(ep.Address(), config)
		require.NoError(t, err)
		require.NoError(t, ep.Connect(theirs.Address()))
		region, err := b.domain.Allocate(1, uct.RemoteWrite|uct.Unordered)
		require.NoError(t, err)
		key, overtaken := a.keyOf(region), false
		for range 100 {
			region.Bytes()[0] = 0
			for _, value := range []byte{1, 2} {
				r.post(func() error { return ep.PutShort([]byte{value}, key, 0) })
			}
			r.flush(ep, uct.FlushRemote)
			require.NotZero(t, region.Bytes()[0], "the flush has overtaken both")
			overtaken = overtaken || region.Bytes()[0] == 1
		}
		require.Equal(t, adaptive, overtaken)
	}
}

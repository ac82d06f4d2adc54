package devxtest

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
)

func onDemandPaging(t *testing.T, r *Rig) {
	const size = 20_001
	memory := make([]byte, size+2)
	target, err := r.PD.Register(memory[1:][:size], allAccess|devx.OnDemand)
	if !r.Caps().OnDemand {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		_, err = r.PD.RegisterImplicit(0)
		require.ErrorIs(t, err, errors.ErrUnsupported)
		return
	}
	require.NoError(t, err)
	_, err = r.PD.RegisterImplicit(devx.RemoteRead)
	require.ErrorIs(t, err, ucs.ErrInvalid)

	implicit, from, back := must(r.PD.RegisterImplicit(devx.LocalWrite)), r.random(size), make([]byte, size)
	require.NoError(t, target.Prefetch(target.Bytes[5000:9000], true))
	require.NoError(t, implicit.Prefetch(back[:100], true))
	require.ErrorIs(t, target.Prefetch(memory[1:], true), ucs.ErrInvalid)
	require.ErrorIs(t, from.Prefetch(from.Bytes, false), ucs.ErrInvalid)

	a, b := r.pair()
	a.write(from, target.Addr, target.Key)
	b.succeed(rdma(mlx5hw.OpRead, &devx.MKey{Key: implicit.Key, Addr: mem.Addr(back), Bytes: back}, target.Addr, target.Key))
	require.Equal(t, from.Bytes, back)

	for _, bad := range []mlx5hw.Data{{Addr: target.Addr + 1, Key: target.Key}, {Addr: mem.Addr(memory), Key: implicit.Key}} {
		a, _ := r.pair()
		c := a.do(rdma(mlx5hw.OpWrite, from, bad.Addr, bad.Key))
		require.Equal(t, mlx5hw.SyndromeRemoteAccess, c.Syndrome(), "%v", c.CQE)
	}
	require.Equal(t, append(append([]byte{0}, from.Bytes...), 0), memory)
}

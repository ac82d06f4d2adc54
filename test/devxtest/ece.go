package devxtest

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
)

func connectionOptions(t *testing.T, r *Rig) {
	if !r.Caps().ECE {
		require.ErrorIs(t, r.SetECE(devx.AllECE), errors.ErrUnsupported)
		return
	}
	granted := func(asked devx.ECE) devx.ECE {
		require.NoError(t, r.SetECE(asked))
		a, _ := r.pair()
		from, to := r.random(5000), r.random(5000)
		a.write(from, to.Addr, to.Key)
		require.Equal(t, from.Bytes, to.Bytes)
		return must(a.Query()).ECE
	}
	all := granted(devx.AllECE)
	version := all >> 28 << 28
	require.NotZero(t, version)
	require.NotEqual(t, devx.AllECE, all)
	require.Equal(t, version, granted(version))
}

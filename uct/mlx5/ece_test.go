package mlx5_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct/mlx5"
)

func TestConnectionsGetTheOptionsThatBothAskAndHave(t *testing.T) {
	var log strings.Builder
	r := newRig(t)
	a, b, _ := r.pair(mlx5sim.Config{ECE: 0x2000_0006, Log: &log}, mlx5.Transport{Hardware: mlx5.Hardware{ECE: 0x3000_0003}})
	a.exchange(b)
	require.Contains(t, log.String(), "ece=0x20000002")

	log.Reset()
	r.dcHost(mlx5sim.Config{ECE: 0x2000_0006, Log: &log}, mlx5.DC{Hardware: mlx5.Hardware{ECE: devx.AllECE}})
	require.Regexp(t, `CREATE_DCT.* ece=0x20000006`, log.String())

	lacking := mlx5.Hardware{Sim: r.adapter(mlx5sim.Config{NoECE: true}).Open, ECE: devx.AllECE}
	_, err := mlx5.Transport{Hardware: lacking}.Open(mlx5.SimDevice)
	require.ErrorIs(t, err, errors.ErrUnsupported)
}

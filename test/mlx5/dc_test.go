//go:build guest || card

package mlx5

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/ucttest"
)

// dc has so few initiators that the suite's endpoints share them.
var dc = mlx5.DC{Hardware: transport.Hardware, Initiators: 2}

// dcPrefix asks a peer process for dc.
const dcPrefix = "dc "

func testDC(t *testing.T, device, uctPerf string, iterations int) {
	domain, err := dc.Open(device)
	if guest.Inside() && device > "mlx5_1:1" { // the models without DEVX
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "DC needs DEVX")
		return
	}
	if !guest.Inside() && errors.Is(err, errors.ErrUnsupported) {
		t.Skip(err)
	}
	require.NoError(t, err)
	require.NoError(t, domain.Close())

	// To keep the guest's run short, each link layer gets one of the long checks.
	s := ucttest.Subject{Slow: guest.Inside(), Open: func(ucttest.Side) (*uct.Domain, error) { return dc.Open(device) }}
	if !guest.Inside() {
		s.Process = &ucttest.Process{Arg: dcPrefix + device}
	}
	if !guest.Inside() || device == "mlx5_1:1" {
		t.Run("Conformance", func(t *testing.T) { ucttest.Run(t, s) })
	}
	if !guest.Inside() || device == "mlx5_0:1" {
		t.Run("VerifiedPerf", func(t *testing.T) { testVerifiedPerf(t, dc, uctPerf, device, iterations) })
	}
}

package bench

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestServerChoosesItsOwnDeviceUnlessOneIsNamed(t *testing.T) {
	var asked []string
	sv := Server{open: func(ctx context.Context, p *Params, r role) (side, error) {
		asked = append(asked, p.Device)
		return openSide(ctx, p, r)
	}}
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	served := make(chan error)
	go func() { served <- sv.Serve(ln) }()
	conn, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	c, err := NewClient(conn, time.Minute)
	require.NoError(t, err)

	p := params(t, "am_lat")
	for _, p.Device = range []string{"", "memory"} {
		result, err := c.Run(p, nil)
		require.NoError(t, err)
		require.Equal(t, "memory", result.Params.Device)
	}
	require.NoError(t, c.Close())
	require.NoError(t, <-served)
	require.Equal(t, []string{"", "memory"}, asked)
}

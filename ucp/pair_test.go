package ucp_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/uct"
)

const anyPort = "127.0.0.1:0"

// on restricts config to one transport.
func on(bed testbed.Bed, config ucp.Config) ucp.Config {
	config.Transports = []uct.Transport{bed.Transport}
	config.Devices = map[string]string{bed.Transport.Name(): bed.Device}
	return config
}

func listen(tb testing.TB, config ucp.Config) *ucp.Listener {
	l, err := config.Listen(anyPort)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, l.Close()) })
	return l
}

func connect(tb testing.TB, d *ucp.Dialer, l *ucp.Listener) (client, server *ucp.Conn) {
	ctx := testbed.Context(tb)
	client, err := d.Dial(ctx, l.Addr().String())
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = client.Close() })
	server, err = l.AcceptConn(ctx)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = server.Close() })
	return client, server
}

func pair(tb testing.TB, config ucp.Config) (client, server *ucp.Conn) {
	return connect(tb, &ucp.Dialer{Config: config}, listen(tb, config))
}

// echo returns each tagged message until the connection ends.
func echo(c *ucp.Conn) {
	ctx, buf := context.Background(), make([]byte, 1<<20)
	for {
		got, err := c.Recv(ctx, 0, ucp.AnyTag, buf)
		if err != nil || c.Send(ctx, got.Tag, buf[:got.Len]) != nil {
			return
		}
	}
}

// share gives client access to new memory of server's.
func share(tb testing.TB, client, server *ucp.Conn, size int) (*ucp.Remote, []byte) {
	ctx := testbed.Context(tb)
	m, err := server.Allocate(size, ucp.RemoteAll)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, m.Close()) })
	key, err := server.Share(ctx, m)
	require.NoError(tb, err)
	remote, err := client.Open(ctx, key)
	require.NoError(tb, err)
	return remote, m.Bytes()
}

// start runs a call that blocks, and returns where its error will be.
func start(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

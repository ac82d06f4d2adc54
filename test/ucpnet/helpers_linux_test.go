package ucpnet

import (
	"crypto/rand"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucpnet"
)

const (
	anyPort  = "127.0.0.1:0"
	patience = 30 * time.Second
	nameSize = 4
)

// patient keeps a loaded machine from making a connection stay on TCP.
var patient = ucpnet.Config{DiscoveryTimeout: 5 * time.Second}

func newDialer() *ucpnet.Dialer { return &ucpnet.Dialer{Config: patient} }

func listen(t *testing.T, address string) net.Listener {
	t.Helper()
	l, err := patient.Listen("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func listenPlain(t *testing.T, address string) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

type dialer interface {
	Dial(network, address string) (net.Conn, error)
}

func dial(t *testing.T, d dialer, address string) net.Conn {
	t.Helper()
	c, err := d.Dial("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(patience)))
	return c
}

func accept(t *testing.T, l net.Listener) net.Conn {
	t.Helper()
	c, err := l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(patience)))
	return c
}

// serve speaks first, with a name of nameSize bytes, and then echoes.
func serve(l net.Listener, name string) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer func() { _ = c.Close() }()
			_, _ = io.WriteString(c, name)
			_, _ = io.Copy(c, struct{ io.Reader }{c})
		}()
	}
}

// visit returns the name of the server. Any stray byte in either direction shows in the echo.
func visit(t *testing.T, c net.Conn) string {
	t.Helper()
	name := make([]byte, nameSize)
	_, err := io.ReadFull(c, name)
	require.NoError(t, err)
	requireCarries(t, c, c)
	return string(name)
}

func requireCarries(t *testing.T, from, to net.Conn) {
	t.Helper()
	sent := rand.Text()
	_, err := io.WriteString(from, sent)
	require.NoError(t, err)
	got := make([]byte, len(sent))
	_, err = io.ReadFull(to, got)
	require.NoError(t, err)
	require.Equal(t, sent, string(got))
}

func requirePath(t *testing.T, transport string, c net.Conn) {
	t.Helper()
	require.Equal(t, transport, ucpnet.Path(c).Transport, "%v", ucpnet.Path(c))
	_, plain := c.(*net.TCPConn)
	require.Equal(t, transport == "tcp", plain)
}

package ucp

import (
	"context"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/self"
)

func framed(notes ...note) (b []byte) {
	for _, n := range notes {
		b = n.append(b)
	}
	return b
}

// Whatever a dialer says, the listener hangs up once it has, and admits nobody.
// The transport is self, so that no made-up address leads out of the process.
func FuzzHandshake(f *testing.F) {
	transports := []uct.Transport{self.Transport{}}
	l, err := Config{Transports: transports}.Listen("127.0.0.1:0")
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, l.Close()) })

	w, err := core.NewWorker(core.Config{Transports: transports})
	require.NoError(f, err)
	stale, err := w.NewEndpoint(core.EndpointConfig{}).Offer("self")
	require.NoError(f, err)
	require.NoError(f, w.Close())
	f.Add(framed(note{}, note{name: "self", offer: stale}, note{}))
	f.Add(framed(note{name: "s", rank: 1}, note{name: "shm", failure: "no"}, note{name: tcpName}))

	f.Fuzz(func(t *testing.T, said []byte) {
		socket, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
		require.NoError(t, err)
		defer func() { require.NoError(t, socket.Close()) }()
		require.NoError(t, socket.SetLinger(0)) // or the ports run out
		require.NoError(t, socket.SetDeadline(time.Now().Add(10*time.Second)))
		// The listener may hang up at any point.
		_, _ = socket.Write(append([]byte(preamble), said...))
		_ = socket.CloseWrite()
		_, err = io.Copy(io.Discard, socket)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded, "the listener kept the socket")
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Microsecond)
		defer cancel()
		_, err = l.AcceptConn(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func FuzzMeshAddress(f *testing.F) {
	everywhere, err := placeOf(&net.TCPAddr{IP: net.IPv4zero, Port: 7})
	require.NoError(f, err)
	f.Add("secret@" + everywhere)
	f.Add("secret@127.0.0.1:7,[::1]:7")
	f.Fuzz(func(t *testing.T, address string) {
		if secret, hosts, err := parseAddress(address); err == nil {
			require.True(t, strings.HasPrefix(address, secret+"@"))
			require.NotEmpty(t, hosts)
		}
	})
}

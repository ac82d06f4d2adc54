package tls

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/gouct/gouct/test/conntest"
	"github.com/gouct/gouct/ucp"
)

// A wrapped connection hides its descriptor, as those of proxies and limiters do.
type wrapped struct{ net.Conn }

type wrappingListener struct{ net.Listener }

func (l wrappingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return wrapped{c}, nil
}

func dialWrapped(ctx context.Context, network, address string) (net.Conn, error) {
	c, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return wrapped{c}, nil
}

// A way is some settings, over some kind of socket.
type way struct {
	config    ucp.Config
	transport string
	wrap      func(net.Listener) net.Listener
	dial      func(ctx context.Context, network, address string) (net.Conn, error)
}

func (w way) listen() (*ucp.Listener, error) {
	socket, err := net.Listen("tcp", anyPort)
	if err != nil {
		return nil, err
	}
	if w.wrap != nil {
		socket = w.wrap(socket)
	}
	return w.config.NewListener(socket)
}

func (w way) dialer() *ucp.Dialer { return &ucp.Dialer{Config: w.config, DialSocket: w.dial} }

func eachWay(t *testing.T, test func(*testing.T, way)) {
	t.Parallel()
	keys := named("both")
	wrap := func(l net.Listener) net.Listener { return wrappingListener{l} }
	for name, w := range map[string]way{
		"TLS":            {ucp.Config{Transports: tcpOnly, TLS: keys}, "tcp", nil, nil},
		"TLSThenSHM":     {ucp.Config{TLS: keys}, "shm", nil, nil},
		"Wrapped":        {ucp.Config{Transports: tcpOnly}, "tcp", wrap, dialWrapped},
		"WrappedThenSHM": {ucp.Config{}, "shm", wrap, dialWrapped},
		"TLSOverWrapped": {ucp.Config{Transports: tcpOnly, TLS: keys}, "tcp", wrap, dialWrapped},
		"ProgramsOwnTLS": {ucp.Config{Transports: tcpOnly}, "tcp", func(l net.Listener) net.Listener { return tls.NewListener(l, keys) }, (&tls.Dialer{Config: keys}).DialContext},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, w)
		})
	}
}

func TestEveryWayIsANetConn(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		l, err := w.listen()
		require.NoError(t, err)
		defer func() { require.NoError(t, l.Close()) }()
		d := w.dialer()
		nettest.TestConn(t, func() (_, _ net.Conn, stop func(), err error) {
			client, server := connect(t, d, l)
			require.Equal(t, w.transport, client.Path().Transport)
			return client, server, func() { _, _ = client.Close(), server.Close() }, nil
		})
	})
}

func TestEveryWayGivesOnlyASocketsOutcomes(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		d := w.dialer()
		subject := conntest.Subject{
			Listen:  func() (net.Listener, error) { return w.listen() },
			Dial:    func(address string) (net.Conn, error) { return d.DialContext(context.Background(), "tcp", address) },
			Scripts: 25, Patience: patience,
		}
		if w.transport == "tcp" {
			subject.WindowOverTCP = 1 << 20
			subject.ConfirmsWrites = w.wrap != nil
		}
		conntest.Run(t, subject)
	})
}

func TestEveryWayCarriesEveryKindOfTraffic(t *testing.T) {
	eachWay(t, func(t *testing.T, w way) {
		active := withHandlers(&w.config)
		l, err := w.listen()
		require.NoError(t, err)
		defer func() { require.NoError(t, l.Close()) }()
		client, server := connect(t, w.dialer(), l)
		for _, size := range []int{1, 16 << 10, 3<<20 + 1} {
			exercise(t, client, server, active, size)
		}
		require.NoError(t, client.Shutdown(patient(t)))
		require.ErrorIs(t, server.Wait(patient(t)), ucp.ErrPeerClosed)
	})
}

// withHandlers has calls echoed, and active messages sent to the channel.
func withHandlers(config *ucp.Config) <-chan []byte {
	active := make(chan []byte, 1)
	config.Handlers = map[uint16]ucp.Handler{1: func(_ *ucp.Conn, m []byte) { active <- append([]byte{}, m...) }}
	config.Calls = map[uint16]ucp.CallHandler{1: func(_ context.Context, _ *ucp.Conn, request, reply []byte) ([]byte, error) {
		return append(reply, request...), nil
	}}
	return active
}

// exercise sends traffic of every kind, and returns all that must stay secret, by kind.
func exercise(t *testing.T, client, server *ucp.Conn, active <-chan []byte, size int) (secrets map[string][]byte) {
	ctx, got, secrets := patient(t), make([]byte, size), map[string][]byte{}
	move := func(kind string, send func([]byte) error, receive func() error) {
		secrets[kind] = random(size)
		sent := make(chan error, 1)
		go func() { sent <- send(secrets[kind]) }()
		require.NoError(t, receive(), kind)
		require.NoError(t, <-sent, kind)
		require.True(t, string(got) == string(secrets[kind]), kind)
	}
	nothing := func() error { return nil }
	move("stream", func(b []byte) error { _, err := client.Write(b); return err }, func() error { _, err := io.ReadFull(server, got); return err })
	move("message", func(b []byte) error { return server.Send(ctx, 7, b) }, func() error { _, err := client.Recv(ctx, 7, ucp.ExactTag, got); return err })
	move("active message", func(b []byte) error { return client.SendActive(ctx, 1, b) }, func() error { copy(got, <-active); return nil })
	move("call", func(b []byte) error { _, err := client.Call(ctx, 1, b, got); return err }, nothing)

	memory, err := server.Allocate(size, ucp.RemoteAll)
	require.NoError(t, err)
	defer func() { require.NoError(t, memory.Close()) }()
	key, err := server.Share(ctx, memory)
	require.NoError(t, err)
	remote, err := client.Open(ctx, key)
	require.NoError(t, err)
	secrets["key"] = key
	move("get", func(b []byte) error { copy(memory.Bytes(), b); return remote.Get(ctx, got, 0) }, nothing)
	move("put", func(b []byte) error {
		if err := remote.Put(ctx, b, 0); err != nil {
			return err
		}
		err := client.Flush(ctx)
		copy(got, memory.Bytes())
		return err
	}, nothing)
	return secrets
}

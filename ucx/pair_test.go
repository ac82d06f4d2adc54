package ucx

import (
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Here both ends are ours. test/ucx has UCX at one end.

func patience(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	tb.Cleanup(cancel)
	return ctx
}

// meanwhile runs a call on another goroutine. The test waits for it to succeed before it cleans up.
func meanwhile(tb testing.TB, call func(context.Context) error) {
	ctx, result := patience(tb), make(chan error, 1)
	go func() { result <- call(ctx) }()
	tb.Cleanup(func() { assert.NoError(tb, <-result) })
}

func briefly(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
	tb.Cleanup(cancel)
	return ctx
}

func eventually(tb testing.TB, condition func() bool) {
	tb.Helper()
	require.Eventually(tb, condition, time.Minute, time.Millisecond)
}

func newWorker(tb testing.TB, config Config) *Worker {
	config.Interfaces, config.NoRDMA = []string{"lo"}, true
	w, err := NewWorker(config)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = w.Close() }) // tests leave peers that have failed
	return w
}

func connect(tb testing.TB, from, to *Worker) *Conn {
	address, err := to.Address()
	assert.NoError(tb, err)
	c, err := from.Connect(patience(tb), address)
	assert.NoError(tb, err)
	return c
}

func byAddress(tb testing.TB, a, b *Worker) (*Conn, *Conn) {
	return connect(tb, a, b), connect(tb, b, a)
}

func atOnce(tb testing.TB, a, b *Worker) (*Conn, *Conn) {
	other := make(chan *Conn)
	go func() { other <- connect(tb, b, a) }()
	return connect(tb, a, b), <-other
}

func byListener(tb testing.TB, client, server *Worker) (*Conn, *Conn) {
	listener, err := server.Listen("127.0.0.1:0")
	require.NoError(tb, err)
	dialed, err := client.Dial(patience(tb), listener.Addr().String())
	require.NoError(tb, err)
	accepted, err := listener.AcceptConn(patience(tb))
	require.NoError(tb, err)
	require.NoError(tb, listener.Close())
	return dialed, accepted
}

var ways = map[string]func(testing.TB, *Worker, *Worker) (*Conn, *Conn){"address": byAddress, "at once": atOnce, "listener": byListener}

// pair returns the two ends of a connection. The second's worker has the config.
func pair(tb testing.TB, config Config) (*Conn, *Conn) {
	return byAddress(tb, newWorker(tb, Config{}), newWorker(tb, config))
}

func random(size int, seed uint64) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

func share(tb testing.TB, with *Conn, owner *Worker, buf []byte, access Access) (*Memory, *Remote) {
	m, err := owner.Register(buf, access)
	require.NoError(tb, err)
	remote, err := with.Open(m.Address(), m.Len(), m.Key())
	require.NoError(tb, err)
	return m, remote
}

func requireWorks(tb testing.TB, from *Conn, to *Worker) {
	tb.Helper()
	tag := secret()
	require.NoError(tb, from.Send(patience(tb), tag, []byte("still here")))
	_, got, err := to.RecvNew(patience(tb), tag, ExactTag, 100)
	require.NoError(tb, err)
	require.Equal(tb, "still here", string(got))
}

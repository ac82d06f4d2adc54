package core_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

func TestShutdownOnShmNeedsNothingOfAPeerThatHasYetToLook(t *testing.T) {
	p := newPair(t, testbed.Named(t, "shm"), core.Config{})
	a, b := p.wa.NewEndpoint(core.EndpointConfig{}), p.wb.NewEndpoint(core.EndpointConfig{})
	fromA, fromB := p.offer(a), p.offer(b)
	var write, shutdown, read core.Request
	require.NoError(t, a.Connect(fromB))
	require.NoError(t, b.Connect(fromA))
	p.succeed(p.post(func(r *core.Request) error { return a.SendSync(1, nil, r) }), p.recv(1, exact, nil))

	want := testbed.Bytes(5000, 1)
	p.workers = []*core.Worker{p.wa}
	require.NoError(t, a.Write(want, &write))
	p.succeed(&write)
	require.NoError(t, a.Shutdown(&shutdown))
	p.succeed(&shutdown)
	a.Close()

	p.workers = []*core.Worker{p.wb}
	p.until(func() bool { return b.Link() == nil || b.Link().Err() != nil })
	require.NoError(t, b.Read(make([]byte, 2*len(want)), &read))
	p.succeed(&read)
	testbed.SameBytes(t, want, read.Bytes())
	require.Equal(t, io.EOF, b.Read(make([]byte, 1), &read))
	require.Equal(t, core.ErrPeerClosed, b.Err())
}

func TestASlowPeerStillGetsTheAnswerToItsGoodbye(t *testing.T) {
	p := newPair(t, testbed.Named(t, "ud_mlx5"), core.Config{})
	p.roundTrip()
	shutdown := p.post(p.a.Shutdown)
	p.until(func() bool { return p.b.Err() != nil })
	p.workers = []*core.Worker{p.wb}
	for start := time.Now(); time.Since(start) < 300*time.Millisecond && p.b.Link() != nil; {
		p.progress()
	}
	require.NotNil(t, p.b.Link(), "it left before its answer was acknowledged")
	p.workers = []*core.Worker{p.wa, p.wb}
	p.succeed(shutdown)
}

func TestWhatAPeerSentBeforeItClosedOutlastsALateConnect(t *testing.T) {
	p := newPair(t, testbed.Named(t, "shm"), core.Config{})
	a, b := p.wa.NewEndpoint(core.EndpointConfig{}), p.wb.NewEndpoint(core.EndpointConfig{})
	fromA, want := p.offer(a), testbed.Bytes(5000, 1)
	require.NoError(t, a.Connect(p.offer(b)))
	p.succeed(p.post(func(r *core.Request) error { return a.Write(want, r) }))
	shutdown := p.post(a.Shutdown)
	for range 1000 {
		p.progress()
	}
	require.NoError(t, b.Connect(fromA))
	read := p.post(func(r *core.Request) error { return b.Read(make([]byte, len(want)), r) })
	p.succeed(shutdown, read)
	testbed.SameBytes(t, want, read.Bytes())
}

package core_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

func TestShutdownOnShmNeedsNothingOfAPeerThatHasYetToCommit(t *testing.T) {
	p := newPair(t, testbed.Named(t, "shm"), core.Config{})
	a, b := p.wa.NewEndpoint(core.EndpointConfig{}), p.wb.NewEndpoint(core.EndpointConfig{})
	fromA, fromB := p.offer(a), p.offer(b)
	var tryA, tryB, write, shutdown, read core.Request
	require.NoError(t, a.Try(fromB, &tryA))
	require.NoError(t, b.Try(fromA, &tryB))
	p.succeed(&tryA, &tryB)

	want := testbed.Bytes(5000, 1)
	p.workers = []*core.Worker{p.wa}
	require.NoError(t, a.Commit())
	require.NoError(t, a.Write(want, &write))
	p.succeed(&write)
	require.NoError(t, a.Shutdown(&shutdown))
	p.succeed(&shutdown)
	a.Close()

	p.workers = []*core.Worker{p.wb}
	p.until(func() bool { return b.Link() == nil || b.Link().Err() != nil })
	for start := time.Now(); time.Since(start) < time.Millisecond; {
		p.progress()
	}
	require.NoError(t, b.Commit())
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

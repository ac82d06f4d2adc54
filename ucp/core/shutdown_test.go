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

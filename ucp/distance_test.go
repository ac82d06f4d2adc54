//go:build linux

package ucp

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// Over a long round trip, the bytes of very many short spans may all be in flight at once.
func TestADistantPeerIsNotSentMoreRequestsThanItKeeps(t *testing.T) {
	const count = 2 * maxGets
	ctx, config := testbed.Context(t), Config{Transports: []uct.Transport{tcp.Transport{}}}
	l, err := config.Listen("127.0.0.1:0")
	require.NoError(t, err)
	c, err := (&Dialer{Config: config}).Dial(ctx, l.Addr().String())
	require.NoError(t, err)
	m, err := Register(testbed.Bytes(count, 1), RemoteRead)
	require.NoError(t, err)
	defer func() { require.NoError(t, errors.Join(c.Close(), l.Close(), m.Close())) }()
	descriptor, err := m.Descriptor()
	require.NoError(t, err)
	remote, err := c.Open(ctx, descriptor)
	require.NoError(t, err)

	s, got, spans := remote.session, make([]byte, count), make([]Span, count)
	for i := range spans {
		at := count - 1 - i // backwards, so that none merge
		spans[i] = Span{Buf: got[at:][:1], Offset: int64(at)}
	}
	most, done := 0, make(chan error, 1)
	go func() { done <- remote.GetAll(ctx, spans) }()
	for len(done) == 0 {
		s.in.Lock()
		s.remotes.roundTrip, most = int64(time.Second), max(most, len(s.in.ops))
		s.in.Unlock()
		time.Sleep(100 * time.Microsecond)
	}
	require.NoError(t, <-done)
	require.LessOrEqual(t, most, maxGets/4)
	testbed.SameBytes(t, m.Bytes(), got)
}

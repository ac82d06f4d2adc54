package ucp

import (
	"context"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// The Read that takes the backlog waits for nothing, and so never looks at the link.
func TestAConnectionListensAgainOnceItsBacklogHasBeenRead(t *testing.T) {
	ctx, config := testbed.Context(t), Config{Transports: []uct.Transport{tcp.Transport{}}, Window: minWindow}
	l, err := config.Listen("127.0.0.1:0")
	require.NoError(t, err)
	defer func() { require.NoError(t, l.Close()) }()
	client, err := (&Dialer{Config: config}).Dial(ctx, l.Addr().String())
	require.NoError(t, err)
	server, err := l.AcceptConn(ctx)
	require.NoError(t, err)
	defer func() { require.NoError(t, server.Close()) }()
	s := server.line.session.Load()
	s.in.Lock()
	s.in.windows[wire.StreamChannel].size = 4 * minWindow // as it grows for a distant peer
	s.in.Unlock()

	want := testbed.Bytes(minWindow+1, 1)
	_, err = client.Write(want)
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		s.in.Lock()
		defer s.in.Unlock()
		return s.stream.unread.Len() == len(want) && (!s.leavesStreamInLink() || !s.keeper.running && !s.keeper.swept)
	}, 10*time.Second, time.Millisecond)
	got := make([]byte, len(want))
	_, err = io.ReadFull(server, got)
	require.NoError(t, err)
	testbed.SameBytes(t, want, got)
	brief, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	require.NoError(t, client.Shutdown(brief))
}

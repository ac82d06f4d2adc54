package ucp

import (
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// Package wait remembers the last Spinner that has waited on a socket.
func TestTheLastSessionToPollASocketIsCollected(t *testing.T) {
	ctx, config := testbed.Context(t), Config{Transports: []uct.Transport{tcp.Transport{}}}
	l, err := config.Listen("127.0.0.1:0")
	require.NoError(t, err)
	client, err := (&Dialer{Config: config}).Dial(ctx, l.Addr().String())
	require.NoError(t, err)
	s := weak.Make(client.line.session.Load())
	require.NoError(t, client.Send(ctx, 1, nil))
	require.NoError(t, client.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	_, err = client.Read(make([]byte, 1))
	require.Error(t, err)
	require.NoError(t, l.Close())
	_ = client.Close() // the peer may not have taken the message
	require.Eventually(t, func() bool {
		runtime.GC()
		return s.Value() == nil
	}, 20*time.Second, 10*time.Millisecond)
}

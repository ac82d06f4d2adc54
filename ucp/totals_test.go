package ucp_test

import (
	"context"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

func TestTotalsOutliveTheirConnections(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		config, name := on(bed, ucp.Config{}), bed.Transport.Name()
		d, l := &ucp.Dialer{Config: config}, listen(t, config)
		for i := range 3 {
			client, server := connect(t, d, l)
			require.NoError(t, client.Send(testbed.Context(t), 1, make([]byte, 10)))
			_, err := client.Write(make([]byte, 100))
			require.NoError(t, err)
			sent := d.Totals().Transports[name]
			require.Equal(t, 1, sent.Open)
			require.EqualValues(t, 100*(i+1), sent.Written)

			// The stream is read only after the connection has ended.
			require.NoError(t, client.Shutdown(testbed.Context(t)))
			require.ErrorIs(t, server.Wait(testbed.Context(t)), ucp.ErrPeerClosed)
			require.Greater(t, server.Counters().Held, 100)
			_, err = io.ReadAll(server)
			require.NoError(t, err)
			require.NoError(t, server.Close())
		}
		require.Eventually(t, func() bool { return d.Totals().Transports[name].Open+l.Totals().Transports[name].Open == 0 }, time.Minute, time.Millisecond)
		sent, received := d.Totals().Transports[name], l.Totals().Transports[name]
		require.Equal(t, [3]uint64{3, 300, 30}, [3]uint64{sent.Connections, sent.Written, sent.Sent.Bytes})
		require.Equal(t, [3]uint64{3, 300, 3}, [3]uint64{received.Connections, received.Read, received.Unexpected})
		require.Empty(t, l.Totals().Failures)
	})
}

func TestTotalsNameFallbacksAndFailures(t *testing.T) {
	l := listen(t, ucp.Config{Transports: []uct.Transport{tcp.Transport{}}})
	var socket net.Conn
	d := &ucp.Dialer{DialSocket: func(_ context.Context, network, address string) (_ net.Conn, err error) {
		socket, err = net.Dial(network, address)
		return socket, err
	}}
	_, server := connect(t, d, l)
	require.EqualValues(t, len(ucp.DefaultTransports())-1, l.Totals().Fallbacks[ucp.Fallback{Transport: "other", Reason: "not_configured"}])
	require.EqualValues(t, 1, d.Totals().Fallbacks[ucp.Fallback{Transport: "shm", Reason: "at_peer"}])

	require.NoError(t, socket.(*net.TCPConn).CloseWrite())
	require.Error(t, server.Wait(testbed.Context(t)))
	stranger, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	_, err = io.WriteString(stranger, "GET / HTTP/1.0\r\n\r\n")
	require.NoError(t, err)
	_, _ = io.ReadAll(stranger) // until it is turned away
	require.NoError(t, stranger.Close())
	require.Equal(t, map[ucp.Failure]uint64{{Stage: ucp.Established, Reason: "peer_exited"}: 1, {Stage: ucp.Connecting, Reason: "protocol"}: 1}, l.Totals().Failures)

	require.NoError(t, l.Close())
	_, err = d.Dial(testbed.Context(t), l.Addr().String())
	require.Error(t, err)
	require.EqualValues(t, 1, d.Totals().Failures[ucp.Failure{Stage: ucp.Connecting, Reason: "refused"}])
}

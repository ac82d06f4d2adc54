package testenv

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
)

// TCPPair returns the two ends of a connection over loopback, which the caller closes.
func TCPPair(tb testing.TB) (dialed, accepted net.Conn) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	defer func() { require.NoError(tb, l.Close()) }()
	dialed, err = net.Dial("tcp", l.Addr().String())
	require.NoError(tb, err)
	accepted, err = l.Accept()
	require.NoError(tb, err)
	return dialed, accepted
}

package link

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

// overTCP returns a link, and the socket at its other end.
func overTCP(t *testing.T) (Socket, net.Conn) {
	peer, conn := testenv.TCPPair(t)
	t.Cleanup(func() { require.NoError(t, peer.Close()) })
	s := Over(conn)
	t.Cleanup(func() { require.NoError(t, s.Close(true)) })
	return s, peer
}

func TestTheEndLeavesWithTheLastBytes(t *testing.T) {
	s, peer := overTCP(t)
	s.(Ender).EndAfter(len("ab" + "cd"))
	require.NoError(t, s.Write([]byte("ab"), nil))
	require.NoError(t, s.Write([]byte("cd"), nil))
	require.NoError(t, peer.SetDeadline(time.Now().Add(10*time.Second)))
	got, err := io.ReadAll(peer)
	require.NoError(t, err)
	require.Equal(t, "abcd", string(got))
}

func TestASocketThatWasMutedIsWokenByOneByte(t *testing.T) {
	s, peer := overTCP(t)
	got := make([]byte, 1)
	read := func() bool {
		n, err := s.Read(got)
		require.NoError(t, err)
		return n > 0
	}
	sleeps := []func(){func() { s.Sleep(In, read) }, func() { s.AwaitBytes(false); read() }}
	for i, sleep := range sleeps {
		s.Mute()
		send := time.AfterFunc(20*time.Millisecond, func() { _, _ = peer.Write([]byte{byte(i + 1)}) })
		giveUp := time.AfterFunc(10*time.Second, func() { s.Wake(In) })
		sleep()
		require.True(t, giveUp.Stop() && !send.Stop(), "it slept through the byte")
		require.EqualValues(t, i+1, got[0])
	}
}

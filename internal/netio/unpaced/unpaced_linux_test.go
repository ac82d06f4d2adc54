package unpaced

import (
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

func TestOnlyConnectionsWithinAHostLeaveBBR(t *testing.T) {
	_, hosts := testenv.Switched(t, 2)
	system := strings.TrimSpace(hosts[0].Shell(t, "cat /proc/sys/net/ipv4/tcp_congestion_control"))
	local := system
	if strings.HasPrefix(system, "bbr") {
		local = reno
	}
	var l net.Listener
	require.NoError(t, hosts[0].Do(func() (err error) { l, err = Listen("10.0.0.1:0"); return err }))
	defer func() { require.NoError(t, l.Close()) }()
	hosts[0].Shell(t, "ip link set lo up")

	for from, want := range []string{local, system} {
		var dialed net.Conn
		require.NoError(t, hosts[from].Do(func() (err error) { dialed, err = Dial(t.Context(), l.Addr().String()); return err }))
		accepted, err := l.Accept()
		require.NoError(t, err)
		for _, conn := range []net.Conn{dialed, accepted} {
			socket, err := conn.(*net.TCPConn).SyscallConn()
			require.NoError(t, err)
			require.NoError(t, socket.Control(func(fd uintptr) { assert.Equal(t, want, congestion(fd)) }))
			require.NoError(t, conn.Close())
		}
	}
}

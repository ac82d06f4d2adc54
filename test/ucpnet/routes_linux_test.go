package ucpnet

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucpnet"
)

func portOf(l net.Listener) int { return l.Addr().(*net.TCPAddr).Port }

func shell(t *testing.T, format string, args ...any) {
	t.Helper()
	out, err := exec.Command("sh", "-ec", fmt.Sprintf(format, args...)).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

// proxy copies each connection to an address, after saying "via>".
func proxy(l net.Listener, to string) {
	for {
		front, err := l.Accept()
		if err != nil {
			return
		}
		back, err := net.Dial("tcp", to)
		if err != nil {
			return
		}
		_, _ = io.WriteString(front, "via>")
		for _, ends := range [][2]net.Conn{{front, back}, {back, front}} {
			go func() {
				_, _ = io.Copy(ends[0], ends[1])
				_ = ends[0].Close()
			}()
		}
	}
}

func TestAProxyOnTheSamePortIsNotBypassed(t *testing.T) {
	t.Parallel()
	testenv.Alone(t, true, func(t *testing.T) {
		go serve(listen(t, "127.0.0.1:7000"), "back")
		go proxy(listenPlain(t, "127.0.0.2:7000"), "127.0.0.1:7000")
		d := newDialer()
		for range 3 {
			requirePath(t, "shm", dial(t, d, "127.0.0.1:7000"))
			c := dial(t, d, "127.0.0.2:7000")
			requirePath(t, "tcp", c)
			_, err := io.ReadFull(c, make([]byte, len("via>")))
			require.NoError(t, err)
			require.Equal(t, "back", visit(t, c))
		}
	})
}

func TestNATAndFirewallsAreObeyed(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "nft")
	testenv.Alone(t, true, func(t *testing.T) {
		go serve(listen(t, ":7000"), "7000")
		go serve(listenPlain(t, ":7001"), "7001")
		go serve(listen(t, ":7002"), "7002")
		d := newDialer()
		for _, c := range []struct{ chain, rule, reaches string }{
			{"type nat hook output priority -100", "dnat to 127.0.0.1:7001", "7001"},
			{"type nat hook output priority -100", "dnat to 127.0.0.1:7002", "7002"},
			{"type nat hook postrouting priority 100", "snat to 127.0.0.9", "7000"},
			{"type filter hook output priority 0", "reject with tcp reset", ""},
		} {
			require.Eventually(t, func() bool { return ucpnet.Path(dial(t, d, "127.0.0.1:7000")).Transport == "shm" }, patience, 20*time.Millisecond)
			shell(t, "nft 'add table ip t; add chain ip t c { %s; }; add rule ip t c tcp dport 7000 %s'", c.chain, c.rule)
			// The dialer may go by what it has just seen, but only for a moment.
			require.Eventually(t, func() bool {
				conn, err := d.Dial("tcp", "127.0.0.1:7000")
				if c.reaches == "" && err != nil {
					return errors.Is(err, syscall.ECONNREFUSED)
				}
				defer func() { _ = conn.Close() }()
				return ucpnet.Path(conn).Transport == "tcp"
			}, patience, 10*time.Millisecond, c.rule)
			if c.reaches != "" {
				conn := dial(t, newDialer(), "127.0.0.1:7000")
				requirePath(t, "tcp", conn)
				require.Contains(t, ucpnet.Path(conn).String(), "NAT")
				require.Equal(t, c.reaches, visit(t, conn))
			}
			shell(t, "nft delete table ip t")
		}
	})
}

func listenReusingPort(t *testing.T, address string) net.Listener {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			require.NoError(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
		})
	}}
	config.SetMultipathTCP(false)
	l, err := config.Listen(t.Context(), "tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func TestTheKernelChoosesAmongListenersOfOnePort(t *testing.T) {
	t.Parallel()
	first := patient.Wrap(listenReusingPort(t, anyPort))
	address := first.Addr().String()
	go serve(first, "one ")
	go serve(patient.Wrap(listenReusingPort(t, address)), "two ")
	reached := func(d func() *ucpnet.Dialer) (seen map[string]int) {
		seen = map[string]int{}
		for range 60 {
			c := dial(t, d(), address)
			seen[visit(t, c)+ucpnet.Path(c).Transport]++
		}
		return seen
	}
	d := newDialer()
	seen := reached(func() *ucpnet.Dialer { return d })
	require.Equal(t, 60, seen["one shm"]+seen["two shm"], seen)
	require.Greater(t, min(seen["one shm"], seen["two shm"]), 8, seen)

	// The first leaves, and a program that knows nothing of ucpnet joins.
	require.NoError(t, first.Close())
	go serve(listenReusingPort(t, address), "old ")
	seen = reached(newDialer)
	require.Equal(t, 60, seen["old tcp"]+seen["two shm"], seen)
	require.Greater(t, min(seen["old tcp"], seen["two shm"]), 8, seen)
}

const nobody = 65534

func TestAnotherUsersNameLeadsNowhere(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	// It has the name of the port, since its own socket was there first, and agrees to everything.
	program := testenv.NewProgram(t, func(link *testenv.Link) {
		require.NoError(t, syscall.Setuid(nobody))
		l, err := net.Listen("unixpacket", fmt.Sprintf("@gouct-net-%d-0", testenv.Receive[int](link)))
		require.NoError(t, err)
		link.Send(true)
		go func() {
			for side, err := l.Accept(); err == nil; side, err = l.Accept() {
				go func() {
					for question := make([]byte, 100); ; {
						if _, err := side.Read(question); err != nil {
							return
						}
						_, _ = io.WriteString(side, "ucpnet1\x02")
					}
				}()
			}
		}()
	})
	socket, other := listenPlain(t, anyPort), program.Start()
	other.Send(portOf(socket))
	testenv.Receive[bool](other.Link)

	c := dial(t, newDialer(), socket.Addr().String())
	requirePath(t, "tcp", c)
	require.Contains(t, ucpnet.Path(c).String(), "another user")
	requireCarries(t, c, accept(t, socket))

	go serve(patient.Wrap(socket), "real")
	trusting := newDialer()
	trusting.Config.AnyUser = true
	for range 3 {
		c = dial(t, newDialer(), socket.Addr().String())
		requirePath(t, "shm", c)
		require.Equal(t, "real", visit(t, c))
		require.Equal(t, "real", visit(t, dial(t, trusting, socket.Addr().String())))
	}
}

func TestAStoppedServerIsDialledAsOnTCP(t *testing.T) {
	t.Parallel()
	server := testenv.NewProgram(t, func(link *testenv.Link) {
		l := listen(t, anyPort)
		go serve(l, "slow")
		link.Send(l.Addr().String())
	}).Start()
	address := testenv.Receive[string](server.Link)
	d := &ucpnet.Dialer{Config: ucpnet.Config{DiscoveryTimeout: 20 * time.Millisecond}}
	require.Equal(t, "slow", visit(t, dial(t, d, address)))
	server.Stop()
	conns := []net.Conn{dial(t, d, address), dial(t, d, address)}
	server.Resume()
	for _, c := range conns {
		requirePath(t, "tcp", c)
		require.Contains(t, ucpnet.Path(c).String(), "did not answer")
		require.Equal(t, "slow", visit(t, c))
	}
}

package ucpnet

import (
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"
	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/conntest"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucpnet"
)

type pairing struct {
	listen    func() (net.Listener, error)
	dialer    dialer
	transport string
}

func eachPairing(t *testing.T, test func(*testing.T, pairing)) {
	t.Parallel()
	listens := map[string]func(string, string) (net.Listener, error){"net": net.Listen, "ucpnet": patient.Listen}
	for family, address := range map[string]string{"IPv4": anyPort, "IPv6": "[::1]:0"} {
		for client, d := range map[string]dialer{"net": new(net.Dialer), "ucpnet": newDialer()} {
			for server, listen := range listens {
				p := pairing{func() (net.Listener, error) { return listen("tcp", address) }, d, "tcp"}
				if client == "ucpnet" && server == "ucpnet" {
					p.transport = "shm"
				}
				t.Run(fmt.Sprintf("%s-to-%s-%s", client, server, family), func(t *testing.T) { test(t, p) })
			}
		}
	}
}

func TestEveryPairingIsANetConn(t *testing.T) {
	eachPairing(t, func(t *testing.T, p pairing) {
		t.Parallel()
		l, err := p.listen()
		require.NoError(t, err)
		defer func() { require.NoError(t, l.Close()) }()
		nettest.TestConn(t, func() (client, server net.Conn, stop func(), err error) {
			client, server = dial(t, p.dialer, l.Addr().String()), accept(t, l)
			for _, c := range []net.Conn{client, server} {
				requirePath(t, p.transport, c)
				require.NoError(t, c.SetDeadline(time.Time{}))
			}
			require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().(*net.TCPAddr).String())
			require.Equal(t, l.Addr().String(), server.LocalAddr().(*net.TCPAddr).String())
			require.Equal(t, l.Addr().String(), client.RemoteAddr().(*net.TCPAddr).String())
			requireCarries(t, server, client)
			return client, server, func() { _, _ = client.Close(), server.Close() }, nil
		})
	})
}

func TestEveryPairingGivesOnlyASocketsOutcomes(t *testing.T) {
	eachPairing(t, func(t *testing.T, p pairing) {
		t.Parallel()
		conntest.Run(t, conntest.Subject{
			Listen:   p.listen,
			Dial:     func(address string) (net.Conn, error) { return p.dialer.Dial("tcp", address) },
			Scripts:  map[string]int{"tcp": 10, "shm": 40}[p.transport],
			Patience: patience,
		})
	})
}

func TestCurlAndAFasterClientShareAPort(t *testing.T) {
	t.Parallel()
	curl, dir, body := testenv.NeedProgram(t, "curl"), t.TempDir(), make([]byte, 1<<20)
	_, _ = rand.Read(body)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), body, 0o600))
	l := listen(t, anyPort)
	go func() { _ = http.Serve(l, http.FileServer(http.Dir(dir))) }()
	url := "http://" + l.Addr().String() + "/file"

	got, err := exec.Command(curl, "--silent", "--fail", "--noproxy", "*", url).Output()
	require.NoError(t, err)
	require.True(t, string(body) == string(got))

	d := newDialer()
	response, err := (&http.Client{Transport: &http.Transport{DialContext: d.DialContext, DisableKeepAlives: true}}).Get(url)
	require.NoError(t, err)
	got, err = io.ReadAll(response.Body)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	require.True(t, string(body) == string(got))

	totals := l.(*ucpnet.Listener).Totals()
	require.EqualValues(t, 1, totals.Transports["tcp"].Connections)
	require.EqualValues(t, 1, totals.Transports["shm"].Connections)
	require.Equal(t, map[ucp.Fallback]uint64{{Transport: "shm or rdma", Reason: "plain_peer"}: 1}, totals.Fallbacks)
	require.Greater(t, d.Totals().Transports["shm"].Read, uint64(len(body)))
}

func TestAddressesAsPeopleWriteThem(t *testing.T) {
	t.Parallel()
	l := listen(t, ":0")
	go serve(l, "here")
	for _, host := range []string{"localhost", "", "0.0.0.0", "::", "127.0.0.2", "::1", "::ffff:127.0.0.1"} {
		c := dial(t, newDialer(), net.JoinHostPort(host, fmt.Sprint(l.Addr().(*net.TCPAddr).Port)))
		requirePath(t, "shm", c)
		require.Equal(t, "here", visit(t, c))
		require.Equal(t, "shm", ucpnet.Path(tls.Client(c, nil)).Transport)
	}
}

func TestOpenConnectionsHaveDistinctAddressesAndLeaveNothingBehind(t *testing.T) {
	testenv.CheckLeaks(t)
	l, d := listen(t, anyPort), newDialer()
	const dialers, each = 8, 50
	var dials errgroup.Group
	clients := make(chan net.Conn, dialers*each)
	for i := range dialers {
		d := []dialer{d, d, d, new(net.Dialer)}[i%4]
		dials.Go(func() error {
			for range each {
				c, err := d.Dial("tcp", l.Addr().String())
				if err != nil {
					return err
				}
				clients <- c
			}
			return nil
		})
	}
	servers := map[string]net.Conn{}
	for range dialers * each {
		c := accept(t, l)
		servers[c.RemoteAddr().String()] = c
	}
	require.NoError(t, dials.Wait())
	require.Len(t, servers, dialers*each)
	for range dialers * each {
		c := <-clients
		requireCarries(t, c, servers[c.LocalAddr().String()])
		require.NoError(t, c.Close())
	}
	require.EqualValues(t, dialers*each*3/4, d.Totals().Transports["shm"].Connections, "%+v", d.Totals().Fallbacks)
}

func TestAListenerEndsAsPackageNetsDoes(t *testing.T) {
	t.Parallel()
	l, d := listen(t, anyPort).(*ucpnet.Listener), newDialer()
	address := l.Addr().String()
	client := dial(t, d, address)
	require.NoError(t, l.SetDeadline(time.Now().Add(20*time.Millisecond)))
	var server net.Conn
	require.Eventually(t, func() bool { server, _ = l.Accept(); return server != nil }, patience, time.Millisecond)
	_, err := l.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	unaccepted := dial(t, d, address)
	require.NoError(t, l.Close())
	require.ErrorIs(t, l.Close(), net.ErrClosed)
	_, err = l.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
	_, err = unaccepted.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	_, err = d.Dial("tcp", address)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	requireCarries(t, client, server)
	require.NoError(t, server.Close())
}

func TestOtherNetworksAndListenersAreLeftAlone(t *testing.T) {
	t.Parallel()
	l, err := ucpnet.Listen("unix", filepath.Join(t.TempDir(), "s"))
	require.NoError(t, err)
	defer func() { require.NoError(t, l.Close()) }()
	c, err := ucpnet.Dial("unix", l.Addr().String())
	require.NoError(t, err)
	require.IsType(t, new(net.UnixConn), c)
	require.Equal(t, "unix", ucpnet.Path(c).Transport)
	require.NoError(t, c.Close())

	encrypted := tls.NewListener(listenPlain(t, anyPort), nil)
	require.Same(t, encrypted, ucpnet.Wrap(encrypted))
}

func TestAControlFunctionSeesEveryDial(t *testing.T) {
	t.Parallel()
	l, d, seen := listen(t, anyPort), newDialer(), 0
	d.Control = func(string, string, syscall.RawConn) error {
		seen++
		if seen > 2 {
			return os.ErrPermission
		}
		return nil
	}
	for range 2 {
		requirePath(t, "shm", dial(t, d, l.Addr().String()))
	}
	_, err := d.Dial("tcp", l.Addr().String())
	require.ErrorIs(t, err, os.ErrPermission)
}

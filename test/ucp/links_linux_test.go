package ucp_test

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/churn"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

func pattern(size int, seed byte) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // never fails
	return b
}

func listen(t *testing.T, config ucp.Config) *ucp.Listener {
	l, err := config.Listen("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	return l
}

func connect(t *testing.T, d *ucp.Dialer, l *ucp.Listener, transport string) (client, server *ucp.Conn) {
	client, err := d.Dial(t.Context(), l.Addr().String())
	require.NoError(t, err)
	server, err = l.AcceptConn(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	require.Equal(t, transport, client.Path().Transport, client.Path())
	return client, server
}

// A linkedPeer is a server in another network namespace, at the end of some veth pairs.
// The connection itself has a pair of its own.
type linkedPeer struct {
	*ucp.Conn
	remote *ucp.Remote
	here   testenv.Host
}

// onLinks runs body with one link for each rate, in Mbit/s.
func onLinks(t *testing.T, rates []int, size int, body func(*testing.T, linkedPeer)) {
	var names []string
	for i := range rates {
		names = append(names, fmt.Sprint("rail", i))
	}
	config := ucp.Config{Transports: []uct.Transport{tcp.Transport{}}, Devices: map[string]string{"tcp": strings.Join(names, ",")}}
	testenv.NeedProgram(t, "tc")
	testenv.Alone(t, true, func(t *testing.T) {
		server := testenv.NewProgram(t, func(link *testenv.Link) {
			l, err := config.Listen("10.0.100.2:0")
			require.NoError(t, err)
			memory, err := ucp.Allocate(size, ucp.RemoteAll)
			require.NoError(t, err)
			descriptor, err := memory.Descriptor()
			require.NoError(t, err)
			link.Send(l.Addr().String())
			link.Send(descriptor)
			c, err := l.AcceptConn(t.Context())
			require.NoError(t, err)
			_ = c.Wait(t.Context()) // for the test's end
		})
		here, there := testenv.Host("/proc/self/ns/net"), testenv.NewHost(t)
		join := func(name string, subnet int) {
			here.Shell(t, "ip link add %s type veth peer name %[1]s netns %s", name, there)
			here.Configure(t, name, subnet, 1)
			there.Configure(t, name, subnet, 2)
		}
		join("front", 100)
		for i, name := range names {
			join(name, i)
			for _, h := range []testenv.Host{here, there} {
				h.Shell(t, "tc qdisc add dev %s root tbf rate %dmbit burst 256k latency 50ms", name, rates[i])
			}
		}
		var peer *testenv.Peer
		require.NoError(t, there.Do(func() error {
			peer = server.Start()
			return nil
		}))
		c, err := (&ucp.Dialer{Config: config}).Dial(t.Context(), testenv.Receive[string](peer.Link))
		require.NoError(t, err)
		defer func() { require.NoError(t, c.Close()) }()
		remote, err := c.Open(t.Context(), testenv.Receive[[]byte](peer.Link))
		require.NoError(t, err)
		body(t, linkedPeer{c, remote, here})
	})
}

// exchange writes a pattern to all of a peer's memory and reads it back, and returns how
// long each took.
func exchange(t *testing.T, remote *ucp.Remote, seed byte) (put, get time.Duration) {
	ctx, cancel := testenv.Patience(t.Context(), time.Minute)
	defer cancel()
	want, got := pattern(remote.Len(), seed), make([]byte, remote.Len())
	clear(got) // so that its pages are there
	start := time.Now()
	err := remote.PutAll(ctx, []ucp.Span{{Buf: want}})
	put = time.Since(start)
	require.NoError(t, errors.Join(err, remote.Get(ctx, got, 0)))
	get = time.Since(start) - put
	require.True(t, string(want) == string(got), "the bytes came back changed")
	return put, get
}

// exchangeUntil goes on until a rail has carried more or, with down, until it has failed.
func exchangeUntil(t *testing.T, c *ucp.Conn, remote *ucp.Remote, device string, down bool) {
	status := func() (rail ucp.Rail) {
		for _, r := range c.Path().Rails {
			if r.Device == device {
				rail = r
			}
		}
		return rail
	}
	ctx, cancel := testenv.Patience(t.Context(), time.Minute)
	defer cancel()
	before := status().Bytes
	for seed := byte(0); down && status().Err == nil || !down && status().Bytes == before; seed++ {
		require.NoError(t, ctx.Err(), c.Path())
		exchange(t, remote, seed)
	}
}

func TestAnInterfaceThatIsCutIsReplacedAndTakenBack(t *testing.T) {
	t.Parallel()
	onLinks(t, []int{1000, 1000}, 2<<20, func(t *testing.T, p linkedPeer) {
		exchangeUntil(t, p.Conn, p.remote, "rail1", false)
		// What the queue holds meanwhile arrives late, and must not overwrite anything.
		p.here.Shell(t, "tc qdisc change dev rail1 root tbf rate 8bit burst 2k limit 10m")
		exchangeUntil(t, p.Conn, p.remote, "rail1", true)
		exchange(t, p.remote, 100)
		p.here.Shell(t, "tc qdisc change dev rail1 root tbf rate 1gbit burst 256k limit 10m")
		// Only a new packet makes the queue move.
		nudge, err := net.Dial("udp", "10.0.1.2:9")
		require.NoError(t, err)
		_, err = nudge.Write([]byte{0})
		require.NoError(t, errors.Join(err, nudge.Close()))
		time.Sleep(100 * time.Millisecond)
		got := make([]byte, p.remote.Len())
		require.NoError(t, p.remote.Get(t.Context(), got, 0))
		require.True(t, string(pattern(len(got), 100)) == string(got), "a stale write has landed")
		exchangeUntil(t, p.Conn, p.remote, "rail1", false)
	})
}

func TestChurnWhileInterfacesAreCut(t *testing.T) {
	t.Parallel()
	testenv.Alone(t, true, func(t *testing.T) {
		here := testenv.Host("/proc/self/ns/net")
		here.Shell(t, "ip link add rail0 type veth peer name rail1; ip rule add pref 100 lookup local; ip rule del pref 0; ip -6 rule add pref 100 lookup local; ip -6 rule del pref 0")
		here.Configure(t, "rail0", 0, 1)
		here.Configure(t, "rail1", 1, 1)
		config := ucp.Config{Transports: []uct.Transport{tcp.Transport{}}, Devices: map[string]string{"tcp": "rail0,rail1"}, CancelTimeout: time.Minute}
		client, server := connect(t, &ucp.Dialer{Config: config}, listen(t, config), "tcp")
		churn.RunWithCuts(t, client, server, 1, 2*time.Second, 2, 800*time.Millisecond, func(rail int, cut bool) {
			verb := map[bool]string{true: "add", false: "del"}[cut]
			here.Shell(t, "ip rule %s pref 5 to 10.0.%d.1 blackhole; ip -6 rule %[1]s to fd00:%[2]d::1 pref 5 blackhole", verb, rail)
		})
		require.Len(t, client.Path().Rails, 2)
		require.Positive(t, client.Path().Rails[0].Bytes+client.Path().Rails[1].Bytes)
	})
}

// TestRailRates prints figures and checks none. It runs only if -run names it.
func TestRailRates(t *testing.T) {
	if !strings.Contains(flag.Lookup("test.run").Value.String(), "RailRates") {
		t.Skip("a measurement")
	}
	for _, rates := range [][]int{{1000, 1000}, {1000, 1000, 1000, 1000}, {2000, 500, 100}} {
		t.Run(strings.Trim(fmt.Sprint(rates), "[]"), func(t *testing.T) {
			total := 0
			for _, rate := range rates {
				total += rate
			}
			onLinks(t, rates, total*(32<<10), func(t *testing.T, p linkedPeer) {
				var puts, gets []time.Duration
				for seed := range byte(5) {
					put, get := exchange(t, p.remote, seed)
					puts, gets = append(puts, put), append(gets, get)
				}
				rate := func(times []time.Duration) float64 {
					slices.Sort(times)
					return 8 * float64(p.remote.Len()) / 1e6 / times[len(times)/2].Seconds()
				}
				t.Logf("of %d Mbit/s in all, puts get %.0f and gets %.0f", total, rate(puts), rate(gets))
			})
		})
	}
}

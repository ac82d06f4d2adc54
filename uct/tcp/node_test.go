package tcp

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

var loopback4 = netip.MustParseAddr("127.0.0.1")

// A node is an interface on the loopback device, with a worker of its own.
type node struct {
	*uct.Interface
	tb       testing.TB
	received [][]byte // with id 1
}

func newNode(tb testing.TB, transport Transport, keepalive time.Duration) *node {
	tb.Helper()
	domain, err := transport.Open("lo")
	require.NoError(tb, err)
	return openNode(tb, domain, keepalive)
}

func openNode(tb testing.TB, domain *uct.Domain, keepalive time.Duration) *node {
	tb.Helper()
	worker, err := uct.NewWorker()
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, errors.Join(worker.Close(), domain.Close())) })
	n := &node{tb: tb}
	n.Interface, err = domain.OpenInterface(worker, uct.InterfaceConfig{Keepalive: keepalive})
	require.NoError(tb, err)
	require.NoError(tb, n.SetHandler(1, func(m uct.Message) { n.received = append(n.received, bytes.Clone(m.Data)) }))
	return n
}

func (n *node) endpoint() *uct.Endpoint {
	ep, err := n.NewEndpoint(uct.EndpointConfig{})
	require.NoError(n.tb, err)
	return ep
}

func (n *node) connect(address []byte) *uct.Endpoint {
	ep, err := n.Connect(address, uct.EndpointConfig{})
	require.NoError(n.tb, err)
	return ep
}

func driverOf(ep *uct.Endpoint) *endpoint { return (*driver.EndpointHost)(ep).Driver().(*endpoint) }

func (n *node) driver() *iface {
	ep := n.endpoint()
	defer func() { require.NoError(n.tb, ep.Close()) }()
	return driverOf(ep).stream.iface
}

// listener returns the node's first place.
func (n *node) listener() netip.AddrPort { return n.driver().address.candidates[0].at }

// share registers buf with n, and returns a key for user.
func (n *node) share(buf []byte, user *node) *uct.RemoteKey {
	packed, err := n.register(buf).PackKey()
	require.NoError(n.tb, err)
	key, err := user.Domain().UnpackKey(packed)
	require.NoError(n.tb, err)
	return key
}

func (n *node) register(buf []byte) *uct.Region {
	region, err := n.Domain().Register(buf, uct.RemoteAll)
	require.NoError(n.tb, err)
	return region
}

func pair(a, b *node) (ab, ba *uct.Endpoint) {
	ab, ba = a.endpoint(), b.endpoint()
	require.NoError(a.tb, errors.Join(ab.Connect(ba.Address()), ba.Connect(ab.Address())))
	return ab, ba
}

// until drives the nodes until done.
func until(tb testing.TB, done func() bool, nodes ...*node) {
	tb.Helper()
	for deadline, idle := time.Now().Add(30*time.Second), 0; !done(); idle++ {
		for _, n := range nodes {
			if n.Worker().Progress() > 0 {
				idle = 0
			}
		}
		runtime.Gosched()
		if idle > 20 {
			require.True(tb, time.Now().Before(deadline), "timed out")
			time.Sleep(50 * time.Microsecond)
		}
	}
}

func sendBytes(ep *uct.Endpoint, data []byte) error {
	_, err := ep.AmBcopy(1, len(data), func(dst []byte) int { return copy(dst, data) })
	return err
}

func flush(tb testing.TB, ep *uct.Endpoint, nodes ...*node) error {
	tb.Helper()
	var comp ucs.Completion
	if err := ep.Flush(uct.FlushRemote, &comp); err != nil {
		return err
	}
	until(tb, func() bool { return comp.Pending() == 0 }, nodes...)
	return comp.Err()
}

// requireDelivers checks that a message gets from ep, of from, to to.
func requireDelivers(tb testing.TB, ep *uct.Endpoint, from, to *node) {
	tb.Helper()
	to.received = nil
	message := noise(100)
	require.NoError(tb, sendBytes(ep, message))
	require.NoError(tb, flush(tb, ep, from, to))
	require.Equal(tb, [][]byte{message}, to.received)
}

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8)}).Read(b)
	return b
}

// socketPair returns the two ends of a loopback connection.
func socketPair(tb testing.TB) (a, b net.Conn) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	a, err = dialAddress(context.Background(), l.Addr().(*net.TCPAddr).AddrPort())
	require.NoError(tb, err)
	b, err = l.Accept()
	require.NoError(tb, errors.Join(err, l.Close()))
	tb.Cleanup(func() { _, _ = a.Close(), b.Close() })
	return a, b
}

// rawPeer connects to n's interface, and returns the socket after the handshake.
func rawPeer(n *node) net.Conn {
	conn, err := dialAddress(context.Background(), n.listener())
	require.NoError(n.tb, err)
	n.tb.Cleanup(func() { _ = conn.Close() })
	mine := greeting{to: name{id: n.driver().address.id}, from: name{1, 1}}
	require.NoError(n.tb, mine.say(conn, verdictAsk))
	theirs, err := readGreeting(conn)
	require.NoError(n.tb, errors.Join(err, theirs.expect(verdictWelcome, mine)))
	require.NoError(n.tb, mine.say(conn, verdictChosen))
	return conn
}

package tcp

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/accept"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

func TestConnectsOverEachFamily(t *testing.T) {
	for _, ip := range []netip.Addr{loopback4, netip.IPv6Loopback()} {
		t.Run(ip.String(), func(t *testing.T) {
			testenv.CheckLeaks(t)
			l, err := net.Listen("tcp", netip.AddrPortFrom(ip, 0).String())
			if err != nil {
				testenv.Missing(t, "%v on the loopback interface", ip)
			}
			require.NoError(t, l.Close())
			transport := Transport{Addresses: []netip.Addr{ip}}
			a, b := newNode(t, transport, 0), newNode(t, transport, 0)
			require.Equal(t, ip, b.listener().Addr())
			requireDelivers(t, a.connect(b.Address()), a, b)
		})
	}
}

func TestCrossedConnectsShareOneSocket(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := newNode(t, Transport{}, 0), newNode(t, Transport{}, 0)
	for range 1000 {
		ab, ba := pair(a, b)
		requireDelivers(t, ab, a, b)
		requireDelivers(t, ba, b, a)
		require.Equal(t, 1, driverOf(ab).stream.iface.open)
		require.NoError(t, errors.Join(ab.Close(), ba.Close()))
	}
}

func TestEndpointConnectsToItself(t *testing.T) {
	n := newNode(t, Transport{}, 0)
	ep := n.endpoint()
	require.NoError(t, ep.Connect(ep.Address()))
	requireDelivers(t, ep, n, n)
}

func TestPeerMayConnectMuchLater(t *testing.T) {
	t.Parallel()
	a, b := newNode(t, Transport{NoListener: true}, minInterval), newNode(t, Transport{}, minInterval)
	ab, ba := a.endpoint(), b.endpoint()
	require.NoError(t, ab.Connect(ba.Address()))
	time.Sleep(a.Attributes().PeerTimeout + minInterval)
	require.NoError(t, ba.Connect(ab.Address()))
	requireDelivers(t, ab, a, b)
	requireDelivers(t, ba, b, a)
}

func TestWrongPartnerIsRefused(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := newNode(t, Transport{}, 0), newNode(t, Transport{}, 0)
	ab, ba := pair(a, b)
	gone := b.endpoint()
	require.NoError(t, gone.Close())
	for _, address := range [][]byte{ba.Address(), gone.Address()} {
		require.ErrorIs(t, flushOne(t, a.connect(address), a, b), ucs.ErrStale)
	}
	requireDelivers(t, ab, a, b)
}

func flushOne(t *testing.T, ep *uct.Endpoint, nodes ...*node) error {
	require.NoError(t, ep.AmShort(2, 0, nil))
	return flush(t, ep, nodes...)
}

func TestRestartedPeerOnTheSamePortIsAnotherPeer(t *testing.T) {
	testenv.CheckLeaks(t)
	a := newNode(t, Transport{}, 0)
	transport := Transport{Addresses: []netip.Addr{netip.MustParseAddr("127.0.0.77")}}
	b := newNode(t, transport, 0)
	transport.Port = b.listener().Port()
	for range 100 {
		old := b.Address()
		require.NoError(t, b.Worker().Close())
		b = newNode(t, transport, 0)
		stale, fresh := a.connect(old), a.connect(b.Address())
		require.ErrorIs(t, flushOne(t, stale, a, b), ucs.ErrStale)
		requireDelivers(t, fresh, a, b)
		require.NoError(t, errors.Join(stale.Close(), fresh.Close()))
	}
}

func TestAttachNeedsNoListener(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := newNode(t, Transport{NoListener: true}, 0), newNode(t, Transport{NoListener: true}, 0)
	ab, ba := a.endpoint(), b.endpoint()
	require.ErrorIs(t, a.Reachable(b.Address()), ucs.ErrUnreachable)
	require.ErrorIs(t, ab.Connect(ba.Address()), ucs.ErrUnreachable)
	x, y := socketPair(t)
	require.NoError(t, x.SetDeadline(time.Now()), "an old deadline does not matter")
	require.NoError(t, errors.Join(Attach(ab, x), Attach(ba, y), ab.Connect(ba.Address()), ba.Connect(ab.Address())))
	requireDelivers(t, ab, a, b)
	requireDelivers(t, ba, b, a)
	require.ErrorIs(t, Attach(ab, x), ucs.ErrInvalid)
}

func attached(t *testing.T, a, b *node) (ab, ba *uct.Endpoint) {
	ab, ba = a.endpoint(), b.endpoint()
	x, y := socketPair(t)
	require.NoError(t, errors.Join(Attach(ab, x), Attach(ba, y)))
	return ab, ba
}

func TestAttachedEndpointTakesNothingFromAnother(t *testing.T) {
	a, b := newNode(t, Transport{}, 0), newNode(t, Transport{}, 0)
	ab, ba := attached(t, a, b)
	require.NoError(t, errors.Join(ab.Connect(ba.Address()), ba.Connect(a.endpoint().Address()), ab.AmShort(1, 0, nil)))
	require.ErrorIs(t, flush(t, ab, a, b), ucs.ErrPeerFailed)
	require.ErrorIs(t, ba.Err(), ucs.ErrStale)
	require.Empty(t, b.received)

	ungreeted := b.endpoint()
	x, y := socketPair(t)
	_, err := y.Write([]byte{0, 0, 0, 1})
	require.NoError(t, errors.Join(err, Attach(ungreeted, x), ungreeted.Connect(ab.Address())))
	until(t, func() bool { return ungreeted.Err() != nil }, b)
	require.ErrorIs(t, ungreeted.Err(), ucs.ErrProtocol)
	require.Empty(t, b.received)
}

func TestAttachedPeerThatNeverCallsIsNotTakenForDead(t *testing.T) {
	t.Parallel()
	a, b := newNode(t, Transport{}, minInterval), newNode(t, Transport{}, -1)
	ab, ba := attached(t, a, b)
	require.NoError(t, errors.Join(ab.Connect(ba.Address()), ba.Connect(ab.Address())))
	end := time.Now().Add(a.Attributes().PeerTimeout + 2*minInterval)
	until(t, func() bool { time.Sleep(10 * time.Millisecond); return time.Now().After(end) }, a)
	requireDelivers(t, ab, a, b)
}

func TestStrayConnectionsCostOnlyThemselves(t *testing.T) {
	t.Parallel()
	a, b := newNode(t, Transport{}, 0), newNode(t, Transport{}, minInterval)
	ep := a.connect(b.Address())
	half := greeting{verdict: verdictAsk}.pack()[:greetingSize/2]
	var strays []net.Conn
	for _, junk := range [][]byte{[]byte("GET / HTTP/1.1\r\n\r\n"), {255, 255, 255, 255, 255, 255, 255, 127}, half, nil} {
		conn, err := dialAddress(t.Context(), b.listener())
		require.NoError(t, err)
		_, err = conn.Write(junk)
		require.NoError(t, err)
		strays = append(strays, conn)
	}
	greeted := rawPeer(b)
	_, err := greeted.Write(binary.LittleEndian.AppendUint32(nil, 1<<24-1))
	require.NoError(t, err)
	requireDelivers(t, ep, a, b)

	for _, conn := range append(strays, greeted) {
		until(t, func() bool {
			require.NoError(t, conn.SetReadDeadline(time.Now().Add(5*time.Millisecond)))
			_, err := conn.Read(make([]byte, 1))
			return err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
		}, b)
		require.NoError(t, conn.Close())
	}
	requireDelivers(t, ep, a, b)
}

func TestOtherVersionIsNamed(t *testing.T) {
	b := newNode(t, Transport{}, 0)
	a := newNode(t, Transport{dial: func(context.Context, netip.AddrPort) (net.Conn, error) {
		near, far := net.Pipe()
		go func() {
			_, _ = io.ReadFull(far, make([]byte, greetingSize))
			_, _ = far.Write([]byte(magic + "\x01"))
		}()
		return near, nil
	}}, 0)
	err := flushOne(t, a.connect(b.Address()), a)
	require.ErrorIs(t, err, ucs.ErrProtocol)
	require.ErrorContains(t, err, "version 2 of the tcp transport, and the other side version 1")
}

func TestNextCandidateIsTriedAfterAStranger(t *testing.T) {
	testenv.CheckLeaks(t)
	second := netip.MustParseAddr("127.0.0.2")
	b, stranger := newNode(t, Transport{Addresses: []netip.Addr{loopback4, second}}, 0), newNode(t, Transport{}, 0)
	first, wrong := b.listener(), stranger.listener()
	a := newNode(t, Transport{dial: func(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
		if to == first {
			to = wrong
		}
		return dialAddress(ctx, to)
	}}, 0)
	requireDelivers(t, a.connect(b.Address()), a, b)
	require.Zero(t, stranger.Worker().Progress())
	require.Empty(t, stranger.received)
}

func TestADialThatWasCrowdedOutTriesAgain(t *testing.T) {
	t.Parallel()
	b := newNode(t, Transport{Addresses: []netip.Addr{loopback4}}, 0)
	crowded, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { require.NoError(t, crowded.Close()) }()
	var dialed atomic.Bool
	a := newNode(t, Transport{dial: func(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
		if dialed.Swap(true) {
			return dialAddress(ctx, to)
		}
		conn, err := dialAddress(ctx, crowded.Addr().(*net.TCPAddr).AddrPort())
		silent, acceptErr := crowded.Accept()
		time.Sleep(accept.SilenceAllowed)
		return conn, errors.Join(err, acceptErr, silent.Close())
	}}, 0)
	requireDelivers(t, a.connect(b.Address()), a, b)
}

func device(name string, c class, prefix string) netDevice {
	return netDevice{name, c, []localAddress{{prefix: netip.MustParsePrefix(prefix), class: c}}}
}

// The addresses here are made up, and only the stub dialer sees them.
func TestRoutableAddressIsDialedFirst(t *testing.T) {
	var mu sync.Mutex
	var dialed []string
	transport := Transport{
		NoListener: true,
		scan: func() ([]netDevice, error) {
			return []netDevice{
				device("lo", classLoopback, "127.0.0.1/8"),
				device("docker0", classVirtual, "172.17.0.1/16"),
				device("eth0", classPreferred, "192.0.2.1/24"),
			}, nil
		},
		dial: func(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
			mu.Lock()
			defer mu.Unlock()
			dialed = append(dialed, to.Addr().String())
			return nil, syscall.EHOSTUNREACH
		},
	}
	domain, err := transport.Open("")
	require.NoError(t, err)
	a := openNode(t, domain, 0)
	peer := address{id: 7, stack: a.driver().address.stack + 1}
	offer := func(ip string, c class) {
		peer.candidates = append(peer.candidates, candidate{netip.AddrPortFrom(netip.MustParseAddr(ip), 9), c})
	}
	offer("127.0.0.1", classLoopback)
	offer("172.17.0.1", classVirtual)
	require.ErrorIs(t, a.driver().Reachable(driver.Peer{Interface: peer.pack()}), ucs.ErrUnreachable)

	offer("203.0.113.1", classVirtual)
	offer("198.51.100.2", classHardware)
	offer("192.0.2.2", classHardware)
	ep := a.endpoint()
	require.NoError(t, driverOf(ep).Connect(driver.Peer{Interface: peer.pack()}))
	until(t, func() bool { return ep.Err() != nil }, a)
	require.Equal(t, []string{"192.0.2.2", "198.51.100.2", "203.0.113.1"}, dialed)
	require.ErrorIs(t, ep.Err(), ucs.ErrUnreachable)
	for _, ip := range dialed {
		require.ErrorContains(t, ep.Err(), "tried "+ip)
	}
}

func TestSilentCandidateDoesNotHoldUpTheNext(t *testing.T) {
	testenv.CheckLeaks(t)
	b := newNode(t, Transport{Addresses: []netip.Addr{netip.MustParseAddr("127.0.0.2"), loopback4}}, 0)
	a := newNode(t, Transport{dial: func(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
		if to.Addr() != loopback4 {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		return dialAddress(ctx, to)
	}}, time.Hour)
	requireDelivers(t, a.connect(b.Address()), a, b)
}

func TestOpenExplainsBadSettings(t *testing.T) {
	_, err := Transport{}.Open("nonesuch")
	require.ErrorIs(t, err, ucs.ErrInvalid)
	require.ErrorContains(t, err, "lo")
	_, err = Transport{Addresses: []netip.Addr{netip.IPv4Unspecified()}}.Open("lo")
	require.ErrorIs(t, err, ucs.ErrInvalid)

	n := newNode(t, Transport{}, 0)
	domain, err := Transport{Port: n.listener().Port()}.Open("lo")
	require.NoError(t, err)
	_, err = domain.OpenInterface(n.Worker(), uct.InterfaceConfig{})
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	require.NoError(t, domain.Close())
}

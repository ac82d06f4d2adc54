//go:build guest

package verbs

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ibv/rdmacm"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/ucttest"
	"github.com/gouct/gouct/uct/verbs"
)

// A host is an interface whose endpoints a test connects step by step.
type host struct {
	*uct.Interface
	t     *testing.T
	inbox []string
}

// hosts opens an interface on each device, all on one worker.
func hosts(t *testing.T, transport uct.Transport, names [2]string) (a, b *host) {
	worker := must(uct.NewWorker())(t)
	open := func(device string) *host {
		domain := must(transport.Open(device))(t)
		t.Cleanup(func() { assert.NoError(t, errors.Join(worker.Close(), domain.Close())) })
		h := &host{Interface: must(domain.OpenInterface(worker, uct.InterfaceConfig{Keepalive: -1}))(t), t: t}
		require.NoError(t, h.SetHandler(0, func(m uct.Message) { h.inbox = append(h.inbox, string(m.Data[uct.AmHeaderSize:])) }))
		return h
	}
	return open(names[0]), open(names[1])
}

func (h *host) until(done func() bool) {
	h.t.Helper()
	require.NoError(h.t, h.Worker().ProgressUntil(deadline(h.t), done))
}

// greet makes n connections at once, on each of which both ends post right after
// their own Connect. With announced, both give their addresses out first.
func (h *host) greet(peer *host, n int, announced bool) {
	t := h.t
	t.Helper()
	h.inbox, peer.inbox = nil, nil
	var connectLate []func()
	for range n {
		early, late := must(h.NewEndpoint(uct.EndpointConfig{}))(t), must(peer.NewEndpoint(uct.EndpointConfig{}))(t)
		defer func() { assert.NoError(t, errors.Join(early.Close(), late.Close())) }()
		var address []byte
		if announced {
			address = early.Address()
		}
		require.NoError(t, early.Connect(late.Address()))
		require.NoError(t, early.AmShort(0, 0, []byte("early")))
		if !announced {
			address = early.Address()
		}
		connectLate = append(connectLate, func() {
			require.NoError(t, late.Connect(address))
			require.NoError(t, late.AmShort(0, 0, []byte("late")))
		})
	}
	time.Sleep(2 * time.Millisecond) // for the early packets to be dropped
	for _, connect := range connectLate {
		connect()
	}
	h.until(func() bool { return len(h.inbox) == n && len(peer.inbox) == n })
	for i := range n {
		require.Equal(t, "late early", h.inbox[i]+" "+peer.inbox[i])
	}
}

// neverResends outlasts a test's patience before it sends a packet again.
var neverResends = ibv.PortOptions{AckTimeout: 4 * patience}

func testNoConnectionWaitsForAResend(t *testing.T) {
	a, b := hosts(t, verbs.Transport{Hardware: verbs.Hardware{Path: neverResends}}, devices)
	for i := range 100 {
		a.greet(b, 1, i%2 == 0)
	}
	for i := range 6 {
		a.greet(b, 16, i%2 == 0)
	}
}

func testNoConnectionOfACardWaitsForAResend(t *testing.T) {
	for _, transport := range []uct.Transport{
		verbs.Transport{Hardware: verbs.Hardware{Path: neverResends}}, mlx5.Transport{Hardware: mlx5.Hardware{Path: neverResends}},
	} {
		a, b := hosts(t, transport, devices)
		a.greet(b, 2, false)
		a.greet(b, 2, true)
	}
}

// Linux's mlx5 driver gives the next region the very same key.
func testAClosedKeyStaysClosed(t *testing.T) {
	transports := []uct.Transport{rcVerbs}
	if must(ibv.Devices())(t)[0].Driver == "mlx5" {
		transports = append(transports, mlx5.Transport{})
	}
	for _, transport := range transports {
		a, b := hosts(t, transport, devices)
		memory := make([]byte, 8)
		first := must(b.Domain().Register(memory, uct.RemoteAll))(t)
		stale := must(a.Domain().UnpackKey(must(first.PackKey())(t)))(t)
		require.NoError(t, first.Close())
		must(b.Domain().Register(memory, uct.RemoteAll))(t)

		ep := must(a.NewEndpoint(uct.EndpointConfig{}))(t)
		require.NoError(t, ep.Connect(must(b.Connect(ep.Address(), uct.EndpointConfig{}))(t).Address()))
		var done ucs.Completion
		require.NoError(t, errors.Join(ep.PutShort([]byte("intruder"), stale, 0), ep.Flush(uct.FlushRemote, &done)))
		require.ErrorIs(t, ep.Await(deadline(t), &done), ucs.ErrRemoteAccess, transport.Name())
		require.Equal(t, make([]byte, 8), memory)
	}
}

// Soft-RoCE restarts its retry timer at each post.
func testPostsAndProbesDoNotHideADeadPeer(t *testing.T) {
	const often = 50 * time.Millisecond // well within rcVerbs' timeout
	transport := rcVerbs
	transport.RC.SendQueue, transport.RC.Window = 4096, 4096 // which would last longer than our patience
	p := ucttest.NewPairWith(t, subject(transport), uct.InterfaceConfig{Keepalive: often})
	idle := p.Connect(p.Peer)
	p.Works(idle)
	wireCutter(t)()
	var timer *uct.Timer
	timer = p.Worker.NewTimer(func() {
		_ = p.Endpoint.AmShort(0, 0, nil) // whether or not it is taken
		timer.Reset(often)
	})
	timer.Reset(often)
	defer timer.Stop()
	require.NoError(t, p.Worker.ProgressUntil(deadline(t), func() bool { return len(p.Failures) == 2 }))
	assert.ErrorIs(t, idle.Err(), ucs.ErrPeerFailed)
	assert.ErrorIs(t, p.Endpoint.Err(), ucs.ErrPeerFailed)
}

// spareDevice makes rxe9, with the address 10.8.0.1, until the test ends.
func spareDevice(t *testing.T) [2]string {
	t.Cleanup(func() { guest.Shell(t, "rdma link del rxe9 || true; ip link del s0") })
	guest.Shell(t, `ip link add s0 up type veth peer name s1; ip link set s1 up
		ip address add 10.8.0.1/24 dev s0; rdma link add rxe9 type rxe netdev s0`)
	awaitGID(t, "10.8.0.1")
	return [2]string{"rxe9", "rxe9"}
}

// awaitGID waits for the kernel to give rxe9 an address, and returns its index.
func awaitGID(t *testing.T, ip string) uint8 {
	device := must(ibv.Open("rxe9"))(t)
	defer func() { assert.NoError(t, device.Close()) }()
	for ctx := deadline(t); ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		if port, err := device.Port(1, ibv.PortOptions{GID: ip}); err == nil {
			return port.GID.Index
		}
	}
	t.Fatalf("rxe9 has no GID for %s", ip)
	return 0
}

func testNewEndpointsFollowAnAddressToAnotherGIDIndex(t *testing.T) {
	spare := spareDevice(t)
	a, b := hosts(t, rcVerbs, spare)
	c, d := hosts(t, verbs.UD{}, spare)
	a.greet(b, 1, false)
	c.greet(d, 1, false)
	before := awaitGID(t, "10.8.0.1")
	guest.Shell(t, "ip address del 10.8.0.1/24 dev s0; ip address add 10.8.1.1/24 dev s0; ip address add 10.8.0.1/24 dev s0")
	awaitGID(t, "10.8.1.1")
	require.NotEqual(t, before, awaitGID(t, "10.8.0.1"))
	guest.Shell(t, "ip address del 10.8.1.1/24 dev s0")
	a.greet(b, 1, false)
	c.greet(d, 1, false)
}

func testADomainSaysWhenItMustBeOpenedAgain(t *testing.T) {
	spare := spareDevice(t)
	refuses := func(h *host, reason string) {
		require.Eventually(t, func() bool { return h.Domain().Check() != nil }, patience, 10*time.Millisecond)
		_, err := h.NewEndpoint(uct.EndpointConfig{})
		require.ErrorIs(t, err, ucs.ErrDeviceChanged)
		require.ErrorContains(t, err, reason)
	}
	a, _ := hosts(t, rcVerbs, spare)
	guest.Shell(t, "ip address del 10.8.0.1/24 dev s0; ip address add 10.8.1.1/24 dev s0")
	refuses(a, "no longer has the address 10.8.0.1")
	awaitGID(t, "10.8.1.1")
	a, b := hosts(t, rcVerbs, spare)
	a.greet(b, 1, false)
	guest.Shell(t, "ip link set s0 mtu 700")
	refuses(a, "has an MTU of 512")
}

func testThePortThatOwnsTheRouteRanksFirst(t *testing.T) {
	spareDevice(t)
	guest.Shell(t, "ip address add 10.8.1.1/24 dev s0; ip route add 10.99.0.0/16 via 10.8.1.254")
	awaitGID(t, "10.8.1.1")
	ranked := uct.RankDevices(must(rcVerbs.Devices())(t), netip.MustParseAddr("10.99.0.1"))
	require.Len(t, ranked, 3)
	require.Equal(t, "rxe9:1@10.8.1.1", ranked[0].Name)
	a, b := hosts(t, rcVerbs, [2]string{ranked[0].Name, ranked[0].Name})
	require.Contains(t, a.Domain().Device().Description, "10.8.1.1")
	require.NoError(t, a.Domain().Resolve(t.Context(), b.Address()))
	a.greet(b, 1, false)
}

func testPacketsCarryTheLosslessTrafficClass(t *testing.T) {
	guest.Shell(t, `tc qdisc add dev v1 ingress
		tc filter add dev v1 ingress pref 1 protocol ip u32 match u8 104 0xfc at 1 action pass
		tc filter add dev v1 ingress pref 2 protocol ip u32 match u8 0 0 action drop`)
	t.Cleanup(func() { guest.Shell(t, "tc qdisc del dev v1 ingress") })
	a, b := hosts(t, rcVerbs, devices)
	a.greet(b, 1, false)
}

func testConnectionManagerWorksAfterSetuid(t *testing.T) {
	process, _ := guest.Spawn(t, func(t *testing.T, _ *guest.Link) {
		asRoot := must(rdmacm.Listen(t.Context(), ":0"))(t)
		require.NoError(t, syscall.Setuid(65534))
		_, err := asRoot.Next(deadline(t))
		require.ErrorIs(t, err, syscall.EACCES)
		assert.ErrorContains(t, err, "changed its user")
		require.NoError(t, asRoot.Close())
		for range 5 {
			l := listen(t, "10.0.0.1:0")
			connected := resolve(t, l.Addr().String(), from("10.0.0.1")).connectLater(nil)
			require.NoError(t, equip(t, must(l.Next(deadline(t)))(t)).conn.Accept(deadline(t), nil))
			must(connected())(t)
		}
	})
	process.Succeed()
}

package xdp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/icmp"
	ip4 "golang.org/x/net/ipv4"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

func TestConformance(t *testing.T) {
	a, b := cable(t, "")
	keepOpen(t, a, quick)
	keepOpen(t, b, native)
	ucttest.Run(t, between(a, b, quick, native))
}

func TestConformanceAcrossProcesses(t *testing.T) {
	a, others := switched(t, 6)
	keepOpen(t, a, quick)
	subject := between(a, "", quick, quick)
	subject.Process = &ucttest.Process{Arg: others}
	subject.Slow = true // the kernel takes 0.1 s to release each process's sockets
	ucttest.Run(t, subject)
}

// exchange checks a stream of messages one way, and a message the other.
func exchange(t *testing.T, subject ucttest.Subject, count int) *ucttest.Pair {
	p := ucttest.NewPair(t, subject)
	p.Peer.StartStream(1, count)
	p.AwaitStream(1, count)
	p.Works(p.Endpoint)
	return p
}

func TestLossyRouterAndKernelTraffic(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "nft")
	a, router, b := routed(t)
	router.Shell(t, `nft 'add table inet lossy; add chain inet lossy wire { type filter hook forward priority 0; }
		add rule inet lossy wire udp dport 14791 numgen random mod 100 < 20 counter drop'`)
	p := ucttest.NewPair(t, between(a, b, Transport{}, Transport{}))
	p.Peer.StartStream(1, 3000)
	kernel := make(chan error, 1)
	go func() { kernel <- errors.Join(ping(a, "10.0.1.2"), transfer(a, b, "10.0.1.2:0")) }()
	p.AwaitStream(1, 3000)
	p.Works(p.Endpoint)
	require.NoError(t, <-kernel)

	var dropped int
	_, counter, _ := strings.Cut(router.Shell(t, "nft list ruleset"), "counter packets ")
	_, err := fmt.Sscan(counter, &dropped)
	require.NoError(t, err)
	t.Logf("the router dropped %d packets", dropped)
	assert.Greater(t, dropped, 20)
}

const patience = 30 * time.Second

func ping(from host, to string) error {
	return from.Do(func() error {
		conn, err := icmp.ListenPacket("ip4:icmp", "0.0.0.0")
		if err != nil {
			return err
		}
		defer func() { _ = conn.Close() }()
		request, _ := (&icmp.Message{Type: ip4.ICMPTypeEcho, Body: &icmp.Echo{Data: make([]byte, 200)}}).Marshal(nil)
		reply := make([]byte, 1500)
		for range 20 {
			_, err := conn.WriteTo(request, &net.IPAddr{IP: net.ParseIP(to)})
			err = errors.Join(err, conn.SetDeadline(time.Now().Add(patience)))
			if err != nil {
				return err
			}
			if n, _, err := conn.ReadFrom(reply); err != nil || ip4.ICMPType(reply[0]) != ip4.ICMPTypeEchoReply || n != len(request) {
				return fmt.Errorf("ping got %x: %w", reply[:n], err)
			}
		}
		return nil
	})
}

// transfer moves some megabytes over TCP.
func transfer(from, to host, address string) error {
	var listener net.Listener
	var sender net.Conn
	if err := to.Do(func() (err error) { listener, err = net.Listen("tcp", address); return err }); err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	if err := from.Do(func() (err error) {
		sender, err = net.DialTimeout("tcp", listener.Addr().String(), patience)
		return err
	}); err != nil {
		return err
	}
	want := bytes.Repeat([]byte("0123456"), 1<<20)
	go func() {
		_, _ = sender.Write(want) // the receiver finds out
		_ = sender.Close()
	}()
	receiver, err := listener.Accept()
	if err != nil {
		return err
	}
	_ = receiver.SetDeadline(time.Now().Add(patience))
	got, err := io.ReadAll(receiver)
	if !bytes.Equal(want, got) {
		err = fmt.Errorf("TCP brought %d of %d bytes: %w", len(got), len(want), err)
	}
	return errors.Join(err, receiver.Close())
}

func TestIPv6ThroughARouter(t *testing.T) {
	t.Parallel()
	a, _, b := routed(t)
	exchange(t, between(a, b, Transport{Address: " FD00::1 ", TrafficClass: 0x68}, Transport{Address: "fd00:1::2"}), 500)
}

func TestGenericModeWithJumboFrames(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "mtu 9000")
	p := exchange(t, between(a, b, quick, quick), 500)
	assert.Contains(t, p.Domain.Device().Description, "MTU 2048")
	assert.Contains(t, p.Domain.Device().Description, "generic mode")
	putAll(t, p)
}

// putAll checks a put of many full packets.
func putAll(t *testing.T, p *ucttest.Pair) {
	w := p.Expose(ucttest.GoSlice, 100_003, uct.RemoteAll)
	_, _ = rand.NewChaCha8([32]byte{}).Read(w.Want) // never fails
	region, err := p.Domain.Register(w.Want, 0)
	require.NoError(t, err)
	p.Post(func() error { return p.Endpoint.PutZcopy(w.Want, region, w.Key, 0, nil) })
	p.Flush()
	w.Check()
}

func TestNeighboursWithUnequalMTUs(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "mtu 3000")
	b.Shell(t, "ip link set eth0 mtu 1403")
	p := exchange(t, between(a, b, quick, quick), 10)
	assert.Equal(t, 3000-ipv4.overhead()-20, p.Interface.Attributes().Am.MaxShort)
	putAll(t, p)
}

func TestPacketsLeaveRoomForATunnelBeyondAGateway(t *testing.T) {
	t.Parallel()
	a, router, b := routed(t)
	router.Shell(t, "ip link set port1 mtu 1300")
	putAll(t, exchange(t, between(a, b, quick, quick), 100))
}

func TestEveryReceiveQueueIsServed(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "numtxqueues 4 numrxqueues 4")
	// An interface sends on the queue of its slot, and veth keeps the number.
	p := ucttest.NewPair(t, between(a, b, native, native))
	assert.Contains(t, p.Domain.Device().Description, "receive queues: 4, native mode")
	for range defaultMaxInterfaces - 1 {
		iface, err := p.Domain.OpenInterface(p.Worker, uct.InterfaceConfig{})
		require.NoError(t, err)
		ep, err := iface.Connect(p.Peer.Address(), uct.EndpointConfig{})
		require.NoError(t, err)
		p.Works(ep)
	}
	_, err := p.Domain.OpenInterface(p.Worker, uct.InterfaceConfig{})
	assert.ErrorContains(t, err, "MaxInterfaces")
}

// A card with RoCE turned on takes that port's frames before XDP sees them.
func TestPeersMeetWhereRoCEsPortIsTaken(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "nft")
	a, router, b := routed(t)
	router.Shell(t, `nft 'add table inet card; add chain inet card wire { type filter hook forward priority 0; }
		add rule inet card wire udp dport 4791 drop'`)
	exchange(t, between(a, b, quick, quick), 10)
}

// For each queue, the kernel keeps a record of every frame that the queue could use. If
// all of these queues could use all frames, that would come to over 200 MiB.
func TestKernelMemoryIsLinearInTheQueues(t *testing.T) {
	a, _ := cable(t, "numtxqueues 48 numrxqueues 48")
	used := func() (kibibytes int) {
		_, err := fmt.Sscanf(a.Shell(t, "grep VmallocUsed /proc/meminfo"), "VmallocUsed: %d", &kibibytes)
		require.NoError(t, err)
		return kibibytes
	}
	before := used()
	keepOpen(t, a, Transport{Mode: ModeNative, MaxInterfaces: 1})
	grown := used() - before
	t.Logf("%d KiB", grown)
	assert.Less(t, grown, 50<<10)
}

func TestInterfacesOfOneDeviceReachEachOther(t *testing.T) {
	t.Parallel()
	a, _ := cable(t, "")
	exchange(t, between(a, a, quick, quick), 3000)
}

func TestOthersRoCETrafficReachesTheKernel(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "")
	keepOpen(t, b, quick)
	b.Shell(t, "ip address add 10.0.0.3/24 dev eth0")
	var in net.PacketConn
	require.NoError(t, b.Do(func() (err error) { in, err = net.ListenPacket("udp4", ":4791"); return err }))
	t.Cleanup(func() { _ = in.Close() })
	require.NoError(t, in.SetDeadline(time.Now().Add(patience)))
	send := func(to string, datagram []byte) {
		require.NoError(t, a.Do(func() error {
			out, err := net.Dial("udp4", to+":4791")
			if err == nil {
				_, err = out.Write(datagram)
				err = errors.Join(err, out.Close())
			}
			return err
		}))
	}
	const udpSize = 8
	ours := frameOf("10.0.0.1", "10.0.0.2", firstQPN, []byte("ours"))[ipv4.udpAt()+udpSize:]
	passes := func(to string, datagram []byte) {
		send("10.0.0.2", ours) // which the kernel must not see first
		send(to, datagram)
		got := make([]byte, 100)
		n, _, err := in.ReadFrom(got)
		require.NoError(t, err)
		require.Equal(t, datagram, got[:n])
	}
	passes("10.0.0.3", append(bytes.Clone(ours), 1))
	passes("10.0.0.2", ours[:10])
	for _, at := range []int{opcodeAt, qpnAt + 1, qpnAt + 2, qpnAt + 3, qkeyAt + 3} {
		other := bytes.Clone(ours)
		other[at-udpSize] ^= 0x40
		passes("10.0.0.2", other)
	}
}

func TestBusyWorkerIsNotDead(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "")
	p := ucttest.NewPairWith(t, between(a, b, quick, quick), uct.InterfaceConfig{Keepalive: 10 * time.Millisecond})
	p.Works(p.Endpoint)
	p.Peer.Pause()
	start := time.Now()
	p.Until("the timeout passes", func() bool { return time.Since(start) > p.Interface.Attributes().PeerTimeout*5/4 })
	p.Peer.Resume()
	p.Works(p.Endpoint)
}

func TestPeerIsFollowedToANewMACAddress(t *testing.T) {
	t.Parallel()
	a, router, b := routed(t)
	p := exchange(t, between(a, b, Transport{Mode: ModeGeneric}, Transport{Mode: ModeNative}), 10)
	assert.Contains(t, p.Domain.Device().Description, "generic mode")
	router.Shell(t, "ip link set port0 address 02:00:00:00:00:99")
	a.Shell(t, "ip neighbour flush dev eth0")
	p.Works(p.Endpoint)
}

func TestPermanentNeighbourStaysPermanent(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "")
	b.Shell(t, "ip link set eth0 address 02:00:00:00:00:02")
	a.Shell(t, "ip neighbour replace 10.0.0.2 dev eth0 lladdr 02:00:00:00:00:02 nud permanent")
	exchange(t, between(a, b, quick, quick), 10)
	assert.Contains(t, a.Shell(t, "ip -4 neighbour"), "PERMANENT")
}

func TestRemovedInterfaceFailsItsEndpoints(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "")
	p := exchange(t, between(a, b, quick, quick), 10)
	a.Shell(t, "ip link delete eth0")
	require.NoError(t, p.Endpoint.Probe())
	p.Until("the endpoint fails", func() bool { return p.Endpoint.Err() != nil })
	assert.ErrorIs(t, p.Endpoint.Err(), ucs.ErrDevice)
}

func TestBurstLeavesWithoutProgress(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "")
	p := ucttest.NewPair(t, between(a, b, quick, quick))
	back := 0
	require.NoError(t, p.Interface.SetHandler(1, func(uct.Message) { back++ }))
	worker, err := uct.NewWorker()
	require.NoError(t, err)
	sender, err := keepOpen(t, b, quick).OpenInterface(worker, uct.InterfaceConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, worker.Close()) })
	ep, err := sender.Connect(p.Interface.Address(), uct.EndpointConfig{})
	require.NoError(t, err)
	require.NoError(t, ep.AmShort(1, 0, nil))
	p.Until("the connection", func() bool { return worker.Progress() >= 0 && back == 1 })

	for n := range uint64(20) {
		if err := ep.AmShort(1, n, nil); err != nil { // require would be too slow for a burst
			t.Fatal(err)
		}
	}
	p.Until("the burst", func() bool { return back == 21 })
}

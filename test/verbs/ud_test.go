//go:build guest

package verbs

import (
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
	"github.com/gouct/gouct/uct/ud"
	"github.com/gouct/gouct/uct/verbs"
	"github.com/gouct/gouct/uct/xdp"
)

var udVerbs = verbs.UD{Config: ud.Config{PeerTimeout: 2 * time.Second}}

func init() {
	peerTransports["ud_xdp"] = xdp.Transport{MaxInterfaces: 1}
	peerTransports["ud_xdp6"] = xdp.Transport{MaxInterfaces: 1, Address: "fd01::2"}
}

func testUDVerbs(t *testing.T) {
	t.Run("AsUserWithin8MiB", func(t *testing.T) {
		guest.AsUser(t, 8<<20, func(t *testing.T) { ucttest.Run(t, subject(udVerbs)) })
	})
	group(t, "rxe", testUDPassesPerfVerify, testUDOutlivesALostRoute, testUDTalksToXDP)
	t.Run("XDPOnABond", testXDPOnABond)
}

func testUDPassesPerfVerify(t *testing.T) {
	verifyWithPerf(t, "ud_verbs", devices[0], "../../uct/internal/udproto/testdata/perf.batch")
}

// Soft-RoCE stops a queue pair when it cannot route a packet.
func testUDOutlivesALostRoute(t *testing.T) {
	at := func(gid string) ucttest.Subject {
		transport := udVerbs
		transport.Path.GID = gid
		return ucttest.Subject{Open: func(ucttest.Side) (*uct.Domain, error) { return transport.Open("") }}
	}
	p := ucttest.NewPair(t, at("fd00::1"))
	far := p.Connect(ucttest.StartPeer(t, at("fd00::2"), 0))
	guest.Shell(t, "ip -6 rule add pref 100 lookup local; ip -6 rule del pref 0; ip -6 rule add pref 5 to fd00::2 unreachable")
	t.Cleanup(func() {
		guest.Shell(t, "ip -6 rule add pref 0 lookup local; ip -6 rule del pref 5; ip -6 rule del pref 100")
	})
	p.Post(func() error { return far.AmShort(0, 0, nil) })
	p.Until("the far endpoint fails", func() bool {
		p.Works(p.Endpoint)
		return far.Err() != nil
	})
	assert.ErrorIs(t, far.Err(), ucs.ErrPeerFailed)
}

// The kernel drops a frame whose headers or ICRC are wrong, and ud_xdp checks the
// ICRC that the kernel computes.
func testUDTalksToXDP(t *testing.T) {
	guest.Shell(t, `ip netns add plain
		ip link add x0 mtu 3000 type veth peer name x1 mtu 3000 netns plain
		echo 0 >/proc/sys/net/ipv6/conf/x0/accept_dad; ip netns exec plain sysctl -q net.ipv6.conf.x1.accept_dad=0
		ip address add 10.1.0.1/24 dev x0; ip address add fd01::1/64 dev x0 nodad
		ip -n plain address add 10.1.0.2/24 dev x1; ip -n plain address add fd01::2/64 dev x1 nodad
		ip link set x0 up; ip -n plain link set x1 up
		rdma link add rxe2 type rxe netdev x0`)
	t.Cleanup(func() { guest.Shell(t, "rdma link delete rxe2; ip link delete x0; ip netns delete plain") })
	for peer, gid := range map[string]string{"ud_xdp": "10.1.0.1", "ud_xdp6": "fd01::1"} {
		t.Run(gid, func(t *testing.T) {
			local := verbs.UD{Hardware: verbs.Hardware{Path: ibv.PortOptions{GID: gid}}}
			p := ucttest.NewPair(t, ucttest.Subject{
				Open:    func(ucttest.Side) (*uct.Domain, error) { return local.Open("rxe2") },
				Process: &ucttest.Process{Arg: peer + " x1", Prepare: inPlainNamespace},
			})
			p.Peer.StartStream(1, 300)
			p.AwaitStream(1, 300)
			p.Works(p.Endpoint)

			// Every padding, in both directions.
			for _, size := range []int{1, 2, 3, 4, 2000, 50_001} {
				w, back := p.Expose(ucttest.GoSlice, size, uct.RemoteAll), make([]byte, size)
				region := must(p.Domain.Register(w.Want, 0))(t)
				copy(w.Want, pattern(size, 7))
				p.Post(func() error { return p.Endpoint.PutZcopy(w.Want, region, w.Key, 0, nil) })
				p.Post(p.Endpoint.Fence)
				p.Post(func() error { return p.Endpoint.GetBcopy(back, w.Key, 0, nil) })
				p.Flush()
				w.Check()
				require.True(t, string(w.Want) == string(back))
			}
		})
	}
}

// Only the guest is sure to have the bonding driver.
func testXDPOnABond(t *testing.T) {
	guest.Shell(t, "modprobe bonding max_bonds=0")
	hosts := map[ucttest.Side]testenv.Host{ucttest.Initiator: testenv.NewHost(t), ucttest.Target: testenv.NewHost(t)}
	bonded, plain := hosts[ucttest.Initiator], hosts[ucttest.Target]
	bonded.Shell(t, `ip link add eth0 numtxqueues 1 numrxqueues 1 type bond mode active-backup
		ip link add member master eth0 type veth peer name eth0 netns %s`, plain)
	bonded.Configure(t, "eth0", 0, 1)
	plain.Configure(t, "eth0", 0, 2)
	open := func(h testenv.Host, mode xdp.Mode) (d *uct.Domain, err error) {
		err = h.Do(func() (err error) {
			d, err = xdp.Transport{MaxInterfaces: 1, Mode: mode}.Open("eth0")
			return err
		})
		return d, err
	}
	t.Run("ByDefault", func(t *testing.T) {
		p := ucttest.NewPair(t, ucttest.Subject{Open: func(side ucttest.Side) (*uct.Domain, error) { return open(hosts[side], xdp.ModeFastest) }})
		p.Peer.StartStream(1, 50)
		p.AwaitStream(1, 50)
		p.Works(p.Endpoint)
	})
	_, err := open(bonded, xdp.ModeNative)
	assert.ErrorContains(t, err, "bond")
}

func inPlainNamespace(cmd *exec.Cmd) {
	cmd.Args = append(strings.Fields("ip netns exec plain guest.test"), cmd.Args[1:]...)
	cmd.Path, cmd.Err = exec.LookPath("ip")
}

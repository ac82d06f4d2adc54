package xdp

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

func TestDeviceIsNeverChosenUnasked(t *testing.T) {
	_, err := Transport{}.Open(" ")
	assert.ErrorIs(t, err, ucs.ErrInvalid)
	assert.ErrorContains(t, err, "needs the interface's name")
}

func TestKilledProcessLeavesNothingAttached(t *testing.T) {
	a, b := cable(t, "")
	subject := between(a, b, quick, quick)
	subject.Process = &ucttest.Process{Arg: string(b)}
	p := exchange(t, subject, 10)
	assert.Contains(t, b.Shell(t, "ip link show eth0"), "prog/xdp")
	_, err := openOn(b, quick)
	assert.ErrorIs(t, err, ucs.ErrBusy)
	assert.ErrorContains(t, err, "already has an XDP program")
	p.Works(p.Endpoint)

	p.Peer.Kill()
	assert.NotContains(t, b.Shell(t, "ip link show eth0"), "xdp")
	keepOpen(t, b, quick)
}

func TestUnusableInterfacesSayWhy(t *testing.T) {
	a, _ := cable(t, "")
	a.Shell(t, `ip link add asleep type veth peer name bare; ip link set bare addrgenmode none; ip link set bare up
		ip link add narrow mtu 200 up type veth peer name other; ip address add 10.9.0.1/24 dev narrow`)
	testenv.CheckLeaks(t)
	open := func(transport Transport, name string) error {
		return a.Do(func() error {
			_, err := transport.Open(name)
			return err
		})
	}
	var listed []uct.Device
	require.NoError(t, a.Do(func() (err error) { listed, err = Transport{}.Devices(); return err }))
	unusable := map[string]error{}
	for _, d := range listed {
		unusable[d.Name] = d.Unusable
	}
	require.Contains(t, unusable, "eth0")
	assert.NoError(t, unusable["eth0"])
	for name, reason := range map[string]string{"asleep": "ip link set asleep up", "bare": "no IP address", "narrow": "MTU is 200"} {
		assert.ErrorContains(t, unusable[name], reason)
		assert.ErrorContains(t, open(Transport{}, name), reason)
	}
	assert.ErrorContains(t, open(Transport{}, "lo"), "not an Ethernet interface")
	assert.ErrorContains(t, open(Transport{}, "absent"), "no such network interface")
	assert.ErrorContains(t, open(Transport{Address: "10.7.7.7"}, "eth0"), "10.0.0.1")
	assert.ErrorContains(t, open(Transport{MaxInterfaces: 129}, "eth0"), "MaxInterfaces")
	assert.NotContains(t, a.Shell(t, "ip link"), "xdp")

	keepOpen(t, a, Transport{})
	assert.ErrorContains(t, open(Transport{MaxInterfaces: 1}, "eth0"), "has the interface open with other settings")
}

func TestPeerWithoutARouteIsUnreachable(t *testing.T) {
	a, _, b := routed(t)
	a.Shell(t, "ip -6 route delete default")
	p := ucttest.NewPair(t, between(a, a, Transport{Address: "fd00::1"}, Transport{Address: "fd00::1"}))
	far := ucttest.StartPeer(t, between(a, b, Transport{}, Transport{Address: "fd00:1::2"}), 0)
	_, err := p.Interface.Connect(far.Address(), uct.EndpointConfig{})
	assert.ErrorIs(t, err, ucs.ErrUnreachable)
	assert.ErrorContains(t, err, "no route to fd00:1::2")
}

// openWith opens a host's device from a thread that has only some capabilities.
func openWith(h host, capabilities ...int) error {
	return h.Do(func() error {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var all [2]unix.CapUserData
		if err := unix.Capget(&header, &all[0]); err != nil {
			return err
		}
		few := all
		few[0].Effective, few[1].Effective = 0, 0
		for _, c := range capabilities {
			few[c/32].Effective |= 1 << (c % 32)
		}
		if err := unix.Capset(&header, &few[0]); err != nil {
			return err
		}
		defer func() { _ = unix.Capset(&header, &all[0]) }() // or else leaving the namespace fails
		d, err := Transport{}.Open("eth0")
		if err != nil {
			return err
		}
		return d.Close()
	})
}

func TestMissingPrivilegesAreNamed(t *testing.T) {
	a, _ := cable(t, "")
	testenv.CheckLeaks(t)
	assert.ErrorContains(t, openWith(a), "lacks CAP_NET_RAW, CAP_NET_ADMIN, CAP_BPF;")
	assert.ErrorContains(t, openWith(a, unix.CAP_NET_RAW, unix.CAP_NET_ADMIN), "lacks CAP_BPF;")

	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	t.Cleanup(func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)) })
	withLimit := func(bytes uint64) error {
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: bytes, Max: limit.Max}))
		return openWith(a, unix.CAP_NET_RAW, unix.CAP_NET_ADMIN, unix.CAP_BPF)
	}
	assert.ErrorContains(t, withLimit(64<<10), "need 3072 KiB of locked memory, and this user's limit is 64 KiB")
	assert.NoError(t, withLimit(8<<20))
}

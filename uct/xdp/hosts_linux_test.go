package xdp

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
	"github.com/gouct/gouct/uct/ud"
)

// quick notices dead peers soon enough for tests.
var quick = Transport{Config: ud.Config{PeerTimeout: time.Second}}

func TestMain(m *testing.M) {
	ucttest.ServePeer(openFirstFree)
	os.Exit(m.Run())
}

// openFirstFree gives a peer process one of a list of hosts to itself.
func openFirstFree(hosts string) (d *uct.Domain, err error) {
	for h := range strings.FieldsSeq(hosts) {
		// The kernel takes its time over each socket of a killed process.
		if d, err = host(h).open(Transport{Config: quick.Config, MaxInterfaces: 1}); !errors.Is(err, ucs.ErrBusy) {
			break
		}
	}
	return d, err
}

// A host is the path of a network namespace that a test has made. Its interface
// is eth0.
type host string

func newHost(t testing.TB) host {
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "ip")
	var ns *os.File
	require.NoError(t, elsewhere(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		ns, err = os.Open("/proc/thread-self/ns/net")
		return err
	}))
	t.Cleanup(func() { require.NoError(t, ns.Close()) })
	return host(fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.Fd()))
}

// elsewhere runs f in the namespace that leave takes this thread to.
func elsewhere(leave, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	if err = leave(); err == nil {
		err = errors.Join(f(), unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
	}
	return errors.Join(err, home.Close())
}

func (h host) do(f func() error) error {
	return elsewhere(func() error {
		ns, err := os.Open(string(h))
		if err != nil {
			return err
		}
		return errors.Join(unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET), ns.Close())
	}, f)
}

func (h host) open(transport Transport) (d *uct.Domain, err error) {
	err = h.do(func() (err error) {
		d, err = transport.Open("eth0")
		return err
	})
	return d, err
}

func (h host) shell(t testing.TB, format string, args ...any) string {
	t.Helper()
	var out []byte
	err := h.do(func() (err error) {
		out, err = exec.Command("sh", "-ec", fmt.Sprintf(format, args...)).CombinedOutput()
		return err
	})
	require.NoError(t, err, "%s", out)
	return string(out)
}

// configure gives an interface the addresses 10.0.subnet.n and fd00:subnet::n.
func (h host) configure(t testing.TB, name string, subnet, n int) {
	h.shell(t, `ip address add 10.0.%[2]d.%[3]d/24 dev %[1]s; ip address add fd00:%[2]d::%[3]d/64 dev %[1]s nodad
		echo 0 >/proc/sys/net/ipv6/conf/%[1]s/accept_dad; ip link set %[1]s up; ip link set lo up`, name, subnet, n)
}

// cable returns two hosts on a veth pair, each end of which has the options.
func cable(t testing.TB, options string) (a, b host) {
	a, b = newHost(t), newHost(t)
	a.shell(t, "ip link add eth0 %[1]s type veth peer name eth0 %[1]s netns %[2]s", options, b)
	a.configure(t, "eth0", 0, 1)
	b.configure(t, "eth0", 0, 2)
	return a, b
}

// switched returns a host, and a list of others that share a bridge with it.
func switched(t testing.TB, others int) (first host, list string) {
	bridge := newHost(t)
	bridge.shell(t, "ip link add br0 up type bridge")
	for n := range others + 1 {
		h := newHost(t)
		bridge.shell(t, "ip link add port%d up master br0 type veth peer name eth0 netns %s", n, h)
		if h.configure(t, "eth0", 0, n+1); n == 0 {
			first = h
		} else {
			list += " " + string(h)
		}
	}
	return first, list
}

// routed returns two hosts with a router between them.
func routed(t testing.TB) (a, router, b host) {
	a, router, b = newHost(t), newHost(t), newHost(t)
	router.shell(t, "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding")
	for subnet, h := range []host{a, b} {
		router.shell(t, "ip link add port%d type veth peer name eth0 netns %s", subnet, h)
		router.configure(t, fmt.Sprint("port", subnet), subnet, 254)
		h.configure(t, "eth0", subnet, subnet+1)
		h.shell(t, "ip route add default via 10.0.%[1]d.254; ip route add default via fd00:%[1]d::254", subnet)
	}
	return a, router, b
}

// between returns the subject whose initiator is on a and whose target is on b.
func between(a, b host, onA, onB Transport) ucttest.Subject {
	return ucttest.Subject{Open: func(side ucttest.Side) (*uct.Domain, error) {
		if side == ucttest.Initiator {
			return a.open(onA)
		}
		return b.open(onB)
	}}
}

// hold keeps a host's device open, which saves the kernel's slow release of its
// queues between the cases of a test.
func (h host) hold(t testing.TB, transport Transport) *uct.Domain {
	d, err := h.open(transport)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return d
}

package xdp

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
	"github.com/gouct/gouct/uct/ud"
)

// quick notices dead peers soon enough for tests.
var quick = Transport{Config: ud.Config{PeerTimeout: time.Second}}

var native = Transport{Config: quick.Config, Mode: ModeNative}

func TestMain(m *testing.M) {
	ucttest.ServePeer(openFirstFree)
	os.Exit(m.Run())
}

// openFirstFree gives a peer process one of a list of hosts to itself.
func openFirstFree(hosts string) (d *uct.Domain, err error) {
	for h := range strings.FieldsSeq(hosts) {
		// The kernel takes its time over each socket of a killed process.
		d, err = openOn(host(h), Transport{Config: quick.Config, MaxInterfaces: 1})
		if !errors.Is(err, ucs.ErrBusy) {
			break
		}
	}
	return d, err
}

// A host's interface is eth0.
type host = testenv.Host

func openOn(h host, transport Transport) (d *uct.Domain, err error) {
	err = h.Do(func() (err error) {
		d, err = transport.Open("eth0")
		return err
	})
	return d, err
}

// cable returns two hosts on a veth pair, each end of which has the options.
func cable(t testing.TB, options string) (a, b host) {
	a, b = testenv.NewHost(t), testenv.NewHost(t)
	a.Shell(t, "ip link add eth0 %[1]s type veth peer name eth0 %[1]s netns %[2]s", options, b)
	a.Configure(t, "eth0", 0, 1)
	b.Configure(t, "eth0", 0, 2)
	return a, b
}

// switched returns a host, and a list of others that share a bridge with it.
func switched(t testing.TB, others int) (first host, list string) {
	_, hosts := testenv.Switched(t, others+1)
	for _, h := range hosts[1:] {
		list += " " + string(h)
	}
	return hosts[0], list
}

// routed returns two hosts with a router between them.
func routed(t testing.TB) (a, router, b host) {
	a, router, b = testenv.NewHost(t), testenv.NewHost(t), testenv.NewHost(t)
	router.Shell(t, "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding")
	for subnet, h := range []host{a, b} {
		router.Shell(t, "ip link add port%d type veth peer name eth0 netns %s", subnet, h)
		router.Configure(t, fmt.Sprint("port", subnet), subnet, 254)
		h.Configure(t, "eth0", subnet, subnet+1)
		h.Shell(t, "ip route add default via 10.0.%[1]d.254; ip route add default via fd00:%[1]d::254", subnet)
	}
	return a, router, b
}

// between returns the subject whose initiator is on a and whose target is on b.
func between(a, b host, onA, onB Transport) ucttest.Subject {
	return ucttest.Subject{Open: func(side ucttest.Side) (*uct.Domain, error) {
		if side == ucttest.Initiator {
			return openOn(a, onA)
		}
		return openOn(b, onB)
	}}
}

// keepOpen keeps a host's device open, which saves the kernel's slow release of its
// queues between the cases of a test.
func keepOpen(t testing.TB, h host, transport Transport) *uct.Domain {
	d, err := openOn(h, transport)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return d
}

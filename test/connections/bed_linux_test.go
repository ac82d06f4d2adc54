package connections

import (
	"context"
	"flag"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/shm"
	"github.com/gouct/gouct/uct/tcp"
	"github.com/gouct/gouct/uct/verbs"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them can run than there are CPUs. The command line overrides this.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	m.Run()
}

// A kind is a set of transports to run a test on.
type kind int

const (
	onSocket kind = 1 << iota
	onSHM
	onTCP
	// onModel is rc_mlx5 on the model, which joins only the ends in one process.
	onModel
	// onSoftRoCE is rc_verbs, and the only kind that runs in the guest.
	onSoftRoCE
	// ownNetwork gives a test a loopback interface that it may cut or slow down.
	ownNetwork

	onAll = onSHM | onTCP | onModel | onSoftRoCE
	// acrossProcesses is for tests that stop or kill a peer.
	acrossProcesses = onAll &^ onModel
)

var kindNames = map[kind]string{onSocket: "socket", onSHM: "shm", onTCP: "tcp", onModel: "rc_mlx5", onSoftRoCE: "rc_verbs"}

// A bed makes the connections of one test.
type bed struct {
	t    *testing.T
	kind kind
	// config is for both ends. A test may change it until it first listens or dials.
	config ucp.Config
	// adapters are the model's: the listener's, then the dialer's.
	adapters []*mlx5sim.Adapter
	dialer   *ucp.Dialer
}

// on runs a test on each of the kinds. Outside the guest, each run has a process of
// its own, and all run in parallel.
func on(t *testing.T, kinds kind, test func(*testing.T, *bed)) {
	if guest.Inside() {
		t.Run(kindNames[onSoftRoCE], func(t *testing.T) { test(t, &bed{t: t, kind: onSoftRoCE}) })
		return
	}
	t.Parallel()
	for k := onSocket; k < onSoftRoCE; k <<= 1 {
		if kinds&k == 0 {
			continue
		}
		t.Run(kindNames[k], func(t *testing.T) {
			t.Parallel()
			testenv.Alone(t, kinds&ownNetwork != 0 && k != onModel, func(t *testing.T) { test(t, newBed(t, k)) })
		})
	}
}

func newBed(t *testing.T, k kind) *bed {
	b := &bed{t: t, kind: k}
	b.config.ConnectTimeout = scaled(5*time.Minute, 0) // or a loaded machine would reach it first
	if k == onModel {
		fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{Seed: 1})
		for range 2 {
			adapter, err := fabric.NewAdapter(mlx5sim.Config{})
			require.NoError(t, err)
			b.adapters = append(b.adapters, adapter)
		}
		t.Cleanup(func() { assert.NoError(t, fabric.Violations()) })
	}
	return b
}

// The two ends.
const (
	listening = iota
	dialing
)

// configOf returns the settings of one end, which allow only the bed's transport.
func (b *bed) configOf(end int) ucp.Config {
	config := b.config
	switch b.kind {
	case onSHM:
		config.Transports = []uct.Transport{shm.Transport{}}
	case onTCP:
		config.Transports = []uct.Transport{tcp.Transport{}}
	case onModel:
		config.Transports = []uct.Transport{mlx5.Transport{Hardware: mlx5.Hardware{Sim: b.adapters[end].Open}}}
		config.Devices = map[string]string{"rc_mlx5": mlx5.SimDevice}
	case onSoftRoCE:
		config.Transports = []uct.Transport{verbs.Transport{}}
		config.Devices = map[string]string{"rc_verbs": [...]string{"rxe0", "rxe1"}[end]}
	}
	return config
}

const anyPort = "127.0.0.1:0"

func (b *bed) tryListen(address string) (net.Listener, error) {
	if b.kind == onSocket {
		return net.Listen("tcp", address)
	}
	return b.configOf(listening).Listen(address)
}

// listen returns a listener that closes with the test.
func (b *bed) listen(address string) net.Listener {
	l, err := b.tryListen(address)
	require.NoError(b.t, err)
	b.t.Cleanup(func() { _ = l.Close() })
	return l
}

// A dialFunc is safe for concurrent use.
type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

func (b *bed) dialFunc() dialFunc {
	if b.kind == onSocket {
		return new(net.Dialer).DialContext
	}
	if b.dialer == nil {
		b.dialer = &ucp.Dialer{Config: b.configOf(dialing)}
	}
	return b.dialer.DialContext
}

// dial returns a connection that closes with the test.
func (b *bed) dial(address string) net.Conn {
	c, err := b.dialFunc()(patient(b.t), "tcp", address)
	require.NoError(b.t, err)
	b.closeLater(c)
	if u, ok := c.(*ucp.Conn); ok {
		require.Equal(b.t, kindNames[b.kind], u.Path().Transport, u.Path())
	}
	return c
}

func (b *bed) accept(l net.Listener) (c net.Conn) {
	require.NoError(b.t, finish(b.t, func() (err error) {
		c, err = l.Accept()
		return err
	}))
	b.closeLater(c)
	return c
}

// closeLater does not wait for Close, so that one which blocks fails only the tests of that.
func (b *bed) closeLater(c net.Conn) { b.t.Cleanup(func() { go func() { _ = c.Close() }() }) }

// connect returns both ends of a connection, in this process.
func (b *bed) connect(l net.Listener) (client, server net.Conn) {
	client = b.dial(l.Addr().String())
	return client, b.accept(l)
}

func (b *bed) pair() (client, server net.Conn) { return b.connect(b.listen(anyPort)) }

func (b *bed) ucpPair() (client, server *ucp.Conn) {
	c, s := b.pair()
	return c.(*ucp.Conn), s.(*ucp.Conn)
}

// cut drops every packet from now on. The test needs ownNetwork.
func (b *bed) cut() {
	switch b.kind {
	case onModel:
		b.adapters[dialing].SetFaults(mlx5sim.Faults{Unreachable: true})
	case onSoftRoCE:
		guest.Shell(b.t, `for dev in v0 v1 lo; do
			tc qdisc add dev $dev ingress; tc filter add dev $dev ingress protocol ip u32 match u8 0 0 action drop; done`)
		b.t.Cleanup(func() { guest.Shell(b.t, "for dev in v0 v1 lo; do tc qdisc del dev $dev ingress; done") })
	default:
		// By default TCP gives up after a quarter of an hour.
		require.NoError(b.t, os.WriteFile("/proc/sys/net/ipv4/tcp_retries2", []byte("2"), 0))
		b.command("nft", "add table ip cut; add chain ip cut in { type filter hook input priority 0; policy drop; }")
	}
}

// limitRate slows the network down to a rate such as "7mbit". The test needs ownNetwork.
func (b *bed) limitRate(rate string) {
	b.command("ip", "link", "set", "lo", "mtu", "1500")
	b.command("tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", rate, "burst", "128k", "latency", "200ms")
}

func (b *bed) command(name string, args ...string) {
	out, err := exec.Command(testenv.NeedProgram(b.t, name), args...).CombinedOutput()
	require.NoError(b.t, err, "%s", out)
}

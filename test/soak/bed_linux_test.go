package soak

import (
	"cmp"
	"encoding/json"
	"math"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
	"github.com/gouct/gouct/uct/self"
	"github.com/gouct/gouct/uct/shm"
	"github.com/gouct/gouct/uct/tcp"
	"github.com/gouct/gouct/uct/ucttest"
	"github.com/gouct/gouct/uct/ud"
	"github.com/gouct/gouct/uct/verbs"
	"github.com/gouct/gouct/uct/xdp"
)

const (
	lengthVariable = "GOUCT_SOAK_TIME"
	seedVariable   = "GOUCT_SOAK_SEED"
)

var (
	length = setting(lengthVariable, "1.5s", time.ParseDuration)
	seed   = setting(seedVariable, "1", func(s string) (uint64, error) { return strconv.ParseUint(s, 10, 64) })
	// timeout is about how long a silent peer goes unnoticed. A short run cannot
	// wait for long, and a long or emulated one meets longer pauses by chance.
	timeout = func() time.Duration {
		if guest.Inside() {
			return 4 * time.Second
		}
		return min(max(length/30, time.Second), 4*time.Second)
	}()
	keepalive = timeout / 4
	// patience is how long anything may take.
	patience = 20*time.Second + 5*timeout
)

func setting[T any](name, fallback string, parse func(string) (T, error)) T {
	value, err := parse(cmp.Or(os.Getenv(name), fallback))
	if err != nil {
		panic(name + ": " + err.Error())
	}
	return value
}

// A device is what one host opens, in whichever process it is.
type device struct {
	Transport, Name string
	Namespace       testenv.Host
	Host            int
	// Address and Interface are where the host listens, if not on loopback.
	Address, Interface string
	TLS                bool
}

const anyPort = "127.0.0.1:0"

// A layer is the package through which a soak runs.
type layer int

const (
	throughUCT layer = iota
	throughUCP
	throughUCPNet
	throughUCX
)

// casting is what an actor is told at its start.
type casting struct {
	Layer  layer
	Device device
	Seed   uint64
}

// models are the adapters of the running soak, by host.
var models [][]*mlx5sim.Adapter

// transport returns the device's transport and name. Host 2 has the odd settings.
func (d device) transport() (uct.Transport, string) {
	odd, datagrams, ackTimeout := d.Host == 2, ud.Config{PeerTimeout: timeout}, timeout/8
	var queues rc.Config
	if odd {
		queues = rc.Config{SendQueue: 16, SendCQ: 256, SendBuffers: 4, ReceiveBuffers: 31, Window: 4, ReadBytes: 100_000}
	}
	model := mlx5.Hardware{NoBlueFlame: odd}
	model.Path.AckTimeout = ackTimeout
	if models != nil {
		model.Sim = models[d.Host][0].Open
		for _, adapter := range models[d.Host][1:] {
			model.MoreSims = append(model.MoreSims, adapter.Open)
		}
	}
	sameMTU := model
	sameMTU.Path.MTU = ibv.MTU1024
	return map[string]uct.Transport{
		"dc_mlx5":      mlx5.DC{Hardware: sameMTU, RC: queues, Initiators: 1 + d.Host},
		"self":         self.Transport{},
		"shm":          shm.Transport{NoCrossMemory: odd},
		"tcp":          tcp.Transport{Addresses: []netip.Addr{netip.MustParseAddr("127.0.0.1")}},
		"rc_mlx5":      mlx5.Transport{Hardware: model, RC: queues},
		"rc_mlx5_tags": mlx5.Transport{Hardware: model, RC: queues, TagOffload: true},
		"ud_mlx5":      mlx5.UD{Hardware: model, Config: datagrams},
		"ud_xdp":       xdp.Transport{Config: datagrams, MaxInterfaces: 1},
		"rc_verbs":     verbs.Transport{Hardware: verbs.Hardware{Path: ibv.PortOptions{AckTimeout: ackTimeout}}, RC: queues},
		"ud_verbs":     verbs.UD{Config: datagrams},
	}[d.Transport], d.Name
}

func (d device) open() (domain *uct.Domain, err error) {
	transport, name := d.transport()
	if d.Namespace == "" {
		return transport.Open(name)
	}
	err = d.Namespace.Do(func() (err error) {
		domain, err = transport.Open(name)
		return err
	})
	return domain, err
}

func TestMain(m *testing.M) {
	ucttest.ServePeer(func(arg string) (*uct.Domain, error) {
		var d device
		if err := json.Unmarshal([]byte(arg), &d); err != nil {
			return nil, err
		}
		return d.open()
	})
	// With a thread each, busy hosts do not keep the director from its turn.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 2*hostCount))
	m.Run()
}

// A bed is a transport, and the means of making trouble for it.
type bed struct {
	device func(host int) device
	layer  layer
	// rails says that each host has two devices.
	rails bool
	// processes puts every host but the first in a process of its own.
	processes bool
	// cut, if set, cuts or mends the link of a host below cuttable.
	cut      func(host int, down bool)
	cuttable int
	adapters [][]*mlx5sim.Adapter
	// brittle says that even the shortest cut may fail a connection.
	brittle bool
	// These limit a plan, to suit an emulated machine.
	maxSlot, maxPace int
}

func (b bed) subject(host int) ucttest.Subject {
	d := b.device(host)
	if b.layer != throughUCT {
		d = device{Transport: "self"} // the layer opens the real one
	}
	s := ucttest.Subject{Open: func(ucttest.Side) (*uct.Domain, error) { return d.open() }}
	if b.processes && host > 0 {
		arg, _ := json.Marshal(d) // plain fields
		s.Process = &ucttest.Process{Arg: string(arg)}
	}
	return s
}

func local(transport, name string) func(*testing.T) bed {
	return func(*testing.T) bed {
		return bed{
			device: func(h int) device { return device{Transport: transport, Name: name, Host: h} },
			rails:  strings.Contains(name, ","), processes: transport != "self", maxSlot: maxSlot, maxPace: math.MaxInt,
		}
	}
}

// modelled gives each host a model adapter for each of the names, or else one.
func modelled(transport string, names ...string) func(*testing.T) bed {
	if names == nil {
		names = []string{mlx5.SimDevice}
	}
	return func(t *testing.T) bed {
		fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{Seed: seed})
		t.Cleanup(func() { models = nil })
		for _, config := range [hostCount]mlx5sim.Config{
			{},
			{MTU: 1024, BigEndianAtomics: true, WQCounter: math.MaxUint16 - 20, CQCounter: 1<<24 - 20},
			{NoDeviceMemory: true},
		} {
			config.RoCE = seed%2 == 0
			var adapters []*mlx5sim.Adapter
			for range names {
				adapter, err := fabric.NewAdapter(config)
				require.NoError(t, err)
				adapters = append(adapters, adapter)
				t.Cleanup(func() {
					assert.Eventually(t, func() bool { return adapter.Objects() == mlx5sim.Objects{} }, patience, time.Millisecond)
				})
			}
			models = append(models, adapters)
		}
		t.Cleanup(func() { assert.NoError(t, fabric.Violations()) })
		b := local(transport, strings.Join(names, ","))(t)
		b.processes, b.adapters, b.cuttable = false, models, hostCount
		b.brittle = transport != "ud_mlx5" // the model does not repeat a read whose answer is lost
		b.cut = func(h int, down bool) {
			for _, adapter := range models[h] {
				adapter.SetFaults(mlx5sim.Faults{Unreachable: down})
			}
		}
		return b
	}
}

func switched(transport string) func(*testing.T) bed {
	return func(t *testing.T) bed {
		bridge, hosts := testenv.Switched(t, hostCount)
		for _, h := range hosts {
			// By default a lost ARP request costs a second.
			h.Shell(t, "echo 50 >/proc/sys/net/ipv4/neigh/eth0/retrans_time_ms")
		}
		return bed{
			device: func(h int) device { return device{Transport: transport, Name: "eth0", Namespace: hosts[h], Host: h} },
			cut: func(h int, down bool) {
				bridge.Shell(t, "ip link set port%d %s", h, map[bool]string{true: "nomaster", false: "master br0"}[down])
			},
			cuttable: hostCount, processes: true, maxSlot: maxSlot, maxPace: math.MaxInt,
		}
	}
}

// changing changes the devices of a bed.
func changing(newBed func(*testing.T) bed, change func(*device)) func(*testing.T) bed {
	return func(t *testing.T) bed {
		b := newBed(t)
		original := b.device
		b.device = func(h int) device {
			d := original(h)
			change(&d)
			return d
		}
		return b
	}
}

func (l layer) run(t *testing.T, name string, newBed func(*testing.T) bed) {
	t.Run(name, func(t *testing.T) {
		soak(t, func(t *testing.T) bed {
			b := newBed(t)
			b.layer = l
			return b
		})
	})
}

func TestTransports(t *testing.T) {
	run := throughUCT.run
	run(t, "self", local("self", ""))
	run(t, "shm", local("shm", ""))
	run(t, "tcp", local("tcp", "lo"))
	run(t, "rc_mlx5", modelled("rc_mlx5"))
	run(t, "rc_mlx5_tags", modelled("rc_mlx5_tags"))
	run(t, "dc_mlx5", modelled("dc_mlx5"))
	run(t, "ud_mlx5", modelled("ud_mlx5"))
	run(t, "ud_xdp", switched("ud_xdp"))
}

func TestConn(t *testing.T) {
	run := throughUCP.run
	run(t, "shm", local("shm", ""))
	run(t, "tcp", local("tcp", "lo"))
	run(t, "tls", changing(local("tcp", "lo"), func(d *device) { d.TLS = true }))
	run(t, "tcp_rails", local("tcp", "lo,any"))
	run(t, "rc_mlx5", modelled("rc_mlx5"))
	run(t, "rc_mlx5_rails", modelled("rc_mlx5", mlx5.SimDevice, mlx5.SimDevice+"1"))
	run(t, "dc_mlx5", modelled("dc_mlx5"))
	run(t, "ud_mlx5", modelled("ud_mlx5"))
}

func TestUCPNet(t *testing.T) { throughUCPNet.run(t, "shm", local("shm", "")) }

func TestUCX(t *testing.T) { throughUCX.run(t, "tcp", local("tcp", "")) }

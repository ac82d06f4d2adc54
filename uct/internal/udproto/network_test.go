package udproto

import (
	"bytes"
	"container/heap"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/ud"
)

// A network is a seeded simulation of a fabric and its clock. Its nodes run only
// when a real worker would be awake, so a lost wake-up shows as a stall.
type network struct {
	t     testing.TB
	rng   *rand.Rand
	time  time.Duration
	nodes []*node
	links map[uint32]*simLink
	wire  flights
	count int // packets sent

	loss, duplication float64
	refusal           float64 // of a Send, as by a full queue
	holding           bool    // routes are Holders
	widePath          int     // if set, routes are Wide, and carry so much
	jitter            time.Duration
	filter            func(from *simLink, qpn uint32, packet []byte) bool // false drops
}

const wireDelay = 5 * time.Microsecond

func newNetwork(t testing.TB, seed uint64) *network {
	return &network{t: t, rng: rand.New(rand.NewPCG(seed, 0)), links: map[uint32]*simLink{}}
}

type flight struct {
	at     time.Duration
	order  int
	qpn    uint32
	packet []byte
}

type flights []flight

func (f flights) Len() int      { return len(f) }
func (f flights) Swap(i, j int) { f[i], f[j] = f[j], f[i] }
func (f *flights) Push(v any)   { *f = append(*f, v.(flight)) }

func (f flights) Less(i, j int) bool {
	return f[i].at < f[j].at || f[i].at == f[j].at && f[i].order < f[j].order
}

func (f *flights) Pop() any {
	last := (*f)[len(*f)-1]
	*f = (*f)[:len(*f)-1]
	return last
}

func (n *network) carry(qpn uint32, packet []byte) {
	n.count++
	delay := wireDelay + time.Duration(n.rng.Int64N(int64(n.jitter)+1))
	heap.Push(&n.wire, flight{n.time + delay, n.count, qpn, packet})
}

// run advances the simulation until done, which it calls whenever something has
// happened. It returns false if that takes longer than limit.
func (n *network) run(limit time.Duration, done func() bool) bool {
	deadline := n.time + limit
	for !done() {
		if n.step() {
			continue
		}
		next := never
		if len(n.wire) > 0 {
			next = n.wire[0].at
		}
		for _, node := range n.nodes {
			next = min(next, node.alarm)
		}
		if next > deadline {
			n.time = deadline
			return false
		}
		n.time = max(n.time, next)
		for len(n.wire) > 0 && n.wire[0].at <= n.time {
			f := heap.Pop(&n.wire).(flight)
			if l := n.links[f.qpn]; l != nil && len(l.inbox) < simQueueDepth {
				l.inbox = append(l.inbox, f.packet)
			}
		}
	}
	return true
}

// step runs the nodes that have work, and reports whether any had.
func (n *network) step() (worked bool) {
	for _, node := range n.nodes {
		if node.alarm <= n.time {
			node.alarm = never
			node.driver.wake()
		}
		if node.stopped {
			continue
		}
		_, _ = node.driver.sentry.serve()
		if !node.busy && !node.worker.Arm() {
			worked = node.worker.Progress() > 0 || worked
			worked = worked || !node.worker.Arm()
		}
	}
	return worked
}

func (n *network) until(done func() bool) {
	n.t.Helper()
	require.True(n.t, n.run(10*time.Minute, done), "the simulation has stalled")
}

func (n *network) pass(d time.Duration) { n.run(d, func() bool { return false }) }

const simQueueDepth = 512

type simLink struct {
	net     *network
	port    ibpath.Address
	extra   int // bytes that it takes beyond the MTU
	qpn     uint32
	inbox   [][]byte
	queued  []flight // until Ring
	held    flight
	holder  *simRoute
	routes  int
	failure error
}

func (l *simLink) Address() (ibpath.Address, uint32) { return l.port, l.qpn }

func (l *simLink) MaxPacket() int { return l.port.MTU.Bytes() + l.extra }

func (l *simLink) Arm() bool {
	l.letGo()
	return len(l.inbox) == 0 && l.failure == nil
}

func (l *simLink) letGo() {
	if l.holder != nil {
		l.holder, l.queued = nil, append(l.queued, l.held)
		l.Ring()
	}
}

func (l *simLink) Route(to ibpath.Address) (Route, error) {
	l.routes++
	r := &simRoute{l, min(l.port.MTU, to.MTU).Bytes()}
	if l.net.widePath > 0 {
		r.mtu = l.net.widePath
		return wideRoute{r}, nil
	}
	if l.net.holding {
		return holdingRoute{r}, nil
	}
	return r, nil
}

func (l *simLink) Ring() {
	n := l.net
	for _, f := range l.queued {
		if n.filter != nil && !n.filter(l, f.qpn, f.packet) || n.rng.Float64() < n.loss {
			continue
		}
		n.carry(f.qpn, f.packet)
		for n.rng.Float64() < n.duplication {
			n.carry(f.qpn, f.packet)
		}
	}
	l.queued = nil
}

func (l *simLink) Receive() (packets [][]byte, err error) {
	l.letGo()
	n := min(len(l.inbox), 16)
	packets, l.inbox = l.inbox[:n], l.inbox[n:]
	return packets, l.failure
}

func (l *simLink) Close() error {
	delete(l.net.links, l.qpn)
	if l.routes != 0 || len(l.queued) != 0 {
		return errors.New("the link is closed with a route open or a packet unrung")
	}
	return nil
}

type simRoute struct {
	link *simLink
	mtu  int
}

func (r *simRoute) Refresh() {}
func (r *simRoute) Close()   { r.link.routes-- }

func (r *simRoute) Send(qpn uint32, packet []byte) bool {
	n := r.link.net
	if len(packet) > r.mtu {
		n.t.Fatalf("a packet of %d bytes on a path of MTU %d", len(packet), r.mtu)
	}
	if n.rng.Float64() < n.refusal {
		return false
	}
	r.link.letGo()
	r.link.queued = append(r.link.queued, flight{qpn: qpn, packet: bytes.Clone(packet)})
	return true
}

type wideRoute struct{ *simRoute }

func (r wideRoute) MaxPacket() int { return r.mtu }

type holdingRoute struct{ *simRoute }

func (r holdingRoute) Hold(qpn uint32, packet []byte) bool {
	l := r.link
	if !r.Send(qpn, packet) {
		return false
	}
	last := len(l.queued) - 1
	l.holder, l.held, l.queued = r.simRoute, l.queued[last], l.queued[:last]
	return true
}

func (r holdingRoute) Extend(more []byte) bool {
	l := r.link
	if l.net.rng.IntN(8) == 0 {
		l.letGo() // as a timer would
	}
	if l.holder == r.simRoute {
		l.held.packet = append(l.held.packet, more...)
		require.LessOrEqual(l.net.t, len(l.held.packet), r.mtu)
	}
	return l.holder == r.simRoute
}

// A node is a process with one interface.
type node struct {
	*uct.Interface
	net     *network
	options nodeOptions
	worker  *uct.Worker
	driver  *iface
	link    *simLink
	alarm   time.Duration
	busy    bool // it makes no progress, but its sentry runs
	stopped bool
}

type nodeOptions struct {
	mtu       ibpath.MTU
	extra     int
	qpn       uint32
	keepalive time.Duration
	config    ud.Config
}

func (n *network) add(options nodeOptions) *node {
	t := n.t
	if options.mtu == 0 {
		options.mtu = ibpath.MTU1024
	}
	if options.qpn == 0 {
		options.qpn = uint32(2*len(n.nodes) + 2)
	}
	node := &node{net: n, options: options, alarm: never}
	config, err := complete(options.config)
	require.NoError(t, err)
	node.worker, err = uct.NewWorker()
	require.NoError(t, err)
	d := driver.NewDomain("ud_sim", uct.Device{Name: "sim"}, simDomain{&domain{config: config}, node})
	node.Interface, err = d.OpenInterface(node.worker, uct.InterfaceConfig{Keepalive: options.keepalive})
	require.NoError(t, err)
	n.nodes = append(n.nodes, node)
	t.Cleanup(func() {
		n.refusal = 0 // time stands still in Close
		require.NoError(t, errors.Join(node.worker.Close(), d.Close()))
	})
	return node
}

func (n *node) now() time.Duration      { return n.net.time }
func (n *node) wakeAt(at time.Duration) { n.alarm = at }

// Uint64 makes every first sequence number lie just before the wrap.
func (n *node) Uint64() uint64 { return n.net.rng.Uint64() | 0xffffff80 }

type simDomain struct {
	*domain
	node *node
}

func (d simDomain) Close() error { return nil }

func (d simDomain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	n := d.node
	open := func(qpn uint32) *simLink {
		l := &simLink{net: n.net, qpn: qpn, extra: n.options.extra, port: ibpath.Address{LID: uint16(n.options.qpn), Pkey: 0xffff, MTU: n.options.mtu}}
		n.net.links[qpn] = l
		return l
	}
	n.link = open(n.options.qpn)
	n.driver = newIface(d.domain, host, config, n.link, newSentry(open(n.options.qpn+1)), n, n)
	return n.driver, nil
}

func (n *node) connect(to *node) *uct.Endpoint {
	ep, err := n.Connect(to.Address(), uct.EndpointConfig{})
	require.NoError(n.net.t, err)
	return ep
}

// collect returns the messages of id 0 as they arrive.
func (n *node) collect() *[]string {
	var got []string
	require.NoError(n.net.t, n.SetHandler(0, func(m uct.Message) { got = append(got, string(m.Data)) }))
	return &got
}

// kill makes the node vanish without a word.
func (n *node) kill() {
	n.stopped = true
	delete(n.net.links, n.options.qpn)
	delete(n.net.links, n.options.qpn+1)
}

package udproto

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
	"github.com/gouct/gouct/uct/internal/wheel"
)

// An iface is the driver of a uct.Interface.
type iface struct {
	link    Link
	host    *driver.InterfaceHost
	holds   int  // while above zero, sessions gather records rather than send them
	lane    lane // of what is being posted
	unrung  bool // the link has packets that no Ring has started
	stalled bool // the link has refused a packet

	// What a panicking handler leaves here, the next Progress finishes.
	arrived [][]byte
	reading *session

	ready      fifo.Queue[*session] // those with something to send
	busy       fifo.Queue[*stream]  // those with remote access to carry on
	busyMayRun bool

	slots     []*session // by token
	freeSlots []int
	directory directory
	endpoints map[uint64]*endpoint
	lastID    uint64
	early     int // packets held for reordering, by all sessions
	pool      pool

	domain    *domain
	address   address
	keepalive time.Duration // negative if off
	sentry    *sentry
	random    rand.Source
	broken    error // why the link is closed
	closeErr  error
	control   [helloSize]byte // where packets other than data are built
	unstall   wheel.Alarm
	alarms    alarms
}

func newIface(d *domain, host *driver.InterfaceHost, config uct.InterfaceConfig, link Link, watch *sentry, clock clock, random rand.Source) *iface {
	i := &iface{
		link: link, host: host, domain: d, sentry: watch, random: random,
		keepalive: min(cmp.Or(config.Keepalive, defaultKeepalive), maxInterval),
		endpoints: map[uint64]*endpoint{}, lastID: random.Uint64() >> 1,
		alarms: alarms{clock: clock, next: never, requested: never},
	}
	i.address.incarnation = random.Uint64()
	i.address.port, i.address.qpn = link.Address()
	_, i.address.sentry = watch.link.Address()
	i.address.maxPacket = i.address.port.MTU.Bytes()
	if wide, ok := link.(Wide); ok {
		i.address.maxPacket = wide.MaxPacket()
	}
	i.pool = pool{mtu: i.address.maxPacket, alarms: &i.alarms, trim: wheel.Alarm{Ring: i.pool.dropUnused}}
	i.unstall.Ring = func() {} // waking is enough
	i.directory.sessions = map[uint64]*session{}
	watch.directory, watch.incarnation, watch.clock = &i.directory, i.address.incarnation, clock
	return i
}

// maxIOV is generous, since the buffers are copied one by one.
const maxIOV = softrma.MaxIOV

func (i *iface) Attributes() uct.Attributes {
	size := i.pool.mtu - bodyAt
	attr := uct.Attributes{
		Am:                 uct.Limits{MaxShort: size, MaxBcopy: size, MaxZcopy: size, MaxIOV: maxIOV},
		MaxAmHeader:        min(size, 128),
		ConnectToInterface: true,
	}
	softrma.Describe(&attr, size)
	if i.keepalive > 0 {
		// A peer may fall silent just after a check has found that it spoke.
		step, jitter := i.probeInterval()
		const late = wheel.Tick + wakeSlack
		attr.PeerTimeout = 2*(i.keepalive+late) + livenessProbes*(step+jitter+late)
	}
	return attr
}

func (i *iface) Address() []byte { return i.address.append(nil) }

func (i *iface) Reachable(peer driver.Peer) error {
	a, err := parseAddress(peer.Interface)
	if err != nil {
		return err
	}
	return i.address.port.Reach(a.port)
}

// matching wraps a link's error in kind, unless it is of that kind.
func matching(kind, err error) error {
	if errors.Is(err, kind) {
		return err
	}
	return fmt.Errorf("%w: %w", kind, err)
}

// wake makes the next Progress ring the due alarms, after it has read the link:
// what waits there may be the answer that an alarm would miss.
func (i *iface) wake() { i.alarms.due = true }

func (i *iface) interrupted() bool { return len(i.arrived) > 0 || i.reading != nil }

func (i *iface) Progress() int {
	if !i.interrupted() && i.broken == nil {
		var err error
		i.arrived, err = i.link.Receive()
		if err != nil {
			i.breakDown(matching(ucs.ErrDevice, err))
			return 1
		}
	}
	if i.alarms.poll() || i.interrupted() || i.ready.Len() > 0 || i.busyMayRun {
		return i.work()
	}
	return 0
}

func (i *iface) work() (events int) {
	i.holds++
	defer i.release()
	if i.reading != nil {
		i.reading.deliver()
		events++
	}
	for len(i.arrived) > 0 {
		packet := i.arrived[0]
		i.arrived = i.arrived[1:]
		i.receive(packet)
		events++
	}
	if i.busyMayRun {
		events += i.serveBusy()
	}
	if i.alarms.due {
		events += i.alarms.expire()
	}
	return events
}

// release ends a hold. The last sends what has gathered, under one doorbell.
func (i *iface) release() {
	i.holds--
	if i.holds > 0 {
		return
	}
	i.stalled = false
	for n := i.ready.Len(); n > 0 && !i.stalled; n-- {
		s := i.ready.Pop()
		s.ready = false
		s.transmit(false)
	}
	i.ring()
}

func (i *iface) ring() {
	if i.unrung {
		i.unrung = false
		i.link.Ring()
	}
}

// send queues a packet on the link, for the next ring.
func (i *iface) send(route Route, qpn uint32, packet []byte) bool {
	return i.took(route.Send(qpn, packet))
}

// took notes whether the link has taken a packet.
func (i *iface) took(taken bool) bool {
	i.unrung = true
	if !taken {
		i.stalled = true
	}
	return taken
}

// receive drops whatever it does not understand, as a network might.
func (i *iface) receive(packet []byte) {
	if !i.dispatch(packet) {
		i.host.CountDrop()
	}
}

// dispatch reports whether the packet was of use.
func (i *iface) dispatch(packet []byte) bool {
	if len(packet) < headerSize || len(packet) > i.pool.mtu {
		return false
	}
	h := headerOf(packet)
	kind := h.kind & kindMask
	if kind == kindHello {
		hello, ok := parseHello(packet)
		if ok {
			i.receiveHello(&hello)
		}
		return ok
	}
	slot := h.token.slot()
	if slot >= len(i.slots) || i.slots[slot] == nil || i.slots[slot].local != h.token {
		return false
	}
	switch s := i.slots[slot]; {
	case kind == kindStatus:
		status, ok := parseStatus(packet)
		if ok {
			s.receiveStatus(status)
		}
		return ok
	case s.remote == 0:
	case kind == kindData:
		return s.receiveData(h, packet)
	case kind == kindAck && len(packet) == ackSize:
		s.receiveAck(h, packet[headerSize:])
		return true
	}
	return false
}

func (i *iface) Arm() bool {
	if i.interrupted() || i.busyMayRun || i.alarms.due {
		return false
	}
	if i.ready.Len() > 0 {
		if !i.stalled {
			return false
		}
		// A full send queue drains in microseconds, or else is stuck for long.
		i.alarms.set(&i.unstall, 0)
	}
	i.alarms.sleep()
	return i.broken != nil || i.link.Arm()
}

// breakDown ends every session and closes the link, which might otherwise keep
// waking the worker.
func (i *iface) breakDown(err error) {
	i.broken, i.arrived = err, nil
	i.directory.close()
	for _, s := range i.slots {
		if s != nil {
			s.fail(err)
		}
	}
	i.ring()
	i.closeErr = i.link.Close()
}

// farewells is how often Close sends the last ack, which nothing can repeat.
const farewells = 3

func (i *iface) Close() error {
	i.directory.close()
	deadline := i.alarms.clock.now() + DrainPatience
	for range farewells {
		for _, s := range i.slots {
			for s != nil && !s.sendStatus(conditionClosed) && i.alarms.clock.now() < deadline {
				i.ring()
				_, _ = i.link.Receive() // which is when some links find room
				runtime.Gosched()
			}
		}
		i.ring()
	}
	if i.broken == nil {
		i.breakDown(ucs.ErrClosed)
	}
	i.alarms.request(never)
	return errors.Join(i.closeErr, i.sentry.close())
}

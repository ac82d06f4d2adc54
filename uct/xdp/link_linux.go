package xdp

import (
	"errors"
	"net/netip"
	"time"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct/internal/hold"
	"github.com/gouct/gouct/uct/internal/udproto"
)

// A link is a udproto.Link: one queue pair number of a device.
type link struct {
	device  *device
	qpn     uint32
	inlets  []*inlet // one a queue; a sentry has none
	inbox   *inbox
	out     *queue
	queued  bool // out has frames of ours to start
	burst   hold.Burst
	holding bool // held may have something
	held    held
	packets [][]byte

	waiter  udproto.Waiter
	watched int // how many of the inlets the waiter watches
	awake   int // Receives that found frames since the last Arm
	failure error
}

const (
	// receiveBurst bounds what one Receive takes from one queue.
	receiveBurst = 32
	// stillAwake is how many bursts show that the worker has stopped sleeping.
	stillAwake = 16
)

func (l *link) Address() (ibpath.Address, uint32) { return l.device.local.Address, l.qpn }

// MaxPacket implements udproto.Wide.
func (l *link) MaxPacket() int { return l.device.maxPacket }

func (l *link) Ring() {
	if l.queued {
		var err error
		l.queued, err = l.out.start()
		if err != nil {
			l.failure = err
		}
		l.burst.Sent()
	}
}

// flush sends what is held, and what the driver could not take at once.
func (l *link) flush() {
	if l.holding {
		l.letGo()
	}
	l.Ring()
}

func (l *link) Receive() ([][]byte, error) {
	if l.holding || l.queued {
		l.flush()
	}
	packets := l.packets[:0]
	for _, in := range l.inlets {
		if in.taken > 0 {
			in.giveBack()
		}
		for range min(in.rx.unread(), receiveBurst) {
			if packet, _, ok := l.device.family.decode(in.take()); ok {
				packets = append(packets, packet)
			}
		}
		if in.queue.zeroCopy {
			in.queue.wakeDriver()
		}
	}
	// For every frame on a watched socket the kernel wakes a thread of the Go
	// runtime, which a spinning worker must not pay for.
	if l.watched > 0 && len(packets) > 0 {
		l.awake++
		if l.awake == stillAwake {
			l.failure = errors.Join(l.failure, l.unwatch())
		}
	}
	if l.inbox.filled.Load() {
		packets = append(packets, l.inbox.take()...)
	}
	if len(packets) > 0 {
		l.packets = packets
		l.burst.End() // an answer is no part of a burst
	}
	return packets, l.failure
}

func (l *link) Arm() bool {
	l.flush()
	l.awake = 0
	for ; l.watched < len(l.inlets); l.watched++ {
		if err := l.waiter.Watch(l.inlets[l.watched].fd); err != nil {
			l.failure = err
			break
		}
	}
	for _, in := range l.inlets {
		if in.taken > 0 {
			in.giveBack() // or the socket would stay readable
		}
		if in.rx.unread() > 0 {
			return false
		}
	}
	return l.failure == nil && !l.inbox.filled.Load()
}

func (l *link) unwatch() (err error) {
	for ; l.watched > 0; l.watched-- {
		err = errors.Join(err, l.waiter.Unwatch(l.inlets[l.watched-1].fd))
	}
	return err
}

func (l *link) Close() error {
	l.flush()
	l.held.Lock()
	l.held.Clear()
	l.held.Unlock()
	for start := time.Now(); (l.queued || !l.out.tx.drained()) && l.failure == nil && time.Since(start) < udproto.DrainPatience; {
		l.Ring()
		time.Sleep(time.Millisecond)
	}
	err := l.unwatch()
	for _, in := range l.inlets {
		in.giveBack()
	}
	l.inbox.release()
	return err
}

func (l *link) Route(to ibpath.Address) (udproto.Route, error) {
	d := l.device
	path, err := d.local.PathTo(to)
	if err != nil {
		return nil, err
	}
	if to.GID == d.local.Address.GID {
		return localRoute{d}, nil
	}
	r := &route{link: l, mtu: path.MTU, to: to.GID.IP(), template: newTemplate(mac(d.HardwareAddr), d.ip, l.qpn, path.Route)}
	if err := r.resolve(); err != nil {
		return nil, err
	}
	return r, nil
}

// A route leads over the wire.
type route struct {
	link     *link
	resolved bool
	mtu      ibpath.MTU
	routed   bool // the next hop is a gateway
	template template
	to       netip.Addr
}

func (r *route) resolve() error {
	d := r.link.device
	hop, err := d.kernel.nextHop(d.netdev, r.to)
	if err != nil {
		return err
	}
	r.routed = hop != r.to
	address, known, err := d.kernel.neighbour(d.netdev, hop)
	if known {
		r.template.setNextHop(address)
		r.resolved = true
	}
	return err
}

// MaxPacket fills the frames of a neighbour. Beyond a gateway there may be a tunnel,
// of which no ICMP message would tell, so RoCE's MTU leaves room for one.
func (r *route) MaxPacket() int {
	if r.routed {
		return r.mtu.Bytes()
	}
	return r.link.MaxPacket()
}

// Send drops packets until the next hop has answered the kernel.
func (r *route) Send(qpn uint32, packet []byte) bool {
	l := r.link
	if !r.resolved {
		r.Refresh()
		if !r.resolved {
			return true
		}
	}
	if l.holding {
		l.letGo()
	}
	l.queued = true
	if l.out.send(&r.template, qpn, packet) {
		return true
	}
	l.Ring()
	l.queued = true
	return l.out.send(&r.template, qpn, packet)
}

// Refresh keeps the old next hop if there is no better. A peer that stays out of
// reach times out.
func (r *route) Refresh() {
	r.link.flush() // the backstop reads the template
	_ = r.resolve()
}

func (r *route) Close() {}

// A localRoute leads to the other links of the same device.
type localRoute struct{ device *device }

func (r localRoute) Send(qpn uint32, packet []byte) bool {
	r.device.deliver(qpn, packet)
	return true
}

func (r localRoute) MaxPacket() int { return r.device.maxPacket }
func (localRoute) Refresh()         {}
func (localRoute) Close()           {}

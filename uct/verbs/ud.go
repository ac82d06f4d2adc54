package verbs

import (
	"errors"
	"slices"
	"time"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/udproto"
	"github.com/gouct/gouct/uct/ud"
)

// UD is ud_verbs: reliable datagrams, which reach any number of peers with one
// queue pair. The zero value is right.
type UD struct {
	Hardware
	ud.Config
}

// Name returns "ud_verbs".
func (UD) Name() string { return "ud_verbs" }

// Capabilities implements uct.Transport.
func (UD) Capabilities() uct.Capabilities {
	return uct.Capabilities{Medium: uct.Fabric}
}

// Open implements uct.Transport.
func (t UD) Open(device string) (*uct.Domain, error) {
	d, err := t.newDomain(device)
	if err != nil {
		return nil, err
	}
	return udproto.NewDomain(t.Name(), d.info, udBackend{d}, t.Config)
}

type udBackend struct{ *domain }

func (b udBackend) OpenLink(role udproto.Role, waiter udproto.Waiter) (udproto.Link, error) {
	l := &udLink{sizes: role.Sizes()}
	if err := l.open(b.domain, waiter); err != nil {
		return nil, errors.Join(err, l.queue.Close())
	}
	return l, nil
}

// A udLink is a udproto.Link on a UD queue pair. A request's ID counts those of its
// queue, itself included.
type udLink struct {
	queue
	qp      *ibv.QP
	sizes   udproto.Sizes
	buffers udproto.Buffers
	mr      *ibv.MR
	failure error

	sent, signaled, done uint64
	unposted             []ibv.SendWR
	sendLists            []ibv.SGE  // by buffer
	closing              []*udRoute // those that sends may still be using

	// Receives up to received have completed, and those up to posted will.
	received, posted uint64
	packets          [][]byte
}

const (
	udInline = 128
	// udSignal is how many sends share a completion, and how many receives are
	// posted together.
	udSignal = 16
)

// open leaves what it has made to queue.Close, even if it fails.
func (l *udLink) open(d *domain, waiter udproto.Waiter) (err error) {
	// A reset may leave as many completions again behind it.
	if err := l.queue.open(d, waiter, 2*(l.sizes.Sends+l.sizes.Receives)); err != nil {
		return err
	}
	l.buffers, err = udproto.MapBuffers(l.sizes)
	if err != nil {
		return err
	}
	l.own(&l.buffers)
	l.mr, err = l.register(l.buffers.All(), ibv.LocalWrite)
	if err != nil {
		return err
	}
	local, err := d.port.Current()
	if err != nil {
		return err
	}
	l.qp, err = d.pd.CreateQP(ibv.QPConfig{
		Type: ibv.UD, Port: local, SendCQ: l.cq, QKey: udproto.QKey,
		Cap: ibv.QPCap{SendWR: l.sizes.Sends, RecvWR: l.sizes.Receives, Inline: udInline},
	})
	if err != nil {
		return err
	}
	l.own(l.qp)
	l.sendLists = make([]ibv.SGE, l.sizes.Sends)
	return l.refill()
}

func (l *udLink) Address() (ibv.PortAddress, uint32) { return l.port.Opened.Address, l.qp.Num() }

// refill posts the spent receive buffers again.
func (l *udLink) refill() error {
	var lists [udSignal]ibv.SGE
	var requests [udSignal]ibv.RecvWR
	for l.posted+udSignal <= l.received+uint64(l.sizes.Receives) {
		for n := range requests {
			l.posted++
			lists[n] = l.mr.SGE(l.buffers.Receive(uint32(l.posted)))
			requests[n] = ibv.RecvWR{ID: receiveBit | l.posted, SGL: lists[n : n+1]}
		}
		if _, err := l.qp.PostRecv(requests[:]...); err != nil {
			return err
		}
	}
	return nil
}

func (l *udLink) Ring() {
	if len(l.unposted) > 0 {
		_, err := l.qp.PostSend(l.unposted...)
		l.unposted = l.unposted[:0]
		l.fail(err)
	}
}

func (l *udLink) fail(err error) {
	if l.failure == nil {
		l.failure = err
	}
}

func (l *udLink) Receive() ([][]byte, error) {
	if l.posted+udSignal <= l.received+uint64(l.sizes.Receives) {
		l.fail(l.refill())
	}
	completions, err := l.poll()
	l.fail(err)
	l.packets = l.packets[:0]
	for n := range completions {
		wc := &completions[n]
		id, last := wc.ID&^receiveBit, &l.done
		if wc.ID&receiveBit != 0 {
			last = &l.received
		}
		switch {
		case id <= *last: // from before a reset
		case wc.Status != ibv.StatusSuccess:
			l.fail(l.reset())
		case last == &l.received:
			l.packets = append(l.packets, l.buffers.Packet(uint32(id), wc.Len))
			fallthrough
		default:
			*last = id
		}
	}
	if len(l.closing) > 0 {
		l.retire()
	}
	return l.packets, l.failure
}

// reset revives the queue pair, at the cost of its packets in flight. A send to
// one peer that has lost its route stops it, and must not fail the others. The
// next Receive posts the buffers, since this one's packets are still in them.
func (l *udLink) reset() error {
	l.unposted, l.signaled, l.done, l.received = l.unposted[:0], l.sent, l.sent, l.posted
	return l.qp.Reset()
}

func (l *udLink) Arm() bool {
	l.fail(l.refill())
	return l.failure == nil && l.queue.Arm()
}

func (l *udLink) Close() error {
	for start := time.Now(); len(l.closing) > 0 && l.failure == nil && time.Since(start) < udproto.DrainPatience; {
		_, _ = l.Receive() // for the send completions
		time.Sleep(10 * time.Microsecond)
	}
	err := l.queue.Close()
	for _, r := range l.closing {
		err = errors.Join(err, r.handle.Close())
	}
	return err
}

// A udRoute is an address handle.
type udRoute struct {
	link   *udLink
	handle *ibv.AH
	last   uint64 // the last send on it
	qpn    uint32 // of that send
	to     ibv.PortAddress
	source uint8 // the GID index of handle
}

func (l *udLink) Route(to ibv.PortAddress) (udproto.Route, error) { return l.newRoute(to) }

func (l *udLink) newRoute(to ibv.PortAddress) (*udRoute, error) {
	path, err := l.port.PathTo(to)
	if err != nil {
		return nil, err
	}
	handle, err := l.pd.CreateAH(path)
	if err != nil {
		return nil, err
	}
	return &udRoute{link: l, handle: handle, to: to, source: path.SGIDIndex}, nil
}

func (r *udRoute) Send(qpn uint32, packet []byte) bool {
	return r.send(qpn, packet, r.link.sent+1-r.link.signaled == udSignal)
}

func (r *udRoute) send(qpn uint32, packet []byte, signal bool) bool {
	l := r.link
	if l.sent-l.done == uint64(l.sizes.Sends) {
		return false
	}
	l.sent++
	r.last, r.qpn = l.sent, qpn
	buffer := l.buffers.Send(uint32(l.sent))
	buffer = buffer[:copy(buffer, packet)]
	request := ibv.SendWR{ID: l.sent, Op: ibv.OpSend, To: ibv.Dest{AH: r.handle, QPN: qpn, QKey: udproto.QKey}}
	if len(buffer) <= udInline {
		request.Inline = buffer
	} else {
		request.SGL = l.sendLists[l.sent%uint64(l.sizes.Sends):][:1]
		request.SGL[0] = l.mr.SGE(buffer)
	}
	if signal {
		request.Flags, l.signaled = ibv.Signaled, l.sent
	}
	l.unposted = append(l.unposted, request)
	return true
}

// Refresh finds the next hop again only if our own GID has moved, since that may
// block for a second.
func (r *udRoute) Refresh() {
	if path, err := r.link.port.PathTo(r.to); err != nil || path.SGIDIndex == r.source {
		return
	}
	if fresh, err := r.link.newRoute(r.to); err == nil { // else the next Refresh tries again
		*r, *fresh = *fresh, *r
		fresh.Close()
	}
}

func (r *udRoute) Close() {
	r.link.closing = append(r.link.closing, r)
	r.link.retire()
}

// retire closes the handles that no send uses. Where no completion is due to
// show that, it brings one about with a packet too short to mean anything.
func (l *udLink) retire() {
	l.closing = slices.DeleteFunc(l.closing, func(r *udRoute) bool {
		if r.last > l.signaled {
			r.send(r.qpn, []byte{0}, true)
		}
		if r.last <= l.done {
			l.fail(r.handle.Close())
		}
		return r.last <= l.done
	})
	l.Ring()
}

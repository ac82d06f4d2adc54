package ucx

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/gouct/gouct/internal/netio/deadline"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A client and a server introduce themselves on the listener's socket, which after
// that only shows when one of them leaves. They open a lane between two ports of the
// tcp transport, and exchange wireup messages on it, which may replace it and add more.

// A Listener accepts UCX clients, as a ucp_listener_h does.
type Listener struct {
	listener net.Listener
	accepted chan *Conn
	ctx      context.Context
	stop     context.CancelFunc
}

// Listen listens at a TCP address, such as ":13337". Each client also connects to,
// or from, another port of the worker's on the same IP address.
func (w *Worker) Listen(address string) (*Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	l := &Listener{listener: listener, accepted: make(chan *Conn)}
	l.ctx, l.stop = context.WithCancel(w.ctx)
	if !w.spawn(func() { w.acceptAll(l.ctx, listener, func(s net.Conn) error { return l.serve(w, s) }) }) {
		return nil, errors.Join(ErrClosed, l.Close())
	}
	return l, nil
}

// AcceptConn returns the next client's connection.
func (l *Listener) AcceptConn(ctx context.Context) (*Conn, error) {
	select {
	case c := <-l.accepted:
		return c, nil
	case <-l.ctx.Done():
		return nil, ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Accept is AcceptConn for net.Listener.
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn(context.Background())
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Addr returns the address that clients dial.
func (l *Listener) Addr() net.Addr { return l.listener.Addr() }

// Close stops listening. Connections that were accepted go on.
func (l *Listener) Close() error {
	l.stop()
	if err := l.listener.Close(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// serve lasts as long as the client's socket.
func (l *Listener) serve(w *Worker, socket net.Conn) error {
	c, p, err := w.newControlled(socket)
	if err != nil {
		return err
	}
	if err := c.connect(l.ctx, func(ctx context.Context) error { return c.meetClient(ctx, p) }); err != nil {
		return err
	}
	w.running.Go(func() {
		select {
		case l.accepted <- c:
		case <-l.ctx.Done():
			c.abort(ErrClosed)
		}
	})
	c.watchControl()
	return nil
}

// Dial connects to a UCX listener at a TCP address, such as "server:13337".
func (w *Worker) Dial(ctx context.Context, address string) (*Conn, error) {
	socket, err := (&net.Dialer{Timeout: w.config.ConnectTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c, p, err := w.newControlled(socket)
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	if err := c.connect(ctx, func(ctx context.Context) error { return c.meetServer(ctx, p) }); err != nil {
		return nil, fmt.Errorf("dialing %s: %w", address, err)
	}
	if !w.spawn(c.watchControl) {
		return nil, ErrClosed
	}
	return c, nil
}

// newControlled returns a connection over a listener's socket, and the port for its lanes.
func (w *Worker) newControlled(socket net.Conn) (*Conn, *port, error) {
	p, err := w.portAt(addrPort(socket.LocalAddr()).Addr())
	if err != nil {
		return nil, nil, err
	}
	w.mu.Lock()
	c, err := w.newConn()
	if err == nil {
		c.control, c.laneKey, c.lanes = socket.(*net.TCPConn), secret(), make(chan *link, 1+maxTCPLanes)
		w.laneKeys[c.laneKey] = c
	}
	w.mu.Unlock()
	if err != nil {
		return nil, nil, err
	}
	c.own(func() { _ = socket.Close() })
	return c, p, nil
}

// maxTCPLanes bounds the lanes of one connection. Lane 0 is the listener's socket.
const maxTCPLanes = 4

func (c *Conn) laneArrived(l *link) {
	select {
	case c.lanes <- l:
		c.ownLink(l)
	default:
		l.fail(wire.Malformed("too many lanes"))
	}
}

// A tcpLane is the peer's end of a lane.
type tcpLane struct {
	number  uint8
	address netip.AddrPort
	key     uint64
}

// tcpLanes lists the endpoints in a peer's address.
func (c *Conn) tcpLanes(peer wire.Address) (lanes []tcpLane, err error) {
	for d, i := range peer.On(wire.TCP) {
		ip := addrPort(c.control.RemoteAddr()).Addr()
		if len(d.Address) > 0 && len(i.Endpoints) > 0 {
			device, err := wire.ParseTCPDevice(d.Address)
			if err != nil {
				return nil, err
			}
			if device.IP.IsLoopback() != ip.IsLoopback() {
				return nil, wire.Malformed("a peer at %v has a lane at %v", ip, device.IP)
			}
			ip = device.IP
		}
		for _, e := range i.Endpoints {
			port, key, err := wire.ParseTCPEndpoint(e.Address)
			if err != nil {
				return nil, err
			}
			lanes = append(lanes, tcpLane{e.Lane, netip.AddrPortFrom(ip, port), key})
		}
	}
	switch {
	case len(lanes) == 0:
		return nil, errNoTCP
	case len(lanes) > maxTCPLanes:
		return nil, wire.Malformed("%d tcp lanes, where %d is the most; lower the peer's UCX_MAX_RNDV_RAILS", len(lanes), maxTCPLanes)
	}
	return lanes, nil
}

// laneDevice offers our end of some lanes. All have one key, so that a peer may keep
// the first lane or replace it, as it likes.
func (c *Conn) laneDevice(p *port, lanes []tcpLane) wire.Device {
	var endpoints []wire.Endpoint
	for _, lane := range lanes {
		endpoints = append(endpoints, wire.Endpoint{Lane: lane.number, Address: wire.TCPEndpoint(p.address.Port(), c.laneKey)})
	}
	return p.device(endpoints...)
}

// join opens a lane. The end with the lower address dials.
func (c *Conn) join(ctx context.Context, p *port, lane tcpLane) (*link, error) {
	if p.address.Compare(lane.address) < 0 {
		l, err := p.dial(ctx, lane.address, wire.Greeting{ToEndpoint: true, ID: lane.key})
		if err == nil {
			c.ownLink(l)
		}
		return l, err
	}
	select {
	case l := <-c.lanes:
		return l, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// rejoin opens the lanes that wireup has added to the first, and adopts one that stays.
func (c *Conn) rejoin(ctx context.Context, p *port, first tcpLane, firstLink *link, lanes []tcpLane, peer wire.Address) error {
	var chosen *link
	for _, lane := range lanes {
		// An endpoint that has dialed shows the key that it dialed as its own.
		if lane.address == first.address && (lane.key == first.key || lane.key == c.laneKey) {
			chosen = firstLink
			continue
		}
		l, err := c.join(ctx, p, lane)
		if err != nil {
			return err
		}
		if chosen == nil {
			chosen = l
		}
	}
	w := c.worker
	w.mu.Lock()
	delete(w.laneKeys, c.laneKey)
	w.mu.Unlock()
	return c.adopt(chosen, peer)
}

func (c *Conn) introduce(p *port, lanes []tcpLane, final bool) error {
	device := c.laneDevice(p, lanes)
	device.Address = nil // the socket shows it
	i := wire.Introduction{From: c.id, Mode: c.mode, Address: wire.Address{Devices: []wire.Device{device}}, Final: final}
	return wire.WriteControl(c.control, wire.StatusOK, i.Bytes())
}

func (c *Conn) readControl(ctx context.Context) ([]byte, error) {
	defer deadline.OnCancel(ctx, c.control.SetReadDeadline)()
	status, data, err := wire.ReadControl(c.control)
	switch {
	case errors.Is(err, ucs.ErrProtocol):
		return nil, err
	case err != nil:
		return nil, peerFailed(err)
	case status != wire.StatusOK:
		return nil, fmt.Errorf("%w: the server rejected us; if its program did not mean to, see that it has tcp in UCX_TLS, "+
			"this network interface in UCX_NET_DEVICES, and UCX_CM_USE_ALL_DEVICES=y", ucs.ErrUnreachable)
	}
	return data, nil
}

// readIntroduction returns the peer's introduction, and its end of the first lane.
func (c *Conn) readIntroduction(ctx context.Context) (i wire.Introduction, first tcpLane, err error) {
	data, err := c.readControl(ctx)
	if err != nil {
		return i, first, err
	}
	if i, err = wire.ParseIntroduction(data); err != nil {
		return i, first, err
	}
	lanes, err := c.tcpLanes(i.Address)
	if err != nil {
		return i, first, err
	}
	c.peerID = i.From
	return i, lanes[0], nil
}

func (c *Conn) meetServer(ctx context.Context, p *port) error {
	ours := make([]tcpLane, maxTCPLanes) // the server uses as many as it likes
	for n := range ours {
		ours[n].number = uint8(n + 1)
	}
	if err := c.introduce(p, ours[:1], false); err != nil {
		return peerFailed(err)
	}
	_, first, err := c.readIntroduction(ctx)
	if err != nil {
		return err
	}
	if err := wire.WriteControl(c.control, wire.StatusOK, nil); err != nil {
		return peerFailed(err)
	}
	defer c.noticeHangUp()()
	firstLink, err := c.join(ctx, p, first)
	if err != nil {
		return err
	}
	invitation, err := c.next(ctx, wire.PreRequest)
	if err != nil {
		return err
	}
	if invitation.Mode != c.mode {
		return errModes
	}
	offered, cards, err := c.offerRails(invitation.Address, 1+maxTCPLanes)
	if err != nil {
		return err
	}
	c.sendWireup(firstLink, wire.Request, append([]wire.Device{c.laneDevice(p, ours)}, cards...))
	reply, err := c.next(ctx, wire.Reply, wire.ReplyAndAsk)
	if err != nil {
		return err
	}
	lanes, err := c.tcpLanes(reply.Address)
	if err != nil {
		return err
	}
	if err := c.rejoin(ctx, p, first, firstLink, lanes, reply.Address); err != nil {
		return err
	}
	return c.conclude(reply, reply.Address, offered)
}

func (c *Conn) meetClient(ctx context.Context, p *port) error {
	client, first, err := c.readIntroduction(ctx)
	if err != nil {
		return errors.Join(err, wire.WriteControl(c.control, wire.StatusRejected, nil))
	}
	c.mode = client.Mode
	if err := c.introduce(p, []tcpLane{first}, client.Final); err != nil {
		return peerFailed(err)
	}
	if _, err := c.readControl(ctx); err != nil {
		return err
	}
	stopNoticing := c.noticeHangUp()
	defer stopNoticing()
	firstLink, err := c.join(ctx, p, first)
	if err != nil {
		return err
	}
	if client.Final {
		defer c.becomeReady()
		return c.rejoin(ctx, p, first, firstLink, []tcpLane{first}, client.Address)
	}
	// The request will not say which card each lane was chosen for, so there is one.
	cards := c.worker.cardNear(p.address.Addr())
	invitation := []wire.Device{p.device()}
	for _, card := range cards {
		invitation = append(invitation, card.device(card.port.Address, rcTransports...))
	}
	c.sendWireup(firstLink, wire.PreRequest, invitation)
	request, err := c.next(ctx, wire.Request)
	if err != nil {
		return err
	}
	lanes, err := c.tcpLanes(request.Address)
	if err != nil {
		return err
	}
	devices, err := c.answerRails(request.Address, cards)
	if err != nil {
		return err
	}
	stopNoticing() // with our reply the client may send, and leave in good order
	c.sendWireup(firstLink, wire.Reply, append(devices, c.laneDevice(p, lanes)))
	if err := c.rejoin(ctx, p, first, firstLink, lanes, request.Address); err != nil {
		return err
	}
	c.becomeReady()
	if len(c.rails) > 0 {
		_, err = c.next(ctx, wire.Ack)
	}
	return err
}

// noticeHangUp ends the connection if the peer leaves before stop is called.
func (c *Conn) noticeHangUp() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if _, err := c.readControl(ctx); ctx.Err() == nil {
			c.end(fmt.Errorf("the peer gave up connecting; its UCX log says why: %w", errors.Join(err, ucs.ErrUnreachable)))
		}
	}()
	return func() {
		cancel()
		<-stopped
	}
}

// watchControl waits for the peer to leave, and then for the connection's release.
func (c *Conn) watchControl() {
	released := make(chan struct{})
	c.own(func() { close(released) })
	_, _ = io.Copy(io.Discard, io.LimitReader(c.control, 1))
	// A peer that closes in good order keeps its lanes until we hang up as well, and
	// so answers a flush. Otherwise the lane's own end is the connection's.
	if c.link.flush(c.worker.ctx, c) == nil {
		c.end(ErrPeerClosed)
	}
	if errors.Is(c.Err(), ErrPeerClosed) { // if Close came first, it hangs up after its own flush
		c.hangUp()
	}
	<-released
}

func (c *Conn) hangUp() {
	_ = c.control.CloseWrite() // it fails only if the peer has gone
	c.linger(time.Second)
}

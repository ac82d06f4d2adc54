package ucx

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A pairing names a connection that is made by worker address. The n-th endpoint
// that each of two workers creates to the other belongs to the n-th pair.
type pairing struct {
	peer     uint64
	sequence uint16
}

// A wireup is a wireup message, with the link that brought it.
type wireup struct {
	wire.WireupMessage
	link *link
}

// Connect connects to the UCX worker with the given address, which the peer gets from
// ucp_worker_query. The peer must be calling ucp_worker_progress, but need not create an
// endpoint of its own. If it does, its n-th endpoint to this worker is paired with this
// worker's n-th connection to it.
func (w *Worker) Connect(ctx context.Context, address []byte) (*Conn, error) {
	peer, err := wire.ParseAddress(address, wire.WithUUID)
	if err != nil {
		return nil, fmt.Errorf("%w: not a UCX worker address, or one made with UCX_UNIFIED_MODE=y, which must be n: %s", ucs.ErrInvalid, err.Error())
	}
	if peer.UUID == w.uuid {
		return nil, fmt.Errorf("%w: the address is this worker's own", ucs.ErrInvalid)
	}
	routes, err := w.routesTo(peer)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	key := pairing{peer.UUID, w.sequences[peer.UUID]}
	c, asked := w.pairs[key]
	if !asked {
		c, err = w.newPair(key)
	}
	w.sequences[peer.UUID]++
	w.mu.Unlock()
	switch {
	case err != nil:
		return nil, err
	case asked:
		err = c.awaitConnected(ctx)
	default:
		err = c.connect(ctx, func(ctx context.Context) error { return c.initiate(ctx, peer, routes) })
	}
	if err != nil {
		// A retry is to pair with the same endpoint of the peer's.
		w.mu.Lock()
		if w.sequences[peer.UUID] == key.sequence+1 {
			w.sequences[peer.UUID]--
		}
		w.mu.Unlock()
		return nil, err
	}
	return c, nil
}

func (w *Worker) newPair(key pairing) (*Conn, error) {
	c, err := w.newConn()
	if err == nil {
		c.pairing, w.pairs[key] = &key, c
	}
	return c, err
}

// connect runs a connection's set-up, within the time allowed.
func (c *Conn) connect(ctx context.Context, setUp func(context.Context) error) error {
	timeout := c.worker.config.ConnectTimeout
	ctx, cancel := context.WithTimeoutCause(ctx, timeout,
		fmt.Errorf("%w: no answer in %v; a UCX peer answers only while it calls ucp_worker_progress: %w", ucs.ErrUnreachable, timeout, context.DeadlineExceeded))
	defer cancel()
	defer context.AfterFunc(c.ended, cancel)()
	err := setUp(ctx)
	if err == nil {
		close(c.connected)
		return nil
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	c.abort(err)
	return c.Err()
}

func (c *Conn) awaitConnected(ctx context.Context) error {
	select {
	case <-c.connected:
		return nil
	case <-c.Done():
		return c.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (l *link) onWireup(payload []byte) error {
	w := l.worker
	message, err := wire.ParseWireup(bytes.Clone(payload))
	if err != nil {
		return err
	}
	m, key := wireup{message, l}, pairing{message.Address.UUID, message.Sequence}
	w.mu.Lock()
	defer w.mu.Unlock()
	c := w.conns[m.To]
	if m.To == 0 && m.Step == wire.Request {
		c = w.pairs[key]
		if c == nil {
			return w.acceptPair(key, m)
		}
	}
	switch {
	case c == nil && m.Step == wire.Reply:
		return fmt.Errorf("%w: the peer answered a Connect that had given up", ErrClosed)
	case c == nil || m.Step == wire.Check: // the socket shows whether we are there
	case m.Step == wire.Removed:
		go c.abort(ErrPeerClosed)
	default:
		select {
		case c.wireups <- m:
		default:
			return wire.Malformed("wireup messages out of turn")
		}
	}
	return nil
}

// acceptPair answers a peer that has created an endpoint before we have. The
// connection serves that peer at once, and waits for the Connect of its number.
func (w *Worker) acceptPair(key pairing, m wireup) error {
	if m.link.conn.Load() != nil {
		return wire.Malformed("two endpoints on one socket")
	}
	c, err := w.newPair(key)
	if err != nil {
		return err
	}
	m.link.conn.Store(c)
	c.mode = m.Mode
	w.running.Go(func() {
		c.ownLink(m.link)
		if err := c.connect(w.ctx, func(ctx context.Context) error { return c.respond(ctx, m) }); err != nil && w.ctx.Err() == nil {
			w.logRefusal(m.link.remote, err)
		}
	})
	return nil
}

// next returns the peer's next wireup message, which must be one of some steps.
func (c *Conn) next(ctx context.Context, steps ...wire.Step) (wireup, error) {
	select {
	case m := <-c.wireups:
		for _, step := range steps {
			if m.Step == step {
				return m, nil
			}
		}
		return m, wire.Malformed("a wireup message of type %d out of turn", m.Step)
	case <-ctx.Done():
		return wireup{}, context.Cause(ctx)
	}
}

func (c *Conn) sendWireup(l *link, step wire.Step, devices []wire.Device) {
	m := wire.WireupMessage{Step: step, Mode: c.mode, From: c.id, To: c.peerID, Address: wire.Address{UUID: c.worker.uuid, Devices: devices}}
	if c.pairing != nil {
		m.Sequence = c.pairing.sequence
	}
	l.postBytes(m.Append(nil))
}

// request offers the peer all our devices, and queue pairs on those that reach its own.
func (c *Conn) request(l *link, peer wire.Address) (offered []*rail, err error) {
	devices, err := c.worker.tcpDevices()
	if err != nil {
		return nil, err
	}
	offered, cards, err := c.offerRails(peer, 0)
	if err == nil {
		c.sendWireup(l, wire.Request, append(devices, cards...))
	}
	return offered, err
}

var errModes = fmt.Errorf("%w: the peer's endpoint has another error handling mode; "+
	"set Config.PeerErrorMode if, and only if, it uses UCP_ERR_HANDLING_MODE_PEER", ucs.ErrInvalid)

// initiate sends the request. UCX answers on a socket of its own, which then carries
// both directions, so the one that we dial is soon closed.
func (c *Conn) initiate(ctx context.Context, peer wire.Address, routes []route) error {
	first, err := c.worker.dialAny(ctx, routes)
	if err != nil {
		return err
	}
	defer func() {
		if c.link != first {
			first.fail(ErrClosed)
		}
	}()
	if len(c.wireups) > 0 { // the peer has asked meanwhile
		m, err := c.next(ctx, wire.Request)
		if err != nil {
			return err
		}
		c.mode = m.Mode
		return c.respond(ctx, m)
	}
	offered, err := c.request(first, peer)
	if err != nil {
		return err
	}
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() { stop(noticeSilence(waiting, first)) }()
	for {
		m, err := c.next(waiting, wire.Request, wire.Reply, wire.ReplyAndAsk)
		switch {
		case err != nil:
			return err
		case m.Address.UUID != peer.UUID:
			m.link.fail(ErrClosed)
			return fmt.Errorf("%w: another worker now has the port at %v", ucs.ErrStale, first.remote)
		case m.Mode != c.mode:
			return errModes
		case m.Step != wire.Request:
			return c.conclude(m, peer, offered)
		case c.worker.outranks(m):
			continue
		}
		// Our request must be seen, and ignored, before our reply is.
		if err := first.flush(ctx, nil); err != nil {
			return err
		}
		closeRails(offered)
		return c.respond(ctx, m)
	}
}

// outranks reports whether our request stands against the peer's, when both ask at
// once. That of the lower uuid does.
func (w *Worker) outranks(m wireup) bool { return w.uuid < m.Address.UUID }

// newUUID returns one that outranks all but one in two million of UCX's.
func newUUID() uint64 { return secret() >> 20 }

// noticeSilence returns once a peer has gone on making progress for a while without
// answering. UCX sends nothing when it refuses a request.
func noticeSilence(ctx context.Context, l *link) error {
	const probes, interval = 30, 100 * time.Millisecond
	for range probes {
		select {
		case <-time.After(interval):
		case <-ctx.Done():
			return ctx.Err()
		}
		if err := l.flush(ctx, nil); err != nil {
			return err
		}
	}
	return fmt.Errorf("%w: the peer has read our request and not answered; either it cannot reach Config.Interfaces, "+
		"or Config.PeerErrorMode differs from its endpoint's error handling mode", ucs.ErrUnreachable)
}

// respond answers a request.
func (c *Conn) respond(ctx context.Context, m wireup) error {
	if err := c.adopt(m.link, m.Address); err != nil {
		return err
	}
	if len(c.worker.cards) > 1 && wantsRails(m.Address) && c.worker.outranks(m) {
		// A request does not say which of our cards each lane was chosen for, yet the
		// peer will use that card's keys on it. A reply does, so we ask in turn, as
		// if at the same time. Naming the peer's endpoint in that request would leave it
		// among those that await a pair, where UCX cannot flush it.
		offered, err := c.request(c.link, m.Address)
		if err != nil {
			return err
		}
		reply, err := c.next(ctx, wire.Reply, wire.ReplyAndAsk)
		if err != nil {
			return err
		}
		return c.conclude(reply, m.Address, offered)
	}
	c.peerID = m.From
	devices, err := c.answerRails(m.Address, c.worker.cards)
	if err != nil {
		return err
	}
	c.sendWireup(c.link, wire.Reply, append(devices, c.link.port.device()))
	c.becomeReady()
	if len(c.rails) > 0 {
		_, err = c.next(ctx, wire.Ack)
	}
	return err
}

// conclude acts on the reply to our request.
func (c *Conn) conclude(m wireup, peer wire.Address, offered []*rail) error {
	c.peerID = m.From
	if c.link == nil {
		if err := c.adopt(m.link, peer); err != nil {
			return err
		}
	}
	if err := c.keepRails(offered, m.Address); err != nil {
		return err
	}
	if len(c.rails) > 0 || m.Step == wire.ReplyAndAsk || c.control != nil {
		c.sendWireup(c.link, wire.Ack, nil)
	}
	c.becomeReady()
	return nil
}

// adopt makes l the link that the connection sends on, and ends with.
func (c *Conn) adopt(l *link, peer wire.Address) error {
	if !l.conn.CompareAndSwap(nil, c) && l.conn.Load() != c {
		return wire.Malformed("two endpoints on one socket")
	}
	c.link = l
	c.ownLink(l)
	for _, i := range peer.On(wire.TCP) {
		if 0 < i.MaxFrame && i.MaxFrame < 4*wire.MaxFields {
			return errors.New("the peer's frames are too short: raise its UCX_TCP_RX_SEG_SIZE")
		} else if i.MaxFrame > 0 {
			l.maxFrame.Store(int64(min(i.MaxFrame, longFrame)))
		}
	}
	if l.greeting != nil {
		l.postBytes(l.greeting.Append(nil, l.port.address)) // UCX then expects us to send on its socket
	}
	return l.err()
}

func (c *Conn) becomeReady() {
	c.ready.Store(true)
	c.worker.retry(errEarly)
}

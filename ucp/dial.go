package ucp

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/gouct/gouct/internal/netio/accept"
	"github.com/gouct/gouct/internal/netio/unpaced"
	"github.com/gouct/gouct/ucp/internal/ring"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Dialer makes connections that share their settings and RDMA devices. The zero value is
// ready. It needs no closing: soon after its last connection has ended, it holds nothing.
type Dialer struct {
	// Config must not change after the first Dial.
	Config Config
	// DialSocket, if set, opens the TCP connection over which a Conn is set up, and which
	// carries its data if nothing faster is available. Use it for proxies and socket
	// options.
	DialSocket func(ctx context.Context, network, address string) (net.Conn, error)

	node lazyNode
}

var defaultDialer Dialer

// Dial connects to the Listener at a host and port, with the default settings.
func Dial(ctx context.Context, address string) (*Conn, error) {
	return defaultDialer.Dial(ctx, address)
}

// Dial connects to the Listener at a host and port, over the first transport that both can
// use. ctx bounds only the connecting.
func (d *Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	c, err := d.dial(ctx, strings.TrimSpace(address))
	if err != nil {
		return nil, fmt.Errorf("ucp: dial %s: %w", address, err)
	}
	return c, nil
}

// DialContext is Dial in the shape that http.Transport takes. It ignores network.
func (d *Dialer) DialContext(ctx context.Context, _, address string) (net.Conn, error) {
	c, err := d.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Totals sums up all connections that the Dialer has made, or has failed to make.
func (d *Dialer) Totals() Totals { return d.node.totals() }

func (d *Dialer) dial(ctx context.Context, address string) (*Conn, error) {
	n, err := d.node.get(&d.Config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := n.connectContext(ctx)
	defer cancel()
	var c *Conn
	err = accept.Redial(func() error {
		socket, err := d.dialSocket(ctx, address)
		if err == nil {
			c, err = n.connect(ctx, socket, address)
		}
		return err
	})
	n.ledger.fail(Connecting, err)
	return c, err
}

func (d *Dialer) dialSocket(ctx context.Context, address string) (net.Conn, error) {
	if d.DialSocket != nil {
		return d.DialSocket(ctx, "tcp", address)
	}
	return unpaced.Dial(ctx, address)
}

// connect runs the dialer's side of a handshake on conn, which it takes over.
func (n *node) connect(ctx context.Context, conn net.Conn, address string) (*Conn, error) {
	h := n.newDialing(ctx, conn, address)
	defer h.close()
	if err := h.introduce(wire.Introduction{}); err != nil {
		return nil, err
	}
	transport, err := h.follow()
	if err != nil {
		return nil, err
	}
	c := newConn()
	h.start(c, transport)
	h.logConnected()
	return c, nil
}

// dialing is the dialer's side of a handshake.
type dialing struct {
	*handshake
	address string
	rings   map[string]*ring.Dial
	trying  string // the transport of the chosen link
}

func (n *node) newDialing(ctx context.Context, conn net.Conn, address string) *dialing {
	return &dialing{handshake: n.newHandshake(ctx, conn), address: address}
}

func (h *dialing) close() {
	h.handshake.close()
	for _, attempt := range h.rings {
		attempt.Close()
	}
}

// introduce says who the dialer is and what it has, and reads the listener's greeting.
func (h *dialing) introduce(intro wire.Introduction) error {
	config := h.node.config.TLS
	h.unsent = wire.Greeting(config != nil)
	if config == nil {
		h.queueHello(intro)
		return h.greet()
	}
	if err := h.greet(); err != nil {
		return err
	}
	if config.ServerName == "" {
		config = config.Clone()
		config.ServerName, _, _ = net.SplitHostPort(h.address) // crypto/tls refuses an empty one
	}
	if err := h.encrypt(tls.Client, config); err != nil {
		return err
	}
	h.queueHello(intro)
	return nil
}

func (h *dialing) greet() error {
	if err := h.flush(); err != nil {
		return err
	}
	usesTLS, err := wire.ReadGreeting(h.io)
	switch {
	case err == nil:
		return h.checkTLS(usesTLS)
	case errors.Is(err, ucs.ErrProtocol) || h.io.Context.Err() != nil:
		return err
	}
	// A listener of version 1 has no way to say so.
	return fmt.Errorf("%w, as a listener does that speaks version 1 of ucp's protocol: this program speaks version %d", h.explain(err), wire.Version)
}

func (h *dialing) queueHello(intro wire.Introduction) {
	transports := h.node.config.Transports
	if i := slices.IndexFunc(transports, func(t uct.Transport) bool { return t.Capabilities().Medium == uct.Sockets }); i >= 0 {
		transports = transports[:i+1]
	}
	intro.Transports = uint8(len(transports))
	h.queue(wire.Note{Kind: wire.Hello, Body: intro.Append(h.settings().Append(nil))})
	for _, t := range transports {
		note := wire.Note{Kind: wire.Transport, Name: t.Name()}
		if err := h.node.forbids(t); err != nil {
			note.Failure = err.Error()
		} else if rings := h.node.rings[t.Name()]; rings != nil {
			if h.rings == nil {
				h.rings = map[string]*ring.Dial{}
			}
			h.rings[t.Name()] = rings.Dial(h.address)
			note.Body = h.rings[t.Name()].Hint()
		}
		h.queue(note)
	}
}

// follow takes part in the listener's rounds, and returns the transport that it welcomes.
func (h *dialing) follow() (string, error) {
	for {
		n, err := h.receive()
		if err != nil && len(h.info.path.Rejected) > 0 && errors.As(err, new(peerError)) {
			err = fmt.Errorf("%w (%w)", err, rejections(h.info.path.Rejected))
		}
		if err != nil {
			return "", err
		}
		t := h.node.config.transport(n.Name)
		rejected := slices.ContainsFunc(h.info.path.Rejected, func(r Rejection) bool { return r.Transport == n.Name })
		switch {
		case t == nil || n.Kind != wire.Step && (n.Kind != wire.Welcome || rejected):
			return "", wire.Violation("a note out of turn")
		case rejected: // it crossed this side's saying so
		case h.node.forbids(t) != nil:
			h.reject(n.Name, h.node.forbids(t), false)
		case n.Kind == wire.Welcome:
			return n.Name, h.welcomed(t, n)
		case n.Failure != "":
			h.reject(n.Name, peerError(n.Failure), false)
		default:
			if err := h.try(t, n); err != nil {
				return "", err
			}
		}
	}
}

func (h *dialing) try(t uct.Transport, first wire.Note) error {
	h.dropChosen()
	h.trying = t.Name()
	r := &round{handshake: h.handshake, transport: t.Name(), heard: &first}
	if attempt := h.rings[t.Name()]; attempt != nil {
		l, err := attempt.Connect(r)
		conclude(r, l, err)
	} else if medium := t.Capabilities().Medium; medium == uct.Fabric || medium == uct.InProcess {
		r.tryFabric(t, false)
	} else {
		return wire.Violation("a note out of turn")
	}
	return r.fatal
}

func (h *dialing) welcomed(t uct.Transport, welcome wire.Note) error {
	if _, err := h.readSettings(welcome.Body); err != nil {
		return err
	}
	if h.trying != t.Name() {
		h.dropChosen()
	}
	switch attempt := h.rings[t.Name()]; {
	case h.chosen != nil:
	case t.Capabilities().Medium == uct.Sockets:
		h.chosen = h.socket
	case attempt == nil:
		return wire.Violation("a welcome on a transport that was not tried")
	default:
		l, err := attempt.Reuse()
		if err != nil {
			return err
		}
		h.chosen = l
	}
	return nil
}

package ucp

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/gouct/gouct/internal/netio/accept"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A door is the port of a Listener or Mesh.
type door struct {
	allocator
	node   *node
	socket net.Listener
	ctx    context.Context // ends with shut, or when the socket is closed by somebody else
	cancel context.CancelCauseFunc
	tasks  sync.WaitGroup
}

// An arrival is the listener's side of a handshake.
type arrival struct {
	*handshake
	intro      wire.Introduction
	transports []wire.Note // the dialer's
}

// open takes over socket.
func (d *door) open(n *node, socket net.Listener) {
	d.node, d.socket = n, socket
	d.ctx, d.cancel = context.WithCancelCause(context.Background())
}

// serve runs admit for each arrival that introduces itself.
func (d *door) serve(admit func(*arrival) error) {
	greet := func(ctx context.Context, conn net.Conn, heard func()) {
		_ = d.node.answer(ctx, conn, heard, admit) // which has logged and counted it
	}
	d.tasks.Go(func() {
		accept.Loop(d.ctx, d.socket, greet, func(err error) {
			if errors.Is(err, net.ErrClosed) {
				d.cancel(ErrClosed)
			} else {
				d.node.ledger.fail(Connecting, err)
				d.node.config.Logger.Warn("ucp: accept failed", "error", err)
			}
		})
	})
}

// answer runs the listener's side of a handshake on conn, which it takes over. It calls
// heard once the dialer has shown itself to be one.
func (n *node) answer(ctx context.Context, conn net.Conn, heard func(), admit func(*arrival) error) error {
	ctx, stop := n.connectContext(ctx)
	defer stop()
	a := &arrival{handshake: n.newHandshake(ctx, conn)}
	defer a.close()
	err := a.listen(heard)
	if err == nil {
		err = admit(a)
	}
	if err != nil {
		n.ledger.fail(Connecting, err)
		n.config.Logger.Info("ucp: refused", "peer", a.info.remote, "error", err)
	}
	return err
}

// Totals sums up all connections so far, and the handshakes that have failed.
func (d *door) Totals() Totals { return d.node.totals() }

// shut ends the handshakes and waits for them.
func (d *door) shut() error {
	d.cancel(ErrClosed)
	err := d.socket.Close()
	if errors.Is(err, net.ErrClosed) {
		err = nil
	}
	d.tasks.Wait()
	return errors.Join(err, d.node.close())
}

// listen reads all that a dialer says before it needs an answer.
func (a *arrival) listen(heard func()) error {
	if err := a.greet(heard); err != nil {
		return err
	}
	hello, err := wire.ReadNote(a.io)
	if err != nil {
		return a.explain(err)
	}
	rest, err := a.readSettings(hello.Body)
	if err == nil {
		a.intro, err = wire.ParseIntroduction(rest)
	}
	if err != nil || hello.Kind != wire.Hello || a.intro.Transports > maxTransports {
		return wire.ErrNotUCP
	}
	a.transports = make([]wire.Note, a.intro.Transports)
	for i := range a.transports {
		a.transports[i], err = wire.ReadNote(a.io)
		if err != nil {
			return a.explain(err)
		}
	}
	return nil
}

func (a *arrival) greet(heard func()) error {
	usesTLS, err := wire.ReadGreeting(a.io)
	if err == nil {
		heard()
	}
	var version wire.VersionError
	switch {
	case errors.As(err, &version) && version.Peer == 1: // which expects no greeting
		return a.refuse(fmt.Errorf("%w: the dialer speaks version 1 of ucp's protocol, and the listener version %d", ucs.ErrProtocol, wire.Version))
	case err == nil:
		err = a.checkTLS(usesTLS)
	case !errors.As(err, &version):
		return a.explain(err)
	}
	config := a.node.config.TLS
	a.unsent = wire.Greeting(config != nil)
	if err != nil {
		_ = a.flush() // from which the dialer draws the same conclusion
		return err
	}
	if config == nil {
		return nil
	}
	if err := a.flush(); err != nil {
		return err
	}
	return a.encrypt(tls.Server, config)
}

// refuse tells the dialer why it is turned away, and returns that.
func (a *arrival) refuse(why error) error {
	a.queue(wire.Note{Kind: wire.Refusal, Failure: why.Error()})
	_ = a.flush() // it is turned away either way
	return why
}

var (
	errNotConfigured = fmt.Errorf("%w: it is not configured", ucs.ErrUnreachable)
	errNoTransport   = fmt.Errorf("%w: no transport works", ucs.ErrUnreachable)
)

// choose tries the dialer's transports in turn, and returns the first that works.
func (a *arrival) choose() (string, error) {
	for _, offer := range a.transports {
		r := &round{handshake: a.handshake, transport: offer.Name}
		switch t := a.node.config.transport(offer.Name); {
		case offer.Failure != "":
			a.reject(offer.Name, peerError(offer.Failure), true)
		case t == nil:
			a.reject(offer.Name, errNotConfigured, true)
		case a.node.forbids(t) != nil:
			a.reject(offer.Name, a.node.forbids(t), true)
		case t.Capabilities().Medium == uct.Sockets:
			a.chosen = a.socket
		case a.node.rings[offer.Name] != nil:
			l, err := a.node.rings[offer.Name].Accept(offer.Body, r)
			conclude(r, l, err)
		default:
			r.tryFabric(t, true)
		}
		if r.fatal != nil || a.chosen != nil {
			return offer.Name, r.fatal
		}
	}
	return "", fmt.Errorf("%w: %w", a.refuse(errNoTransport), rejections(a.info.path.Rejected))
}

// welcome says the last word.
func (a *arrival) welcome(transport string) error {
	a.queue(wire.Note{Kind: wire.Welcome, Name: transport, Body: a.settings().Append(nil)})
	return a.flush()
}

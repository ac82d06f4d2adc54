package ucp

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A handshake sets a connection up, over a socket.
//
//	both:      a greeting, which names the version; then TLS, if they use it
//	dialer:    Hello, and its transports in order
//	listener:  for each in turn, why it cannot be used, or a round of Steps that tries it
//	listener:  Welcome, on the first that works
//
// Notes leave together when an answer is needed. So where TCP is all that works, which
// needs no round, the handshake takes one round trip and the socket becomes the link.
type handshake struct {
	node    *node
	conn    net.Conn
	socket  link.Socket
	io      link.Blocking
	unwatch func() bool
	unsent  []byte
	info    sessionInfo

	chosen link.Link // the link that is being tried, or has been agreed on
	given  bool      // to a session, with the socket if it needs that
}

// newHandshake takes over conn, which close or start disposes of.
func (n *node) newHandshake(ctx context.Context, conn net.Conn) *handshake {
	h := &handshake{node: n, conn: conn, socket: link.Over(conn)}
	h.info = sessionInfo{config: &n.config, fabric: n.fabric, ledger: &n.ledger, local: conn.LocalAddr(), remote: conn.RemoteAddr()}
	h.io.Link = h.socket
	h.bind(ctx)
	return h
}

// bind makes ctx the context that ends the handshake.
func (h *handshake) bind(ctx context.Context) {
	if h.unwatch != nil {
		h.unwatch()
	}
	socket := h.socket
	h.io.Context = ctx
	h.unwatch = context.AfterFunc(ctx, func() {
		socket.Wake(link.In)
		socket.Wake(link.Out)
	})
}

func (h *handshake) close() {
	h.unwatch()
	if !h.given {
		h.dropChosen()
		_ = h.socket.Close(false) // nothing of the user's is in it
	}
}

func (h *handshake) dropChosen() {
	if h.chosen != nil && h.chosen != link.Link(h.socket) {
		_ = h.chosen.Close(false) // it has carried nothing
	}
	h.chosen = nil
}

// checkTLS compares what the peer's greeting says with this side's settings.
func (h *handshake) checkTLS(peerUsesTLS bool) error {
	switch usesTLS := h.node.config.TLS != nil; {
	case peerUsesTLS && !usesTLS:
		return tlsError{fmt.Errorf("%w: the peer requires TLS, and Config.TLS is not set here", ucs.ErrUnreachable)}
	case !peerUsesTLS && usesTLS:
		return tlsError{fmt.Errorf("%w: Config.TLS is set here, and the peer does not use TLS", ucs.ErrUnreachable)}
	}
	return nil
}

func (h *handshake) encrypt(side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) error {
	encrypted, err := link.Encrypt(h.io.Context, h.socket, h.conn, side, config)
	if err != nil {
		return tlsError{h.explain(err)}
	}
	state := encrypted.State()
	h.socket, h.io.Link, h.info.tls = encrypted, encrypted, &state
	return nil
}

func (h *handshake) queue(n wire.Note) { h.unsent = n.Append(h.unsent) }

func (h *handshake) flush() error {
	if len(h.unsent) == 0 {
		return nil
	}
	_, err := h.io.Write(h.unsent)
	h.unsent = h.unsent[:0]
	return h.explain(err)
}

// receive sends what is queued, and returns the peer's next note.
func (h *handshake) receive() (wire.Note, error) {
	unsent := h.flush() // the peer may have said why it stopped listening
	n, err := wire.ReadNote(h.io)
	switch {
	case err != nil:
		return n, h.explain(err)
	case n.Kind == wire.Refusal:
		return n, peerError(n.Failure)
	case n.Kind == wire.Busy:
		return n, errCrossed
	}
	return n, unsent
}

var errHungUp = fmt.Errorf("%w: it hung up during the handshake", ucs.ErrPeerFailed)

func (h *handshake) explain(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errHungUp
	}
	// In TLS 1.3 a dialer learns only after its handshake that its certificate was refused.
	if alert := new(net.OpError); h.info.tls != nil && errors.As(err, &alert) && alert.Op == "remote error" {
		return tlsError{fmt.Errorf("the peer has refused this side's TLS: %w", err)}
	}
	return err
}

// A tlsError is a failure to agree on TLS, or to authenticate.
type tlsError struct{ error }

func (e tlsError) Unwrap() error { return e.error }

// A peerError is the peer's reason for refusing.
type peerError string

func (e peerError) Error() string { return "at the peer: " + string(e) }
func (peerError) Unwrap() error   { return ucs.ErrUnreachable }

// settings returns this side's, with a first window that suits the peer's distance.
func (h *handshake) settings() wire.Settings {
	settings := h.node.settings()
	roundTrip := h.socket.RoundTrip()
	if h.node.config.Window == 0 {
		settings.Window = uint64(keepsBusy(roundTrip))
	}
	h.info.window = int(settings.Window)
	return settings
}

func (h *handshake) readSettings(body []byte) (rest []byte, err error) {
	h.info.peer, rest, err = wire.CutSettings(body)
	if err == nil && (h.info.peer.Window < minWindow || h.info.peer.Window > maxFixedWindow) {
		err = wire.Violation("a window of %d bytes", h.info.peer.Window)
	}
	return rest, err
}

// reject records why a transport is passed over, and tells the peer unless that was its word.
func (h *handshake) reject(transport string, why error, tell bool) {
	h.dropChosen()
	h.info.path.Rejected = append(h.info.path.Rejected, Rejection{transport, why})
	if tell {
		h.queue(wire.Note{Name: transport, Failure: why.Error()})
	}
}

// A round is the link.Conversation in which one transport is tried.
type round struct {
	*handshake
	transport string
	heard     *wire.Note // a turn that has been read already
	refused   bool       // by the peer
	fatal     error      // for the whole handshake
}

func (r *round) Say(message []byte) error {
	r.queue(wire.Note{Name: r.transport, Body: message})
	r.fatal = cmp.Or(r.fatal, r.flush())
	return r.fatal
}

func (r *round) Hear() ([]byte, error) {
	var n wire.Note
	if r.heard != nil {
		n, r.heard = *r.heard, nil
	}
	// A turn of a round that this side has given up may have crossed its saying so.
	for r.fatal == nil && n.Name != r.transport {
		n, r.fatal = r.receive()
		if r.fatal == nil && n.Kind != wire.Step {
			r.fatal = wire.Violation("a note out of turn")
		}
	}
	switch {
	case r.fatal != nil:
		return nil, r.fatal
	case n.Failure != "":
		r.refused = true
		return nil, peerError(n.Failure)
	}
	return n.Body, nil
}

// conclude takes the link of a round that has succeeded, or else rejects its transport.
func conclude[L link.Link](r *round, l L, err error) {
	if err == nil {
		r.chosen = l
	} else if r.fatal == nil {
		r.reject(r.transport, err, !r.refused)
	}
}

// tryFabric is either side of the round for an RDMA transport.
func (r *round) tryFabric(t uct.Transport, listener bool) {
	l, err := r.node.fabric.Connect(r.io.Context, t, r, listener, r.socket, ipOf(r.info.remote))
	conclude(r, l, err)
}

// start gives the link that has been agreed on to a new session of c's.
func (h *handshake) start(c *Conn, transport string) *session {
	h.unwatch()
	h.given = true
	config, path := &h.node.config, &h.info.path
	path.Transport = transport
	switch l := h.chosen.(type) {
	case *fabric.Link:
		path.Device = l.Device()
		h.socket.KeepAlive(config.keepalive())
		l.Start()
	case link.Socket:
		path.Device = uct.Device{Name: cmp.Or(config.Devices[transport], "any"), Description: "the TCP connection of the handshake"}
	default:
		path.Device = uct.Device{Name: "memory", Description: "memory shared with the peer"}
		_ = h.socket.Close(true) // the kernel delivers the last note
	}
	return c.start(h.chosen, h.info)
}

func (h *handshake) logConnected() {
	if log := h.node.config.Logger; log.Enabled(h.io.Context, slog.LevelInfo) {
		log.Info("ucp: connected", "peer", h.info.remote, "path", h.info.path.String())
	}
}

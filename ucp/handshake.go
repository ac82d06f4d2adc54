package ucp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/tcp"
)

// A handshake sets a connection up, over TCP. The dialer sends a preamble and an
// introduction, which only a Mesh answers. Then for each of its transports:
//
//	dialer:   the transport's name, and an offer; or a failure, which ends the round
//	listener: an offer; or a failure, which ends the round
//	both:     connect, wait for a message on the new link, and report how it went
//
// If the transport is TCP there is nothing to wait for or report: the socket itself
// becomes the link. Notes that need no answer leave with the next that does.
type handshake struct {
	ctx    context.Context
	node   *node
	socket *net.TCPConn
	unsent []byte
	path   Path

	conn     *Conn // of this round
	borrowed bool  // conn is a Mesh's, and serves for all rounds

	mu    sync.Mutex
	given bool // the socket is the transport's now
	stop  func() bool
}

const maxRounds = 16

// newHandshake takes over a socket, which is closed by close or when ctx ends.
func (n *node) newHandshake(ctx context.Context, socket *net.TCPConn) *handshake {
	h := &handshake{ctx: ctx, node: n, socket: socket}
	h.stop = context.AfterFunc(ctx, h.closeSocket)
	return h
}

// rebind moves the handshake to another context, unless its own has ended.
func (h *handshake) rebind(ctx context.Context) bool {
	if !h.stop() {
		return false
	}
	h.ctx, h.stop = ctx, context.AfterFunc(ctx, h.closeSocket)
	return true
}

func (h *handshake) close() {
	h.stop()
	h.closeSocket()
}

func (h *handshake) closeSocket() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.given {
		_ = h.socket.Close() // nothing of the user's is in it
	}
}

func (h *handshake) queue(n note) { h.unsent = n.append(h.unsent) }

func (h *handshake) flush() error {
	_, err := h.socket.Write(h.unsent)
	h.unsent = h.unsent[:0]
	return h.explain(err)
}

func (h *handshake) send(n note) error {
	h.queue(n)
	return h.flush()
}

func (h *handshake) receive() (note, error) {
	n, err := readNote(h.socket)
	if err == nil && n.kind == noteRefusal {
		return n, peerError(n.failure)
	}
	return n, h.explain(err)
}

// ask sends the queued notes, and returns the answer.
func (h *handshake) ask() (note, error) {
	if err := h.flush(); err != nil {
		return note{}, err
	}
	return h.receive()
}

func (h *handshake) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case h.ctx.Err() != nil:
		return context.Cause(h.ctx)
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%w: it hung up during the handshake", ucs.ErrPeerFailed)
	}
	return err
}

// introduction opens the listener's side.
func (h *handshake) introduction() (note, error) {
	if err := readPreamble(h.socket); err != nil {
		return note{}, h.explain(err)
	}
	return h.receive()
}

// propose is the dialer's side of choosing a transport: for c, or if that is nil
// for a new Conn.
func (h *handshake) propose(c *Conn) (*Conn, error) {
	h.conn, h.borrowed = c, c != nil
	for _, t := range h.node.config.Transports {
		name := t.Name()
		offer, rejection := h.offer(name)
		h.queue(note{name: name, offer: offer}.failing(rejection))
		var answer note
		if rejection == nil {
			var err error
			if answer, err = h.ask(); err != nil {
				return h.outcome(err)
			}
		}
		if over, err := h.conclude(name, answer.offer, cmp.Or(rejection, answer.err())); over {
			return h.outcome(err)
		}
	}
	_ = h.flush() // for the listener's log
	return h.outcome(fmt.Errorf("%w: no transport works: %s", ucs.ErrUnreachable, h.path.reasons()))
}

// consider is the listener's side.
func (h *handshake) consider(c *Conn) (*Conn, error) {
	h.conn, h.borrowed = c, c != nil
	for range maxRounds {
		proposal, err := h.receive()
		if err != nil {
			if len(h.path.Rejected) > 0 {
				err = fmt.Errorf("%w (%s)", err, h.path.reasons())
			}
			return h.outcome(err)
		}
		rejection := proposal.err()
		if rejection == nil {
			var offer []byte
			offer, rejection = h.offer(proposal.name)
			if err := h.send(note{offer: offer}.failing(rejection)); err != nil {
				return h.outcome(err)
			}
		}
		if over, err := h.conclude(proposal.name, proposal.offer, rejection); over {
			return h.outcome(err)
		}
	}
	return h.outcome(errNotUCP)
}

func (h *handshake) outcome(err error) (*Conn, error) {
	if err != nil {
		h.dropConn()
		return nil, err
	}
	return h.conn, nil
}

func (h *handshake) dropConn() {
	if h.conn != nil && !h.borrowed {
		_ = h.conn.Close() // it carried nothing
		h.conn = nil
	}
}

// offer opens a round. Each has a new Conn, because the transport decides its shard.
func (h *handshake) offer(transport string) (offer []byte, err error) {
	if h.dropConn(); h.conn == nil {
		if h.conn, err = h.node.newConn(spreads(transport)); err != nil {
			return nil, err
		}
	}
	s := h.conn.shard
	s.lock()
	defer s.unlock()
	return h.conn.ep.Offer(transport)
}

// conclude ends a round, and reports whether the handshake is over.
func (h *handshake) conclude(transport string, peerOffer []byte, rejection error) (over bool, err error) {
	if rejection == nil {
		if transport == tcpName {
			return true, h.commit(transport, func() error { return h.attach(peerOffer) })
		}
		if rejection, err = h.tryAndReport(peerOffer); err != nil {
			return true, err
		}
		if rejection == nil {
			return true, h.commit(transport, h.conn.ep.Commit)
		}
	}
	h.path.Rejected = append(h.path.Rejected, Rejection{transport, rejection})
	return false, nil
}

// attach connects over the handshake's own socket.
func (h *handshake) attach(peerOffer []byte) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := tcp.Attach(h.conn.ep.Link(), h.socket); err != nil {
		return h.explain(err)
	}
	h.given = true
	return h.explain(h.conn.ep.Connect(peerOffer))
}

func (h *handshake) try(ctx context.Context, peerOffer []byte) error {
	c, s := h.conn, h.conn.shard
	s.lock() // not begin, which would have a Mesh dial
	w := s.getWaiter()
	defer c.end(w)
	err := c.await(ctx, w, c.ep.Try(peerOffer, &w.Request))
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// tryAndReport tries a link while listening for the peer's report, since a peer
// that could not connect will send nothing on it.
func (h *handshake) tryAndReport(peerOffer []byte) (rejection, err error) {
	timeout := h.node.config.ConnectTimeout / 5
	ctx, cancel := context.WithCancelCause(h.ctx)
	defer cancel(nil)
	timer := time.AfterFunc(timeout, func() {
		cancel(fmt.Errorf("%w: nothing came through within %v", ucs.ErrUnreachable, timeout))
	})
	defer timer.Stop()

	var report note
	var unheard error
	var listening sync.WaitGroup
	listening.Go(func() {
		if report, unheard = h.receive(); unheard != nil || report.err() != nil {
			cancel(cmp.Or(unheard, report.err()))
		}
	})
	rejection = h.try(ctx, peerOffer)
	if errors.As(rejection, new(peerError)) {
		rejection = nil // the peer needs no echo of its own reason
	}
	unsent := h.send(note{}.failing(rejection))
	listening.Wait()
	if errors.Is(rejection, ucs.ErrPeerFailed) && report.err() != nil {
		rejection = fmt.Errorf("%w; %w", rejection, report.err()) // which may be the cause
	}
	return cmp.Or(rejection, report.err()), cmp.Or(unsent, unheard)
}

// commit has start, which runs under the shard's lock, put the round's link to use.
func (h *handshake) commit(transport string, start func() error) error {
	c := h.conn
	err := c.shard.locked(func() error {
		link := c.ep.Link()
		if link == nil {
			return cmp.Or(c.closed, c.ep.Err(), errLinkLost)
		}
		h.path.Transport, h.path.Device = transport, link.Interface().Domain().Device()
		if err := start(); err != nil {
			return err
		}
		c.path, c.local, c.remote = h.path, h.socket.LocalAddr(), h.socket.RemoteAddr()
		return nil
	})
	if log := h.node.config.Logger; err == nil && log.Enabled(h.ctx, slog.LevelInfo) {
		log.Info("ucp: connected", "peer", h.socket.RemoteAddr(), "path", h.path.String())
	}
	return err
}

var errLinkLost = fmt.Errorf("%w: the link failed during the handshake", ucs.ErrPeerFailed)

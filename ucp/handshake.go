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
// becomes the link. Notes that need no answer leave with the next that does. In a
// round that succeeds the listener has the last word, so the dialer is never done first.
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
	h.dropConn()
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
		var err error
		if rejection == nil {
			answer, err = h.ask()
			rejection = answer.err()
		}
		if err == nil && rejection == nil && name != tcpName {
			rejection, err = h.tryAndReport(answer.offer, false)
		}
		switch {
		case err != nil:
			return nil, err
		case rejection == nil:
			return h.commit(name, answer.offer)
		}
		h.path.Rejected = append(h.path.Rejected, Rejection{name, rejection})
	}
	_ = h.flush() // for the listener's log
	return nil, fmt.Errorf("%w: no transport works: %s", ucs.ErrUnreachable, h.path.reasons())
}

// consider is the listener's side. It returns the proposal that works, for agree.
func (h *handshake) consider(c *Conn) (note, error) {
	h.conn, h.borrowed = c, c != nil
	for range maxRounds {
		proposal, rejection, err := h.considerOne()
		if err != nil && len(h.path.Rejected) > 0 {
			err = fmt.Errorf("%w (%s)", err, h.path.reasons())
		}
		if err != nil || rejection == nil {
			return proposal, err
		}
		h.path.Rejected = append(h.path.Rejected, Rejection{proposal.name, rejection})
	}
	return note{}, errNotUCP
}

// agree says the last word, and puts the connection to use.
func (h *handshake) agree(proposal note) (*Conn, error) {
	if err := h.flush(); err != nil {
		return nil, err
	}
	return h.commit(proposal.name, proposal.offer)
}

func (h *handshake) considerOne() (proposal note, rejection, err error) {
	if proposal, err = h.receive(); err != nil || proposal.err() != nil {
		return proposal, proposal.err(), err
	}
	offer, rejection := h.offer(proposal.name)
	h.queue(note{offer: offer}.failing(rejection))
	if rejection == nil && proposal.name == tcpName {
		return proposal, nil, nil
	}
	if err = h.flush(); err == nil && rejection == nil {
		rejection, err = h.tryAndReport(proposal.offer, true)
	}
	return proposal, rejection, err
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
	w.habit = sleepAtOnce // links are set up through the netpoller, which a busy thread never asks
	err := c.await(ctx, w, c.ep.Try(peerOffer, &w.Request))
	w.habit = spinThenSleep
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// tryAndReport tries a link while listening for the peer's report, since a peer
// that could not connect will send nothing on it. With lastWord, a report that
// completes the round's success is only queued.
func (h *handshake) tryAndReport(peerOffer []byte, lastWord bool) (rejection, err error) {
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
	h.queue(note{}.failing(rejection))
	if lastWord && rejection == nil {
		if listening.Wait(); unheard != nil || report.err() == nil {
			return nil, unheard
		}
	}
	unsent := h.flush()
	listening.Wait()
	if errors.Is(rejection, ucs.ErrPeerFailed) && report.err() != nil {
		rejection = fmt.Errorf("%w; %w", rejection, report.err()) // which may be the cause
	}
	return cmp.Or(rejection, report.err()), cmp.Or(unheard, unsent)
}

// commit puts the round's link to use, and gives its Conn away.
func (h *handshake) commit(transport string, peerOffer []byte) (*Conn, error) {
	c := h.conn
	err := c.shard.locked(func() (err error) {
		link := c.ep.Link()
		if link == nil {
			return cmp.Or(c.closed, c.ep.Err(), errLinkLost)
		}
		h.path.Transport, h.path.Device = transport, link.Interface().Domain().Device()
		if transport == tcpName {
			err = h.attach(peerOffer)
		} else {
			err = c.ep.Commit()
		}
		if err == nil {
			c.path, c.local, c.remote = h.path, h.socket.LocalAddr(), h.socket.RemoteAddr()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	h.conn = nil
	if log := h.node.config.Logger; log.Enabled(h.ctx, slog.LevelInfo) {
		log.Info("ucp: connected", "peer", h.socket.RemoteAddr(), "path", h.path.String())
	}
	return c, nil
}

var errLinkLost = fmt.Errorf("%w: the link failed during the handshake", ucs.ErrPeerFailed)

package ucp

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/tcp"
)

// A connection is set up over TCP. The dialer sends a preamble and an
// introduction, which the listener answers. Then for each of its transports:
//
//	dialer:   the transport's name, and an offer; or an error, which ends the round
//	listener: an offer; or an error, which ends the round
//	both:     connect, wait for a message on the new link, and report how it went
//
// If the transport is TCP there is no report: the socket itself becomes the link.
const preamble = "gouct ucp 1\n"

// A note is one step of a handshake: JSON, after its length in two bytes.
type note struct {
	Secret    string `json:",omitempty"` // of a Mesh
	Rank      int    `json:",omitempty"`
	Busy      bool   `json:",omitempty"` // the Mesh is connecting to the dialer itself
	Transport string `json:",omitempty"`
	Offer     []byte `json:",omitempty"`
	Error     string `json:",omitempty"`
}

const (
	maxNote      = 16 << 10
	maxErrorText = 1 << 10
	maxRounds    = 16
)

func (n note) failing(err error) note {
	if err != nil {
		n.Error = err.Error()
		n.Error = n.Error[:min(len(n.Error), maxErrorText)]
	}
	return n
}

func (n note) err() error {
	if n.Error == "" {
		return nil
	}
	return peerError(n.Error)
}

// A peerError is the peer's reason for refusing.
type peerError string

func (e peerError) Error() string { return "at the peer: " + string(e) }
func (peerError) Unwrap() error   { return ucs.ErrUnreachable }

type handshake struct {
	ctx    context.Context
	socket *net.TCPConn
	conn   *Conn
	path   Path

	mu    sync.Mutex
	given bool // the socket is the transport's now
	stop  func() bool
}

// newHandshake takes over a socket, which is closed by close or when ctx ends.
func newHandshake(ctx context.Context, socket *net.TCPConn) *handshake {
	h := &handshake{ctx: ctx, socket: socket}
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

func (h *handshake) send(prefix string, n note) error {
	body, err := json.Marshal(n)
	if err == nil {
		_, err = h.socket.Write(append(binary.LittleEndian.AppendUint16([]byte(prefix), uint16(len(body))), body...))
	}
	return h.explain(err)
}

// receive reads exactly one note, since what follows may be the transport's.
func (h *handshake) receive() (n note, err error) {
	var length [2]byte
	if _, err := io.ReadFull(h.socket, length[:]); err != nil {
		return n, h.explain(err)
	}
	size := binary.LittleEndian.Uint16(length[:])
	if size > maxNote {
		return n, errNotUCP
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(h.socket, body); err != nil {
		return n, h.explain(err)
	}
	if json.Unmarshal(body, &n) != nil {
		return n, errNotUCP
	}
	return n, nil
}

var errNotUCP = fmt.Errorf("%w: the peer does not speak this version of ucp", ucs.ErrProtocol)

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

// introduce opens the dialer's side, and returns the listener's answer.
func (h *handshake) introduce(intro note) (note, error) {
	if err := h.send(preamble, intro); err != nil {
		return note{}, err
	}
	answer, err := h.receive()
	return answer, cmp.Or(err, answer.err())
}

// introduction opens the listener's side, and refuses junk at its first byte.
func (h *handshake) introduction() (note, error) {
	var got [len(preamble)]byte
	for n := 0; n < len(got); {
		more, err := h.socket.Read(got[n:])
		if n += more; string(got[:n]) != preamble[:n] {
			return note{}, errNotUCP
		}
		if err != nil {
			return note{}, h.explain(err)
		}
	}
	return h.receive()
}

// propose is the dialer's side of choosing c's transport.
func (h *handshake) propose(c *Conn) error {
	h.conn = c
	for _, t := range c.node.config.Transports {
		name := t.Name()
		offer, rejection := h.offer(name)
		if err := h.send("", note{Transport: name, Offer: offer}.failing(rejection)); err != nil {
			return err
		}
		var answer note
		if rejection == nil {
			var err error
			if answer, err = h.receive(); err != nil {
				return err
			}
		}
		if over, err := h.conclude(name, answer.Offer, cmp.Or(rejection, answer.err())); over {
			return err
		}
	}
	return fmt.Errorf("%w: no transport works: %s", ucs.ErrUnreachable, h.path.reasons())
}

// consider is the listener's side.
func (h *handshake) consider(c *Conn) error {
	h.conn = c
	for range maxRounds {
		proposal, err := h.receive()
		if err != nil {
			return err
		}
		rejection := proposal.err()
		if rejection == nil {
			var offer []byte
			offer, rejection = h.offer(proposal.Transport)
			if err := h.send("", note{Offer: offer}.failing(rejection)); err != nil {
				return err
			}
		}
		if over, err := h.conclude(proposal.Transport, proposal.Offer, rejection); over {
			return err
		}
	}
	return errNotUCP
}

func (h *handshake) offer(transport string) (offer []byte, err error) {
	n := h.conn.node
	n.lock()
	defer n.unlock()
	return h.conn.ep.Offer(transport)
}

// conclude ends a round, and reports whether the handshake is over.
func (h *handshake) conclude(transport string, peerOffer []byte, rejection error) (over bool, err error) {
	switch {
	case rejection != nil:
	case transport == tcpName:
		if err = h.attach(); err == nil {
			err = h.try(h.ctx, peerOffer)
		}
	default:
		rejection, err = h.tryAndReport(peerOffer)
	}
	switch {
	case err != nil:
		return true, err
	case rejection == nil:
		return true, h.commit(transport)
	}
	h.path.Rejected = append(h.path.Rejected, Rejection{transport, rejection})
	return false, nil
}

func (h *handshake) attach() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.conn.node.locked(func() error {
		link := h.conn.ep.Link()
		if link == nil {
			return ErrClosed
		}
		err := tcp.Attach(link, h.socket)
		h.given = err == nil
		return h.explain(err)
	})
}

func (h *handshake) try(ctx context.Context, peerOffer []byte) error {
	c, n := h.conn, h.conn.node
	n.lock()
	w := n.getWaiter()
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
	timeout := h.conn.node.config.ConnectTimeout / 5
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
	unsent := h.send("", note{}.failing(rejection))
	listening.Wait()
	return cmp.Or(rejection, report.err()), cmp.Or(unsent, unheard)
}

func (h *handshake) commit(transport string) error {
	c := h.conn
	err := c.node.locked(func() error {
		link := c.ep.Link()
		if err := c.ep.Commit(); err != nil {
			return err
		}
		h.path.Transport, h.path.Device = transport, link.Interface().Domain().Device()
		c.path, c.local, c.remote = h.path, h.socket.LocalAddr(), h.socket.RemoteAddr()
		return nil
	})
	if err == nil {
		c.node.config.Logger.Info("ucp: connected", "peer", h.socket.RemoteAddr(), "path", h.path.String())
	}
	return err
}

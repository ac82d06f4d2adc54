package ucp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucs"
)

// A Conn is a connection to one peer. Its stream, its tagged messages and its
// active messages each arrive in order, and none holds up another.
type Conn struct {
	allocator
	shard *shard
	ep    *core.Endpoint
	inbox *core.Inbox

	// The shard's lock guards the rest.
	closed           error  // what calls return after Close
	connect          func() // starts connecting, at the first use of a Mesh's Conn
	reading, writing deadline
	active           activeQueue
	path             Path
	local, remote    net.Addr
	gone             chan struct{} // closed once Close has finished
}

// newConn returns an unconnected Conn, on the shard that seat gives it.
func (n *node) newConn(spread bool) (*Conn, error) {
	s, err := n.seat(spread)
	if err != nil {
		return nil, err
	}
	c := &Conn{allocator: allocator{n}, shard: s, gone: make(chan struct{})}
	config := core.EndpointConfig{OwnInbox: true}
	if len(n.config.Handlers) > 0 {
		config.OnActive, c.active.serve = c.startServing, c.serveActive
	}
	s.lock()
	defer s.mu.Unlock()
	c.ep = s.worker.NewEndpoint(config)
	c.inbox = c.ep.Inbox()
	return c, nil
}

// brokenConn returns a Conn that holds nothing, and whose calls all fail with err.
func (n *node) brokenConn(err error) *Conn {
	s := n.home
	s.lock()
	defer s.mu.Unlock()
	ep := s.worker.NewEndpoint(core.EndpointConfig{OwnInbox: true})
	ep.Close()
	c := &Conn{allocator: allocator{n}, shard: s, ep: ep, inbox: ep.Inbox(), closed: err, gone: make(chan struct{})}
	close(c.gone)
	return c
}

// Err returns why the connection has ended, or nil if it has not.
func (c *Conn) Err() error {
	c.shard.lock()
	defer c.shard.mu.Unlock()
	return cmp.Or(c.closed, c.ep.Err())
}

// Wait returns when the connection has ended and its handlers have run, with the
// reason: ErrPeerClosed, ErrClosed or a failure. A handler must not call it.
func (c *Conn) Wait(ctx context.Context) error {
	w := c.begin()
	err := c.await(ctx, w, c.ep.Watch(&w.Request))
	idle := c.active.whenIdle()
	c.end(w)
	select {
	case <-idle:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close interrupts all calls, and waits up to Config.CloseTimeout until the peer
// holds everything that was sent. It returns an error if the peer may not. Closing
// twice does nothing.
func (c *Conn) Close() error {
	n, s := c.node, c.shard
	s.lock()
	if c.closed != nil {
		s.mu.Unlock()
		<-c.gone
		return nil
	}
	defer close(c.gone)
	c.closed = ErrClosed
	c.active.closed.Store(true)
	c.reading.stop()
	c.writing.stop()
	w, cause, path, remote := s.getWaiter(), c.ep.Err(), c.path, c.remote
	err := c.ep.Shutdown(&w.Request)
	if timeout := n.config.CloseTimeout; err == nil && !s.waitFor(timeout, w) {
		// This becomes the outcome, unless only our answer to the peer's goodbye is late.
		c.ep.Abort(fmt.Errorf("%w: it did not confirm within %v that it has everything", ucs.ErrPeerFailed, timeout))
	}
	if c.ep.Close(); err == nil {
		err = w.Err()
	}
	c.end(w)
	if path.Transport != "" {
		n.config.Logger.Debug("ucp: closed", "peer", remote, "cause", cause, "error", err)
	}
	s.conns.Add(-1)
	return errors.Join(err, n.release())
}

// Counters are what a connection has done.
type Counters = core.Counters

// Counters returns a snapshot of the connection's counters.
func (c *Conn) Counters() Counters {
	c.shard.lock()
	defer c.shard.mu.Unlock()
	counters := c.ep.Counters()
	counters.Dropped += c.active.dropped
	return counters
}

// Path says what carries the connection. For a Mesh's it is empty until that is
// connected.
func (c *Conn) Path() Path {
	c.shard.lock()
	defer c.shard.mu.Unlock()
	return c.path
}

// LocalAddr returns this end of the TCP connection that set the connection up.
func (c *Conn) LocalAddr() net.Addr {
	c.shard.lock()
	defer c.shard.mu.Unlock()
	return c.local
}

// RemoteAddr returns the other end.
func (c *Conn) RemoteAddr() net.Addr {
	c.shard.lock()
	defer c.shard.mu.Unlock()
	return c.remote
}

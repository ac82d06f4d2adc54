package ucp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucs"
)

// A Conn is a connection to one peer. Its stream, its tagged messages and its
// active messages each arrive in order, and none holds up another.
type Conn struct {
	allocator
	ep    *core.Endpoint
	inbox *core.Inbox

	// The node's lock guards the rest.
	closed           error  // what calls return after Close
	connect          func() // starts connecting, at the first use of a Mesh's Conn
	reading, writing deadline
	active           activeQueue
	path             Path
	local, remote    net.Addr
	gone             chan struct{} // closed once Close has finished
}

// newConn returns an unconnected Conn, which is a user of the node.
func (n *node) newConn(local, remote net.Addr) (*Conn, error) {
	if err := n.retain(); err != nil {
		return nil, err
	}
	c := &Conn{allocator: allocator{n}, local: local, remote: remote, gone: make(chan struct{})}
	config := core.EndpointConfig{OwnInbox: true}
	if len(n.config.Handlers) > 0 {
		config.OnActive, c.active.serve = c.startServing, c.serveActive
	}
	n.lock()
	defer n.unlock()
	c.ep = n.worker.NewEndpoint(config)
	c.inbox = c.ep.Inbox()
	return c, nil
}

// brokenConn returns a Conn that holds nothing, and whose calls all fail with err.
func (n *node) brokenConn(err error) *Conn {
	n.lock()
	defer n.unlock()
	ep := n.worker.NewEndpoint(core.EndpointConfig{OwnInbox: true})
	ep.Close()
	c := &Conn{allocator: allocator{n}, ep: ep, inbox: ep.Inbox(), closed: err, gone: make(chan struct{})}
	close(c.gone)
	return c
}

// begin locks the node for one call, and returns its waiter.
func (c *Conn) begin() *waiter {
	c.node.lock()
	if c.connect != nil {
		c.startConnecting()
	}
	return c.node.getWaiter()
}

func (c *Conn) startConnecting() {
	if connect := c.connect; c.closed == nil {
		c.connect = nil
		connect()
	}
}

// end undoes begin.
func (c *Conn) end(w *waiter) {
	c.node.putWaiter(w)
	c.node.unlock()
}

// await returns the outcome of w's operation, given the error of posting it.
func (c *Conn) await(ctx context.Context, w *waiter, err error) error {
	if err == nil {
		if w.Pending() {
			if c.node.wait(ctx, w); w.Pending() {
				return c.cancel(ctx, w)
			}
		}
		if err = w.Err(); err == nil {
			return nil
		}
	}
	return cmp.Or(c.closed, err)
}

// awaitOrLeave is await for an operation that has no buffer of the caller's, and
// so can be left to end alone.
func (c *Conn) awaitOrLeave(ctx context.Context, w *waiter, err error) error {
	if err == nil && w.Pending() {
		if c.node.wait(ctx, w); w.Pending() {
			w.Cancel()
			return ctx.Err()
		}
	}
	return c.await(ctx, w, err)
}

// cancel gets the buffer of an operation back. If that finishes meanwhile, its
// own outcome stands, so that no message is lost.
func (c *Conn) cancel(ctx context.Context, w *waiter) error {
	if w.Cancel(); w.Pending() {
		timeout := c.node.config.CancelTimeout
		if !c.node.waitFor(timeout, w) {
			c.ep.Abort(fmt.Errorf("%w: it held on to a canceled operation for %v", ucs.ErrPeerFailed, timeout))
			c.node.wait(context.Background(), w)
			return ctx.Err()
		}
	}
	if errors.Is(w.Err(), ucs.ErrCanceled) {
		return ctx.Err()
	}
	return w.Err()
}

// waitFor reports whether w's request ended within timeout.
func (n *node) waitFor(timeout time.Duration, w *waiter) bool {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	n.wait(ctx, w)
	return !w.Pending()
}

// Err returns why the connection has ended, or nil if it has not.
func (c *Conn) Err() error {
	c.node.lock()
	defer c.node.mu.Unlock()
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

// Close interrupts all calls, and waits up to Config.CloseTimeout for the peer to
// confirm that it has everything that was sent. It returns an error if the peer
// may not have. Closing twice does nothing.
func (c *Conn) Close() error {
	n := c.node
	n.lock()
	if c.closed != nil {
		n.unlock()
		<-c.gone
		return nil
	}
	defer close(c.gone)
	c.closed = ErrClosed
	c.reading.stop()
	c.writing.stop()
	w, cause, path, remote := n.getWaiter(), c.ep.Err(), c.path, c.remote
	err := c.ep.Shutdown(&w.Request)
	if err == nil && w.Pending() && !n.waitFor(n.config.CloseTimeout, w) {
		err = fmt.Errorf("%w: it did not confirm within %v that it has everything", ucs.ErrPeerFailed, n.config.CloseTimeout)
	}
	if c.ep.Close(); err == nil {
		err = w.Err()
	}
	c.end(w)
	if path.Transport != "" {
		n.config.Logger.Debug("ucp: closed", "peer", remote, "cause", cause, "error", err)
	}
	return errors.Join(err, n.release())
}

// Counters are what a connection has done.
type Counters = core.Counters

// Counters returns a snapshot of the connection's counters.
func (c *Conn) Counters() Counters {
	c.node.lock()
	defer c.node.mu.Unlock()
	counters := c.ep.Counters()
	counters.Dropped += c.active.dropped
	return counters
}

// Path says what carries the connection. For a Mesh's it is empty until that is
// connected.
func (c *Conn) Path() Path {
	c.node.lock()
	defer c.node.mu.Unlock()
	return c.path
}

// LocalAddr returns this end of the TCP connection that set the connection up.
func (c *Conn) LocalAddr() net.Addr {
	c.node.lock()
	defer c.node.mu.Unlock()
	return c.local
}

// RemoteAddr returns the other end.
func (c *Conn) RemoteAddr() net.Addr {
	c.node.lock()
	defer c.node.mu.Unlock()
	return c.remote
}

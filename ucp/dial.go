package ucp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
)

// A Dialer makes connections that share their transports' queues and Memory. The
// zero value is ready. It holds nothing while it has no connection or memory open.
type Dialer struct {
	// Config must not change after the first Dial.
	Config Config

	mu   sync.Mutex
	node *node
}

var defaultDialer Dialer

// Dial connects to the Listener at a host and port, with the default settings.
func Dial(ctx context.Context, address string) (*Conn, error) {
	return defaultDialer.Dial(ctx, address)
}

// Dial connects to the Listener at a host and port, over the first transport that
// really carries a message each way. ctx bounds only the connecting.
func (d *Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	c, err := d.newConn()
	if err == nil {
		if err = c.dial(ctx, strings.TrimSpace(address)); err != nil {
			err = errors.Join(err, c.Close())
		}
	}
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

func (d *Dialer) newConn() (*Conn, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.node != nil {
		if c, err := d.node.newConn(nil, nil); err == nil {
			return c, nil
		}
	}
	n, err := newNode(d.Config)
	if err != nil {
		return nil, err
	}
	d.node = n
	c, err := n.newConn(nil, nil)
	return c, errors.Join(err, n.release())
}

func (c *Conn) dial(ctx context.Context, address string) error {
	ctx, cancel := c.node.connectContext(ctx)
	defer cancel()
	h, err := dialHandshake(ctx, address)
	if err != nil {
		return err
	}
	defer h.close()
	if _, err := h.introduce(note{}); err != nil {
		return err
	}
	return h.propose(c)
}

func (n *node) connectContext(ctx context.Context) (context.Context, context.CancelFunc) {
	timeout := n.config.ConnectTimeout
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("not connected within %v: %w", timeout, context.DeadlineExceeded))
}

func dialHandshake(ctx context.Context, address string) (*handshake, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return newHandshake(ctx, socket.(*net.TCPConn)), nil
}

package ucp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"

	"github.com/gouct/gouct/internal/netio/unpaced"
)

// A Dialer makes connections that share their devices and Memory. The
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

// open returns the Dialer's node, with the caller as a user.
func (d *Dialer) open() (*node, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.node != nil && d.node.retain() {
		return d.node, nil
	}
	var err error
	d.node, err = newNode(d.Config)
	return d.node, err
}

func (d *Dialer) dial(ctx context.Context, address string) (c *Conn, err error) {
	n, err := d.open()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, n.release()) }()
	ctx, cancel := n.connectContext(ctx)
	defer cancel()
	h, err := n.dialHandshake(ctx, address, note{})
	if err != nil {
		return nil, err
	}
	defer h.close()
	return h.propose(nil)
}

// dialHandshake opens a handshake, with intro queued.
func (n *node) dialHandshake(ctx context.Context, address string, intro note) (*handshake, error) {
	socket, err := unpaced.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	h := n.newHandshake(ctx, socket.(*net.TCPConn))
	h.unsent = intro.append([]byte(preamble))
	return h, nil
}

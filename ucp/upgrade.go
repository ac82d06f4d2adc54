package ucp

import (
	"context"
	"errors"
	"fmt"
	"net"
)

// An Upgrader makes connections out of sockets that are connected already, as tls.Client
// and tls.Server do. It is for a program that decides by its own means which of its peers
// speak ucp. The connections share their settings and RDMA devices. The zero value is ready.
type Upgrader struct {
	// Config must not change after the first use.
	Config Config

	node lazyNode
}

// Client does what Dial does once it has its TCP connection. It takes socket over, and
// closes it if it fails. With TLS, the ServerName defaults to the socket's remote host.
func (u *Upgrader) Client(ctx context.Context, socket net.Conn) (*Conn, error) {
	return u.upgrade(socket, func(n *node) (*Conn, error) {
		ctx, cancel := n.connectContext(ctx)
		defer cancel()
		c, err := n.connect(ctx, socket, socket.RemoteAddr().String())
		n.ledger.fail(Connecting, err)
		return c, err
	})
}

// Server does what a Listener does with a TCP connection that it has accepted. It takes
// socket over, and closes it if it fails.
func (u *Upgrader) Server(ctx context.Context, socket net.Conn) (*Conn, error) {
	return u.upgrade(socket, func(n *node) (c *Conn, err error) {
		err = n.answer(ctx, socket, func() {}, func(a *arrival) error {
			transport, err := a.chooseForListener()
			if err == nil {
				err = a.welcome(transport)
			}
			if err == nil {
				c = newConn()
				a.start(c, transport)
				a.logConnected()
			}
			return err
		})
		return c, err
	})
}

func (u *Upgrader) upgrade(socket net.Conn, shake func(*node) (*Conn, error)) (*Conn, error) {
	n, err := u.node.get(&u.Config)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("ucp: %w", err), socket.Close())
	}
	c, err := shake(n)
	if err != nil {
		return nil, fmt.Errorf("ucp: handshake with %v: %w", socket.RemoteAddr(), err)
	}
	return c, nil
}

// Totals sums up all connections so far, and the handshakes that have failed.
func (u *Upgrader) Totals() Totals { return u.node.totals() }

// Close releases the resources that Server keeps for further connections. Connections
// that are open stay open. An Upgrader that has only been used as a Client does not need
// to be closed.
func (u *Upgrader) Close() error {
	if n := u.node.node.Load(); n != nil {
		return n.close()
	}
	return nil
}

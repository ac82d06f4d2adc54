package ucp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/gouct/gouct/ucs"
)

// A Listener accepts connections, which share their devices and Memory.
type Listener struct {
	door
	backlog chan *Conn
	order   sync.Mutex
	once    sync.Once
}

var _ net.Listener = (*Listener)(nil)

// maxBacklog bounds the connections that wait for Accept.
const maxBacklog = 4096

var (
	errBacklogFull = fmt.Errorf("the listener is %w: %d connections wait for Accept", ucs.ErrBusy, maxBacklog)
	errNotAMesh    = fmt.Errorf("%w: this is a Listener, not a Mesh", ucs.ErrStale)
)

// Listen listens on a host and port, with the default settings. No other port is
// opened.
func Listen(address string) (*Listener, error) { return Config{}.Listen(address) }

// Listen listens on a host and port, with these settings.
func (c Config) Listen(address string) (*Listener, error) {
	l := &Listener{backlog: make(chan *Conn, maxBacklog)}
	if err := l.open(address, c); err != nil {
		return nil, fmt.Errorf("ucp: listen on %s: %w", address, err)
	}
	l.serve(l.admit)
	return l, nil
}

func (l *Listener) admit(h *handshake, intro note) error {
	if intro.name != "" {
		return h.refuse(errNotAMesh)
	}
	proposal, err := h.consider(nil)
	if err != nil {
		return err
	}
	// A dialer that has heard the last word may dial again, and must not overtake
	// itself. Nothing under this lock waits for the peer.
	l.order.Lock()
	defer l.order.Unlock()
	if len(l.backlog) == maxBacklog {
		return h.refuse(errBacklogFull)
	}
	c, err := h.agree(proposal)
	if err == nil {
		l.backlog <- c
	}
	return err
}

// AcceptConn returns the next connection. One whose Dial returned before another's
// began comes first.
func (l *Listener) AcceptConn(ctx context.Context) (*Conn, error) {
	if l.ctx.Err() != nil {
		return nil, ErrClosed
	}
	select {
	case c := <-l.backlog:
		return c, nil
	case <-l.ctx.Done():
		return nil, ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Accept is AcceptConn for net.Listener. The connection is a *Conn.
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn(context.Background())
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Addr returns the host and port to dial.
func (l *Listener) Addr() net.Addr { return l.socket.Addr() }

// Close stops listening, and closes the connections that were not accepted. The
// others go on. Closing twice does nothing.
func (l *Listener) Close() (err error) {
	l.once.Do(func() {
		err = l.shut()
		var unaccepted []*Conn
		for drained := false; !drained; {
			select {
			case c := <-l.backlog:
				unaccepted = append(unaccepted, c)
			default:
				drained = true
			}
		}
		_ = closeAll(unaccepted) // the user has sent nothing on them that could be lost
		err = errors.Join(err, l.node.release())
	})
	return err
}

package ucp

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/netio/unpaced"
	"github.com/gouct/gouct/ucs"
)

// A Listener accepts connections, which share their settings and RDMA devices.
type Listener struct {
	door
	once sync.Once

	// queue is held while a connection joins or leaves the backlog, and guards the rest.
	queue   sync.Mutex
	backlog list[unaccepted]
	joined  chan struct{} // holds a value if the backlog may have a connection
	left    chan struct{} // holds a value if it may have room
}

var _ net.Listener = (*Listener)(nil)

// An unaccepted is a connection that waits for Accept.
type unaccepted struct {
	conn  *Conn
	place place[unaccepted]
}

// maxBacklog bounds the connections that wait for Accept. Further dialers wait for a place.
const maxBacklog = 4096

var (
	errBacklogFull = fmt.Errorf("the listener is %w: %d connections wait for Accept", ucs.ErrBusy, maxBacklog)
	errNotAMesh    = fmt.Errorf("%w: this is a Listener, not a Mesh", ucs.ErrStale)
)

// Listen listens on a host and port, with the default settings. It opens no other TCP
// port.
func Listen(address string) (*Listener, error) { return Config{}.Listen(address) }

// Listen listens on a host and port, with these settings.
func (c Config) Listen(address string) (*Listener, error) {
	n, socket, err := c.bind(address)
	if err != nil {
		return nil, err
	}
	return newListener(n, socket), nil
}

func (c Config) bind(address string) (n *node, socket net.Listener, err error) {
	n, err = newNode(c)
	if err == nil {
		socket, err = unpaced.Listen(strings.TrimSpace(address))
	}
	if err != nil {
		return nil, nil, fmt.Errorf("ucp: listen on %s: %w", address, err)
	}
	return n, socket, nil
}

// NewListener is like Listen, but uses a listener that the program has created or
// inherited. Closing either listener closes both.
func (c Config) NewListener(socket net.Listener) (*Listener, error) {
	n, err := newNode(c)
	if err != nil {
		return nil, fmt.Errorf("ucp: listen on %v: %w", socket.Addr(), err)
	}
	return newListener(n, socket), nil
}

func newListener(n *node, socket net.Listener) *Listener {
	l := &Listener{joined: make(chan struct{}, 1), left: make(chan struct{}, 1)}
	l.open(n, socket)
	l.serve(l.admit)
	return l
}

func raise(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

// chooseForListener is choose, but turns the members of a Mesh away.
func (a *arrival) chooseForListener() (string, error) {
	if a.intro.Secret != "" {
		return "", a.refuse(errNotAMesh)
	}
	return a.choose()
}

func (l *Listener) admit(a *arrival) error {
	transport, err := a.chooseForListener()
	if err != nil {
		return err
	}
	for entered := false; !entered; {
		entered, err = l.enter(a, transport)
		if err != nil {
			return err
		}
		if !entered && !l.awaitRoom(a.io.Context) {
			a.bind(l.ctx)
			return a.refuse(errBacklogFull)
		}
	}
	a.logConnected()
	return nil
}

// enter welcomes an arrival if the backlog has room. A dialer that has heard the welcome
// may dial again, and must not overtake itself, so that is said under the lock.
func (l *Listener) enter(a *arrival, transport string) (bool, error) {
	l.queue.Lock()
	defer l.queue.Unlock()
	if l.backlog.length == maxBacklog && !l.dropEnded() {
		return false, nil
	}
	if err := a.welcome(transport); err != nil {
		return false, err
	}
	next := &unaccepted{conn: newConn()}
	a.start(next.conn, transport)
	l.backlog.push(&next.place, next)
	raise(l.joined)
	if l.backlog.length < maxBacklog {
		raise(l.left)
	}
	return true, nil
}

// dropEnded takes out of the backlog the connections that have ended with nothing to read,
// and reports whether there were any. A server that only has handlers never accepts.
func (l *Listener) dropEnded() (dropped bool) {
	for at := l.backlog.first; at != nil; {
		waiting, s := at.member, at.member.conn.line.session.Load()
		at = at.next
		if s.reason() != nil && !s.hasUnread() {
			l.backlog.remove(&waiting.place)
			dropped = true
		}
	}
	return dropped
}

// awaitRoom returns false if ctx has ended. Nothing tells of a connection that has ended in
// the backlog, so it also returns after a while.
func (l *Listener) awaitRoom(ctx context.Context) bool {
	soon, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	select {
	case <-l.left:
	case <-soon.Done():
	}
	return ctx.Err() == nil
}

// AcceptConn returns the next connection. One whose Dial returned before another's began
// comes first.
func (l *Listener) AcceptConn(ctx context.Context) (*Conn, error) {
	for l.ctx.Err() == nil {
		if c := l.take(); c != nil {
			return c, nil
		}
		select {
		case <-l.joined:
		case <-l.ctx.Done():
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return nil, ErrClosed
}

func (l *Listener) take() *Conn {
	l.queue.Lock()
	defer l.queue.Unlock()
	next := l.backlog.pop()
	if next == nil {
		return nil
	}
	raise(l.left)
	if l.backlog.length > 0 {
		raise(l.joined)
	}
	return next.conn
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

// Close stops listening, and closes the connections that were not accepted. The others go
// on. Closing twice does nothing.
func (l *Listener) Close() (err error) {
	l.once.Do(func() {
		err = l.shut()
		for c := l.take(); c != nil; c = l.take() {
			_ = c.Close() // the program has sent nothing on it that could be lost
		}
	})
	return err
}

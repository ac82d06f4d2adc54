package ucpnet

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/gouct/gouct/ucp"
)

// A Listener is a TCP listener that also takes connections over shared memory and RDMA.
//
// Accept calls the socket's own, so plain connections wait in the kernel's backlog and pass
// through no other goroutine.
type Listener struct {
	socket   *net.TCPListener
	upgrades upgradingListener
	plain    plainTotals
	closing  sync.Once

	mu          sync.Mutex
	changed     sync.Cond
	ready       []net.Conn // taken from the socket or upgraded, and not accepted yet
	accepting   bool       // a call waits in the socket's Accept
	sweepers    int        // who wait for that call to leave
	disturbed   bool       // the socket's deadline is not the program's
	deadline    time.Time
	closed      bool
	mayBeShared bool // the socket, with other processes
}

const (
	// maxReady bounds the connections that wait for Accept in this process.
	maxReady = 4096
	// handOverTime is how long a closed listener keeps them, if its socket may live on.
	handOverTime = time.Second
)

var longAgo = time.Unix(1, 0)

func newListener(socket *net.TCPListener, config Config, mayBeShared bool) *Listener {
	l := &Listener{socket: socket, mayBeShared: mayBeShared}
	l.changed.L = &l.mu
	l.upgrades.start(l, config)
	return l
}

// Accept returns the next connection. For a plain TCP peer it is a *net.TCPConn.
//
// After Wrap or File, the socket may live on in another process. So that no client is
// dropped, Accept then keeps returning the connections that this process had already
// taken from the socket, for a second after Close.
func (l *Listener) Accept() (net.Conn, error) {
	l.mu.Lock()
	for {
		switch {
		case len(l.ready) > 0:
			conn := l.ready[0]
			l.ready[0], l.ready = nil, l.ready[1:]
			l.mu.Unlock()
			return conn, nil
		case l.closed:
			l.mu.Unlock()
			return l.socket.Accept() // for its error
		case l.accepting || l.sweepers > 0:
			l.changed.Wait()
			continue
		}
		conn, err := l.acceptFromSocket()
		switch {
		case errors.Is(err, net.ErrClosed):
			l.mu.Unlock()
			_ = l.Close() // the program may have closed the socket itself
			l.mu.Lock()
		case errors.Is(err, os.ErrDeadlineExceeded) && l.disturbed:
		case err != nil:
			l.mu.Unlock()
			return nil, err
		case !l.upgrades.hold(conn):
			l.mu.Unlock()
			l.plain.record(conn, plainPeer)
			return conn, nil
		}
	}
}

// acceptFromSocket releases the lock while it waits.
func (l *Listener) acceptFromSocket() (*net.TCPConn, error) {
	if l.disturbed {
		l.disturbed = false
		_ = l.socket.SetDeadline(l.deadline) // a closed socket fails below as well
	}
	l.accepting = true
	l.mu.Unlock()
	conn, err := l.socket.AcceptTCP()
	l.mu.Lock()
	l.accepting = false
	l.changed.Broadcast()
	return conn, err
}

// disturb gives the socket a deadline of this package's. The caller holds the lock.
func (l *Listener) disturb(deadline time.Time) {
	l.disturbed = true
	_ = l.socket.SetDeadline(deadline) // fails only once it is closed, when nobody waits
}

// deliver hands a connection to Accept. The caller holds the lock.
func (l *Listener) deliver(conn net.Conn) {
	l.ready = append(l.ready, conn)
	if l.accepting {
		l.disturb(longAgo)
	}
	l.changed.Broadcast()
}

// Close stops listening. Connections that have been accepted go on.
func (l *Listener) Close() error {
	err := l.socket.Close()
	l.closing.Do(func() {
		l.upgrades.stop()
		l.mu.Lock()
		l.closed = true
		handOver := l.mayBeShared && len(l.ready) > 0
		l.changed.Broadcast()
		l.mu.Unlock()
		if handOver {
			time.AfterFunc(handOverTime, l.dropReady)
		} else {
			l.dropReady()
		}
	})
	return err
}

func (l *Listener) dropReady() {
	l.mu.Lock()
	ready := l.ready
	l.ready = nil
	l.mu.Unlock()
	for _, conn := range ready {
		_ = conn.Close() // the program has sent nothing on it
	}
}

// Addr returns the socket's address.
func (l *Listener) Addr() net.Addr { return l.socket.Addr() }

// File returns a copy of the socket, as net.TCPListener's does, to pass to another process.
func (l *Listener) File() (*os.File, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.mayBeShared = true
	return l.socket.File()
}

// SetDeadline sets the deadline of Accept.
func (l *Listener) SetDeadline(t time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.deadline = t
	if l.disturbed && !l.closed {
		return nil // the next wait takes it up
	}
	return l.socket.SetDeadline(t)
}

// Totals adds up the counters of all the listener's connections. Those that stay on TCP
// are counted, but their traffic is not.
func (l *Listener) Totals() ucp.Totals { return l.plain.addTo(l.upgrades.totals()) }

package ucpnet

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucp"
)

// An upgradingListener is the listener's side of the protocol.
type upgradingListener struct {
	*Listener
	config   Config
	upgrader ucp.Upgrader
	ctx      context.Context
	cancel   context.CancelFunc
	tasks    sync.WaitGroup

	// expected is by the dialer's port. The Listener's lock guards it, and its members.
	expected map[uint16]*expectation
}

// An expectation is an announced connection.
type expectation struct {
	question
	until   time.Time
	conn    *net.TCPConn // once it has come
	claimed bool
}

const (
	maxExpected = 4096
	// sweepTime bounds an accept for a connection that another process has taken meanwhile.
	sweepTime = 5 * time.Millisecond
)

var unclaimed = newObstacle(both, "withdrawn", "the peer announced a faster connection, and then did not take it")

func (u *upgradingListener) start(l *Listener, config Config) {
	u.Listener, u.config, u.expected = l, config, map[uint16]*expectation{}
	u.upgrader.Config = config.forUCP()
	u.ctx, u.cancel = context.WithCancel(context.Background())
	if !config.NoSharedMemory {
		u.listenLocally()
	}
	if !config.NoRDMA {
		u.listenOnFabric()
	}
}

func (u *upgradingListener) stop() {
	u.mu.Lock()
	u.cancel()
	for _, e := range u.expected {
		u.extend(e, longAgo)
	}
	u.mu.Unlock()
	u.tasks.Wait()
	if err := u.upgrader.Close(); err != nil {
		u.config.logger().Warn("ucpnet: closing a listener", "error", err)
	}
}

func (u *upgradingListener) totals() ucp.Totals { return u.upgrader.Totals() }

// answer answers all questions but again.
func (u *upgradingListener) answer(q question) answer {
	if q.verb == announce && !u.serves(q) {
		return no
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	e := u.expected[q.from.Port()]
	switch {
	case u.ctx.Err() != nil:
	case q.verb == hello:
		return yes
	case q.verb == announce:
		return u.expect(q)
	case e == nil || e.nonce != q.nonce || e.claimed:
	case q.verb == claim && u.arrived(e, q):
		e.claimed = true
		u.extend(e, time.Now().Add(10*u.config.patience()))
		return yes
	default:
		u.forget(e)
	}
	return no
}

// serves reports whether a connection to the announced address can come here.
func (u *upgradingListener) serves(q question) bool {
	own, to := canonical(u.Addr()), q.to.Addr()
	if own.Addr().IsUnspecified() {
		return own.Port() == q.to.Port() && isLocal(to)
	}
	return own.Port() == q.to.Port() && (own.Addr() == to || to.IsUnspecified() && own.Addr().IsLoopback())
}

// Everything below needs the lock, unless it says otherwise.

func (u *upgradingListener) expect(q question) answer {
	now := time.Now()
	if len(u.expected) == maxExpected {
		for _, e := range u.expected {
			if e.until.Before(now) {
				u.forget(e)
			}
		}
	}
	taken := u.expected[q.from.Port()]
	if taken != nil && taken.until.After(now) || len(u.expected) == maxExpected || len(u.ready) >= maxReady {
		return no
	}
	u.expected[q.from.Port()] = &expectation{question: q, until: now.Add(2 * u.config.patience())}
	return yes
}

func (u *upgradingListener) extend(e *expectation, until time.Time) {
	e.until = until
	if e.conn != nil {
		_ = e.conn.SetReadDeadline(until) // its watcher has it open
	}
}

// forget lets the connection, if it has come or still does, go to the program as it is.
func (u *upgradingListener) forget(e *expectation) {
	u.extend(e, longAgo)
	if u.expected[e.from.Port()] == e {
		delete(u.expected, e.from.Port())
	}
}

// hold reports whether it has taken over a connection, as one that was announced.
func (u *upgradingListener) hold(conn *net.TCPConn) bool {
	if len(u.expected) == 0 || u.ctx.Err() != nil {
		return false
	}
	e := u.expected[canonical(conn.RemoteAddr()).Port()]
	if e == nil || e.conn != nil {
		return false
	}
	if e.until.Before(time.Now()) {
		u.forget(e)
		return false
	}
	e.conn = conn
	u.extend(e, e.until)
	u.tasks.Go(func() { u.watch(e, conn) })
	return true
}

// arrived reports whether the claimed connection has come to this listener. The dialer's
// connect has returned, so if it is not in the socket's backlog now, it has gone elsewhere.
func (u *upgradingListener) arrived(e *expectation, q question) bool {
	u.sweepers++
	for u.accepting && e.conn == nil {
		u.disturb(longAgo)
		u.changed.Wait()
	}
	for e.conn == nil && len(u.ready) < maxReady && u.ctx.Err() == nil && u.hasBacklog() {
		u.disturb(time.Now().Add(sweepTime))
		conn, err := u.socket.AcceptTCP()
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			break // Accept will meet it too
		}
		if err == nil && !u.hold(conn) {
			u.plain.record(conn, plainPeer)
			u.deliver(conn)
		}
	}
	u.sweepers--
	u.changed.Broadcast()
	return e.conn != nil && e.until.After(time.Now()) && canonical(e.conn.RemoteAddr()) == q.from && canonical(e.conn.LocalAddr()) == q.to
}

func (u *upgradingListener) hasBacklog() (waits bool) {
	control(u.socket, func(fd int) { waits = isReadable(fd) })
	return waits
}

// watch upgrades a held connection if it begins with its nonce, and else gives it to the
// program with nothing read or written. It takes the lock itself.
func (u *upgradingListener) watch(e *expectation, conn *net.TCPConn) {
	err := awaitPrefix(conn, e.nonce[:])
	u.mu.Lock()
	for errors.Is(err, os.ErrDeadlineExceeded) && e.until.After(time.Now()) { // it was claimed just then
		u.mu.Unlock()
		err = awaitPrefix(conn, e.nonce[:])
		u.mu.Lock()
	}
	claimed := e.claimed
	e.conn = nil
	u.forget(e)
	u.mu.Unlock()
	_ = conn.SetReadDeadline(time.Time{}) // it is open
	switch {
	case err == nil && claimed:
		_, _ = io.ReadFull(conn, make([]byte, len(e.nonce))) // it has been seen, and the handshake meets any error too
		_ = u.upgrade(conn)
	case errors.Is(err, unix.ECONNRESET) || claimed && u.ctx.Err() != nil:
		_ = conn.Close() // the dialer starts over
	default:
		u.plain.record(conn, unclaimed)
		u.mu.Lock()
		defer u.mu.Unlock()
		u.deliver(conn)
	}
}

// upgrade runs ucp's handshake, which logs and counts its failures. It takes the lock itself.
func (u *upgradingListener) upgrade(socket net.Conn) error {
	conn, err := u.upgrader.Server(u.ctx, socket)
	if err != nil {
		return err
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.deliver(&fastConn{stream: conn})
	return nil
}

var errOtherBytes = errors.New("the stream begins with something else")

// awaitPrefix returns nil once conn's stream is seen to begin with prefix. It takes no byte.
func awaitPrefix(conn *net.TCPConn, prefix []byte) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	seen := make([]byte, len(prefix))
	ended := raw.Read(func(fd uintptr) bool {
		var n int
		n, _, err = unix.Recvfrom(int(fd), seen, unix.MSG_PEEK)
		if err == nil && (n == 0 || !bytes.HasPrefix(prefix, seen[:n])) {
			err = errOtherBytes
		}
		return n == len(prefix) || err != nil && !errors.Is(err, unix.EAGAIN)
	})
	if ended != nil {
		return ended
	}
	return err
}

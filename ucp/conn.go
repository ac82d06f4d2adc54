package ucp

import (
	"cmp"
	"context"
	"crypto/tls"
	"io"
	"net"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// A Conn is a connection to one peer. It is a net.Conn, and also carries tagged messages,
// active messages, calls and access to the peer's memory. None of these kinds of traffic
// blocks another.
//
// If the program drops a Conn without closing it, the garbage collector closes it. The
// exception is a Conn that has handlers, or on which Share was called, which stays open
// until the peer has gone.
type Conn struct {
	allocator
	line *line
}

var _ net.Conn = (*Conn)(nil)

// A line is all of a Conn that must be reachable when the Conn itself no longer is.
type line struct {
	session          atomic.Pointer[session] // nil only while a Mesh has not connected
	member           *meshPeer               // if it is a Mesh's
	reading, writing deadline
	closed           atomic.Bool
	cleanup          runtime.Cleanup
}

func newConn() *Conn {
	l := new(line)
	l.reading.nudge = func() { l.nudge(false) }
	l.writing.nudge = func() { l.nudge(true) }
	c := &Conn{line: l}
	l.cleanup = runtime.AddCleanup(c, func(l *line) { _ = l.close(nil) }, l) //nolint:staticcheck // see close
	return c
}

func (l *line) nudge(writers bool) {
	if l.member != nil {
		l.member.nudge()
	}
	if s := l.session.Load(); s != nil && writers {
		s.nudge()
	} else if s != nil {
		s.in.nudge()
	}
}

// current returns the session for a call. For a Mesh, it may have to connect first.
func (l *line) current(lim limit) (*session, error) {
	if l.member == nil {
		return l.session.Load(), nil
	}
	return l.member.session(lim)
}

// report is how every call on a session returns. Being called last, it also keeps the Conn
// from being collected during the call.
func (c *Conn) report(s *session, err error) error {
	if err != nil && c.line.member != nil {
		c.line.member.reported(s, err)
	}
	runtime.KeepAlive(c)
	return err
}

// close is Close or, with a context, Shutdown.
func (l *line) close(shutdown context.Context) error {
	if l.closed.Swap(true) {
		if shutdown != nil {
			return ErrClosed
		}
		return nil
	}
	l.cleanup.Stop()
	// The timers stop last, or a call whose deadline has passed could slip in before the close.
	defer l.reading.set(time.Time{})
	defer l.writing.set(time.Time{})
	if l.member != nil {
		l.member.close()
	}
	if s := l.session.Load(); s != nil {
		return s.close(shutdown)
	}
	return nil
}

// Close interrupts all calls and returns at once, as a socket's does. What has been sent
// is still delivered, even if the program exits next. Close returns an error if some of it
// is already known to be lost. Closing twice does nothing.
func (c *Conn) Close() error { return c.line.close(nil) } //nolint:staticcheck // see close

// Shutdown is Close, but waits until the peer confirms that it holds all that was sent, and
// returns an error if it does not. If ctx ends first, delivery goes on as after Close.
func (c *Conn) Shutdown(ctx context.Context) error { return c.line.close(ctx) }

// Err returns why the connection has ended, or nil if it has not.
func (c *Conn) Err() error {
	s := c.line.session.Load()
	if s == nil {
		return c.line.member.failure()
	}
	if err := s.reason(); err != nil || s.mayAccess() == nil {
		return err
	}
	return cmp.Or(s.reason(), ErrPeerClosed) // whose goodbye is on its way
}

// Wait returns when the connection has ended and its handlers have run, with the reason:
// ErrPeerClosed, ErrClosed or a failure. A handler must not call it.
func (c *Conn) Wait(ctx context.Context) error {
	s, err := c.line.current(ctx)
	if err != nil {
		return err
	}
	return c.report(s, s.awaitEnd(ctx))
}

// Read reads from the connection's byte stream. As on a socket, it returns io.EOF once the
// peer has called CloseWrite or Close, or has exited. Err tells these apart. As io.Reader
// allows, it may change all of buf, even beyond the bytes that it reports.
func (c *Conn) Read(buf []byte) (n int, err error) {
	s, err := c.line.current(&c.line.reading)
	if err == nil {
		n, err = s.readStream(&c.line.reading, buf)
	}
	if err == nil || err == io.EOF { //nolint:errorlint // only the bare one ends a stream
		return n, c.report(s, err)
	}
	return n, c.streamError("read", c.report(s, err))
}

// Write writes to the connection's byte stream. Concurrent Writes do not interleave.
func (c *Conn) Write(buf []byte) (n int, err error) {
	s, err := c.line.current(&c.line.writing)
	if err == nil {
		n, err = s.writeStream(&c.line.writing, buf)
	}
	return n, c.streamError("write", c.report(s, err))
}

// CloseWrite ends the stream in this direction, after the Writes that have returned.
// Messages, calls and remote access go on.
func (c *Conn) CloseWrite() error {
	s, err := c.line.current(&c.line.writing)
	if err == nil {
		err = s.closeStream()
	}
	return c.streamError("close", c.report(s, err))
}

func (c *Conn) streamError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: "ucp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// SetDeadline sets the deadline of Read and Write. Other calls take a context.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline sets the deadline of Read.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(&c.line.reading, t) }

// SetWriteDeadline sets the deadline of Write.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(&c.line.writing, t) }

func (c *Conn) setDeadline(d *deadline, t time.Time) error {
	if c.line.closed.Load() {
		return c.streamError("set", ErrClosed)
	}
	d.set(t)
	return nil
}

// Masks for Recv: a message matches if its tag and the receive's agree in the bits of the mask.
const (
	ExactTag = tagmatch.Exact
	AnyTag   = uint64(0)
)

// Received describes a tagged message.
type Received struct {
	Tag uint64
	Len int
}

// Send sends buf as a message with the given tag, and returns when it has left this
// process. A message that does not fit in the peer's window waits until there is room, or
// until a Recv matches it. If Send returns its context's error, the message is not
// delivered.
func (c *Conn) Send(ctx context.Context, tag uint64, buf []byte) error {
	return c.send(ctx, wire.TagChannel, tag, buf, false)
}

// SendSync is Send, but returns only after a receive has matched the message.
func (c *Conn) SendSync(ctx context.Context, tag uint64, buf []byte) error {
	return c.send(ctx, wire.TagChannel, tag, buf, true)
}

// SendActive is like Send, but the message goes to the peer's handler for id in
// Config.Handlers.
func (c *Conn) SendActive(ctx context.Context, id uint16, buf []byte) error {
	return c.send(ctx, wire.ActiveChannel, uint64(id), buf, false)
}

func (c *Conn) send(ctx context.Context, channel wire.Channel, key uint64, data []byte, sync bool) error {
	s, err := c.line.current(ctx)
	if err != nil {
		return err
	}
	if !sync && s.sendDirect(ctx, channel, key, data) {
		return c.report(s, nil)
	}
	defer pin(data).unpin()
	return c.report(s, s.send(ctx, &outgoing{channel: channel, key: key, data: data, sync: sync}))
}

// Recv receives into buf the oldest message whose tag equals tag in the bits that are set
// in mask. Use [ExactTag] or [AnyTag] as the mask to compare all bits or none.
//
// If the message is longer than buf, Recv stores its beginning and returns an error that
// matches io.ErrShortBuffer. If Recv returns its context's error, it has consumed no
// message, but may have changed buf.
func (c *Conn) Recv(ctx context.Context, tag, mask uint64, buf []byte) (Received, error) {
	tag, data, err := c.recv(ctx, tag, mask, buf, -1)
	return Received{tag, len(data)}, err
}

// RecvNew is like Recv, but returns the message's tag and a new slice that holds the
// message, up to limit bytes.
func (c *Conn) RecvNew(ctx context.Context, tag, mask uint64, limit int) (uint64, []byte, error) {
	return c.recv(ctx, tag, mask, nil, max(limit, 0))
}

func (c *Conn) recv(ctx context.Context, tag, mask uint64, buf []byte, sizeLimit int) (uint64, []byte, error) {
	s, err := c.line.receiving(ctx, tag, mask)
	if err != nil {
		return 0, nil, err
	}
	tag, buf, err = s.recv(ctx, tag, mask, buf, sizeLimit)
	return tag, buf, c.report(s, err)
}

// receiving is current, but does not connect for a message that has arrived already.
func (l *line) receiving(lim limit, tag, mask uint64) (*session, error) {
	if s := l.session.Load(); s != nil && (l.member == nil || l.member.spent.Load() && s.keeps(tag, mask)) {
		return s, nil
	}
	return l.current(lim)
}

// Probe describes the message that Recv would match now, if there is one.
func (c *Conn) Probe(tag, mask uint64) (Received, bool) {
	if c.line.member != nil {
		c.line.member.startConnecting()
	}
	if s := c.line.session.Load(); s != nil {
		return s.probe(tag, mask)
	}
	return Received{}, false
}

// Abandon discards the next message with this tag that no Recv is waiting for, whether or
// not it has arrived yet. Call it when you stop waiting for a reply, which would
// otherwise take up room in the window forever. Each call discards one message.
func (c *Conn) Abandon(tag uint64) {
	if s := c.line.session.Load(); s != nil {
		s.abandon(tag)
	}
}

// Call sends a request to the peer's handler for id in Config.Calls. It stores the answer
// in reply, and returns its length. Any number of calls can be in progress at once.
//
// If the handler returns an error, Call returns a [*CallError]. If the answer is longer
// than reply, Call stores its beginning and returns an error that matches
// io.ErrShortBuffer. If ctx ends, the handler's context is canceled, and a late answer is
// dropped.
func (c *Conn) Call(ctx context.Context, id uint16, request, reply []byte) (int, error) {
	s, err := c.line.current(ctx)
	if err != nil {
		return 0, err
	}
	defer pin(request).unpin()
	defer pin(reply).unpin()
	n, err := s.call(ctx, id, request, reply)
	return n, c.report(s, err)
}

// Path reports the connection's transport, and why no faster one was used. For a
// connection of a Mesh, it is empty until the connection has been made.
func (c *Conn) Path() Path {
	if s := c.line.session.Load(); s != nil {
		return s.currentPath()
	}
	return Path{}
}

// TLS describes the peer's certificate and the encryption. It returns nil without Config.TLS.
func (c *Conn) TLS() *tls.ConnectionState {
	if s := c.line.session.Load(); s != nil {
		return s.tls
	}
	return nil
}

// LocalAddr returns this end of the TCP connection that set the connection up.
func (c *Conn) LocalAddr() net.Addr {
	if s := c.line.session.Load(); s != nil {
		return s.local
	}
	return c.line.member.mesh.socket.Addr()
}

// RemoteAddr returns the other end.
func (c *Conn) RemoteAddr() net.Addr {
	if s := c.line.session.Load(); s != nil {
		return s.remote
	}
	return rankAddr(c.line.member.rank)
}

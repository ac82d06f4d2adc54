package ucx

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A stream holds the bytes that ucp_stream_send_nbx has sent and Read has not taken.
type stream struct {
	reading, writing            sync.Mutex // one call of each at a time
	readDeadline, writeDeadline streamDeadline
	wake                        signal

	mu       sync.Mutex
	unread   buffers.Queue
	readable atomic.Bool
}

func (l *link) onStream(f *wire.Frame) error {
	c, err := l.connNamed(f.Endpoint)
	if err != nil {
		return err
	}
	s := &c.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case c.closed.Load():
		return nil
	case c.link.full():
		return errFull
	}
	s.unread.Append(f.Data)
	c.link.charge(len(f.Data))
	s.readable.Store(s.unread.Len() > 0)
	s.wake.raise()
	return nil
}

// Read reads the peer's stream. It returns io.EOF once the peer has closed in good
// order and all is read.
func (c *Conn) Read(buf []byte) (int, error) {
	s := &c.stream
	s.reading.Lock()
	defer s.reading.Unlock()
	ctx := s.readDeadline.context()
	err := ctx.Err()
	if err == nil && len(buf) > 0 {
		err = c.link.await(ctx, c, s.wake, s.readable.Load)
	}
	switch {
	case c.closed.Load():
		return 0, ErrClosed
	case errors.Is(err, ErrPeerClosed):
		return 0, io.EOF
	case err != nil:
		return 0, streamError(err)
	}
	return c.takeUnread(func(q *buffers.Queue) { q.Read(buf) }), nil
}

// takeUnread returns how many bytes take has removed.
func (c *Conn) takeUnread(take func(*buffers.Queue)) int {
	s := &c.stream
	s.mu.Lock()
	n := s.unread.Len()
	take(&s.unread)
	n -= s.unread.Len()
	s.readable.Store(s.unread.Len() > 0)
	s.mu.Unlock()
	c.link.refund(n)
	c.worker.retry(errFull)
	return n
}

// Write writes to the stream that the peer reads with ucp_stream_recv_nbx.
func (c *Conn) Write(buf []byte) (int, error) {
	s := &c.stream
	s.writing.Lock()
	defer s.writing.Unlock()
	n, err := c.sendParts(s.writeDeadline.context(), &wire.Frame{ID: wire.Stream, Endpoint: c.peerID}, buf)
	return n, streamError(err)
}

func streamError(err error) error {
	if errors.Is(err, context.Canceled) {
		return os.ErrDeadlineExceeded
	}
	return err
}

// SetDeadline sets the deadlines of Read and Write.
func (c *Conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

// SetReadDeadline sets the deadline of Read.
func (c *Conn) SetReadDeadline(t time.Time) error {
	c.stream.readDeadline.set(t)
	return nil
}

// SetWriteDeadline sets the deadline of Write.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	c.stream.writeDeadline.set(t)
	return nil
}

// A streamDeadline is a context whose end can be moved.
type streamDeadline struct {
	mu     sync.Mutex
	ctx    context.Context
	cancel context.CancelFunc
	timer  *time.Timer
}

func (d *streamDeadline) context() context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ctx == nil {
		d.ctx, d.cancel = context.WithCancel(context.Background())
	}
	return d.ctx
}

func (d *streamDeadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	fired := d.timer != nil && !d.timer.Stop()
	if fired || d.ctx == nil || d.ctx.Err() != nil {
		d.ctx, d.cancel = context.WithCancel(context.Background())
	}
	d.timer = nil
	if left := time.Until(t); left > 0 {
		d.timer = time.AfterFunc(left, d.cancel)
	} else if !t.IsZero() {
		d.cancel()
	}
}

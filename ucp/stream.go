package ucp

import (
	"cmp"
	"context"
	"io"
	"net"
	"os"
	"slices"
	"time"
)

var _ net.Conn = (*Conn)(nil)

// Read reads from the connection's byte stream. It returns io.EOF after the
// peer's CloseWrite or Close, and an error that matches ucs.ErrPeerFailed if the
// peer died.
func (c *Conn) Read(buf []byte) (int, error) {
	w := c.begin()
	if c.reading.expired {
		return c.finishStream(&c.reading, w, os.ErrDeadlineExceeded)
	}
	return c.finishStream(&c.reading, w, c.ep.Read(buf, &w.Request))
}

// Write writes to the connection's byte stream. Concurrent Writes do not
// interleave.
func (c *Conn) Write(buf []byte) (int, error) {
	w := c.begin()
	if c.writing.expired {
		return c.finishStream(&c.writing, w, os.ErrDeadlineExceeded)
	}
	return c.finishStream(&c.writing, w, c.ep.Write(buf, &w.Request))
}

// CloseWrite ends the stream in this direction, after the Writes before it. It
// does not wait. Messages and remote access go on.
func (c *Conn) CloseWrite() error {
	w := c.begin()
	defer c.end(w)
	if err := c.ep.CloseWrite(&w.Request); err != nil {
		return c.streamError("close", err)
	}
	return nil
}

// finishStream is finish for a call that obeys a deadline.
func (c *Conn) finishStream(d *deadline, w *waiter, err error) (n int, _ error) {
	if err == nil {
		if w.expired = false; w.Pending() {
			d.waiters = append(d.waiters, w)
			c.shard.wait(context.Background(), w)
			d.forget(w)
		}
		if n, err = w.Len(), w.Err(); err != nil && w.expired {
			err = os.ErrDeadlineExceeded
		}
	}
	if err != nil {
		op := "write"
		if d == &c.reading {
			op = "read"
		}
		err = c.streamError(op, err)
	}
	c.end(w)
	return n, err
}

func (c *Conn) streamError(op string, err error) error {
	if err = cmp.Or(c.closed, err); err == io.EOF { //nolint:errorlint // only the bare one ends a stream
		return err
	}
	return &net.OpError{Op: op, Net: "ucp", Source: c.local, Addr: c.remote, Err: err}
}

// SetDeadline sets the deadline of Read and Write. Other calls take a context.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadlines(t, &c.reading, &c.writing) }

// SetReadDeadline sets the deadline of Read.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.reading) }

// SetWriteDeadline sets the deadline of Write.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writing) }

func (c *Conn) setDeadlines(t time.Time, deadlines ...*deadline) error {
	s := c.shard
	s.lock()
	defer s.mu.Unlock()
	if c.closed != nil {
		return c.streamError("set", ErrClosed)
	}
	for _, d := range deadlines {
		d.set(s, t)
	}
	return nil
}

// A deadline cancels the calls in one direction of the stream. It does not move
// the worker on, so it wakes them itself.
type deadline struct {
	at      time.Time
	expired bool
	timer   *time.Timer
	waiters []*waiter
}

func (d *deadline) forget(w *waiter) {
	last := len(d.waiters) - 1
	if d.waiters[last] != w {
		i := slices.Index(d.waiters, w)
		copy(d.waiters[i:], d.waiters[i+1:])
	}
	d.waiters = d.waiters[:last]
}

func (d *deadline) set(s *shard, t time.Time) {
	d.stop()
	d.at, d.expired = t, false
	d.check(s)
}

func (d *deadline) stop() {
	if d.at = (time.Time{}); d.timer != nil {
		d.timer.Stop()
	}
}

func (d *deadline) check(s *shard) {
	if d.at.IsZero() {
		return
	}
	switch left := time.Until(d.at); {
	case left <= 0:
		d.expire()
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		d.timer = time.AfterFunc(left, func() {
			s.lock()
			defer s.mu.Unlock()
			d.check(s)
		})
	}
}

func (d *deadline) expire() {
	d.expired = true
	// Newest first, or canceling one Write would start the next.
	for _, w := range slices.Backward(d.waiters) {
		if w.Pending() {
			w.expired, w.Done = true, nil
			w.Cancel()
			w.wake(nil)
		}
	}
}

package ucp

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A blocking call is begin, posting an operation on its waiter, await and end.
// Most finish at once in tens of nanoseconds, so they defer nothing: no code of
// the user's runs under the lock.

// begin locks the shard for one call, and returns its waiter.
func (c *Conn) begin() *waiter {
	s := c.shard
	if !s.mu.TryLock() {
		s.contend()
	}
	if c.connect != nil {
		c.startConnecting()
	}
	return s.next
}

func (c *Conn) startConnecting() {
	if connect := c.connect; c.closed == nil {
		c.connect = nil
		connect()
	}
}

// end undoes begin.
func (c *Conn) end(w *waiter) {
	s := c.shard
	if w != s.next || w.Pending() {
		s.putWaiter(w)
	} else {
		w.Release()
	}
	if s.calls++; s.calls == ladenCalls {
		s.laden.Store(true)
	}
	if s.needsRelief() {
		s.relieve()
	}
	s.mu.Unlock()
}

// succeeded reports whether w's operation, given the error of posting it, has.
func (w *waiter) succeeded(posted error) bool { return posted == nil && !w.Pending() && w.Err() == nil }

// finish is await and end.
func (c *Conn) finish(ctx context.Context, w *waiter, err error) error {
	if !w.succeeded(err) {
		err = c.await(ctx, w, err)
	}
	c.end(w)
	return err
}

// await returns the outcome of w's operation, given the error of posting it.
func (c *Conn) await(ctx context.Context, w *waiter, err error) error {
	if err == nil {
		if w.Pending() {
			if c.shard.wait(ctx, w); w.Pending() {
				return c.cancel(ctx, w)
			}
		}
		if err = w.Err(); err == nil {
			return nil
		}
	}
	return cmp.Or(c.closed, err)
}

// awaitOrLeave is await for an operation that has no buffer of the caller's, and
// so can be left to end alone.
func (c *Conn) awaitOrLeave(ctx context.Context, w *waiter, err error) error {
	if err == nil && w.Pending() {
		if c.shard.wait(ctx, w); w.Pending() {
			w.Cancel()
			return ctx.Err()
		}
	}
	return c.await(ctx, w, err)
}

// cancel gets the buffer of an operation back. If that finishes meanwhile, its
// own outcome stands, so that no message is lost.
func (c *Conn) cancel(ctx context.Context, w *waiter) error {
	if w.Cancel(); w.Pending() {
		timeout := c.node.config.CancelTimeout
		if !c.shard.waitFor(timeout, w) {
			c.ep.Abort(fmt.Errorf("%w: it held on to a canceled operation for %v", ucs.ErrPeerFailed, timeout))
			c.shard.wait(context.Background(), w)
			return ctx.Err()
		}
	}
	if errors.Is(w.Err(), ucs.ErrCanceled) {
		return ctx.Err()
	}
	return w.Err()
}

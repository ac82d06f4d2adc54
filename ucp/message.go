package ucp

import (
	"context"
	"errors"
	"io"

	"github.com/gouct/gouct/tagmatch"
)

// Masks for Recv: a message matches if its tag and the receive's agree in the
// bits of the mask.
const (
	ExactTag = tagmatch.Exact
	AnyTag   = uint64(0)
)

// Received describes a tagged message.
type Received struct {
	Tag uint64
	Len int
}

// Send sends buf under a tag. It returns when buf may be reused, which for more
// than 8 KiB may be only after the peer has asked for the message. If it returns
// its context's error, the message was not delivered, or the connection is broken.
func (c *Conn) Send(ctx context.Context, tag uint64, buf []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := c.begin()
	defer c.end(w)
	return c.await(ctx, w, c.ep.Send(tag, buf, &w.Request))
}

// SendSync is Send, but returns only after a receive has matched the message.
func (c *Conn) SendSync(ctx context.Context, tag uint64, buf []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := c.begin()
	defer c.end(w)
	return c.await(ctx, w, c.ep.SendSync(tag, buf, &w.Request))
}

// Recv receives the oldest matching message into buf. Of one that is too long it
// keeps the start, and returns an error that matches io.ErrShortBuffer. If it
// returns its context's error, it took no message, or the connection is broken.
func (c *Conn) Recv(ctx context.Context, tag, mask uint64, buf []byte) (Received, error) {
	if err := ctx.Err(); err != nil {
		return Received{}, err
	}
	w := c.begin()
	defer c.end(w)
	posted := c.inbox.Recv(tag, mask, buf, &w.Request)
	if err := c.await(ctx, w, posted); err != nil {
		return partial(w, err), err
	}
	return Received{w.Tag(), w.Len()}, nil
}

// RecvNew is Recv into a new slice as long as the message, up to limit bytes. It
// returns the message's tag too.
func (c *Conn) RecvNew(ctx context.Context, tag, mask uint64, limit int) (uint64, []byte, error) {
	if err := ctx.Err(); err != nil {
		return 0, nil, err
	}
	w := c.begin()
	defer c.end(w)
	err := c.await(ctx, w, c.inbox.RecvNew(tag, mask, limit, &w.Request))
	if err != nil && !truncated(err) {
		return 0, nil, err
	}
	return w.Tag(), w.Bytes(), err
}

func truncated(err error) bool { return errors.Is(err, io.ErrShortBuffer) }

func partial(w *waiter, err error) Received {
	if truncated(err) {
		return Received{w.Tag(), w.Len()}
	}
	return Received{}
}

// Probe describes the message that Recv would match now, if there is one.
func (c *Conn) Probe(tag, mask uint64) (Received, bool) {
	defer c.end(c.begin())
	if c.node.poller == nil {
		c.node.worker.Progress()
	}
	e, ok := c.inbox.Probe(tag, mask)
	return Received{e.Tag, e.Len}, ok
}

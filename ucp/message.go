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

// Send sends buf under a tag. It returns when buf may be reused. That is only after
// the peer has asked for the message if it is longer than 256 KiB or a quarter of
// the peer's Window, and from a Memory may be so from 16 KiB. If it returns its
// context's error, the message was not delivered, or the connection is broken.
func (c *Conn) Send(ctx context.Context, tag uint64, buf []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := c.begin()
	return c.finish(ctx, w, c.ep.Send(tag, buf, &w.Request))
}

// SendSync is Send, but returns only after a receive has matched the message.
func (c *Conn) SendSync(ctx context.Context, tag uint64, buf []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := c.begin()
	return c.finish(ctx, w, c.ep.SendSync(tag, buf, &w.Request))
}

// Recv receives the oldest matching message into buf. Of one that is too long it
// keeps the start, and returns an error that matches io.ErrShortBuffer. If it
// returns its context's error, it took no message, or the connection is broken.
func (c *Conn) Recv(ctx context.Context, tag, mask uint64, buf []byte) (Received, error) {
	if err := ctx.Err(); err != nil {
		return Received{}, err
	}
	w := c.begin()
	err := c.await(ctx, w, c.inbox.Recv(tag, mask, buf, &w.Request))
	var got Received
	if err == nil || truncated(err) {
		got = Received{w.Tag(), w.Len()}
	}
	c.end(w)
	return got, err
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

// Probe describes the message that Recv would match now, if there is one.
func (c *Conn) Probe(tag, mask uint64) (Received, bool) {
	defer c.end(c.begin())
	if c.shard.poller == nil {
		c.shard.worker.Progress()
	}
	e, ok := c.inbox.Probe(tag, mask)
	return Received{e.Tag, e.Len}, ok
}

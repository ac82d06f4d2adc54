package ucx

import (
	"context"

	"github.com/gouct/gouct/ucx/internal/wire"
)

// Send sends a tagged message. It returns when the kernel has the message, or, for
// one longer than Config.EagerLimit, when a receive has matched it and it has left.
func (c *Conn) Send(ctx context.Context, tag uint64, buf []byte) error {
	if len(buf) > c.worker.config.EagerLimit {
		return c.announce(ctx, &wire.Frame{Tag: tag}, buf)
	}
	if err := c.lock(ctx); err != nil {
		return err
	}
	c.stageEager(&wire.Frame{ID: wire.Tag, Tag: tag}, buf)
	return c.link.drain(ctx, c)
}

// SendSync is Send that returns only once a receive has matched the message.
func (c *Conn) SendSync(ctx context.Context, tag uint64, buf []byte) error {
	if len(buf) > c.worker.config.EagerLimit {
		return c.Send(ctx, tag, buf)
	}
	r := c.newRequest(wire.TagSync, nil, 0)
	defer r.free()
	if err := c.lock(ctx); err != nil {
		return err
	}
	c.stageEager(&wire.Frame{ID: wire.TagSync, Tag: tag, Endpoint: c.peerID, Request: r.id}, buf)
	if err := c.link.drain(ctx, c); err != nil {
		return err
	}
	return r.wait(ctx)
}

// A Message is a tag and its data.
type Message struct {
	Tag uint64
	Buf []byte
}

// SendAll sends messages in order, as Send does, but many in one system call. It
// returns how many are on their way.
func (c *Conn) SendAll(ctx context.Context, messages []Message) (sent int, err error) {
	limit, out := c.worker.config.EagerLimit, &c.link.out
	for sent < len(messages) && err == nil {
		if m := messages[sent]; len(m.Buf) > limit {
			if err = c.Send(ctx, m.Tag, m.Buf); err == nil {
				sent++
			}
		} else if err = c.lock(ctx); err == nil {
			for end := out.staged.Load() + turn; sent < len(messages) && len(messages[sent].Buf) <= limit && out.staged.Load() < end; sent++ {
				c.stageEager(&wire.Frame{ID: wire.Tag, Tag: messages[sent].Tag}, messages[sent].Buf)
			}
			err = c.link.drain(ctx, c)
		}
	}
	return sent, err
}

// stageEager stages a whole message: in the frame that f describes if it fits, and
// otherwise in fragments.
func (c *Conn) stageEager(f *wire.Frame, data []byte) {
	l := c.link
	if len(f.Header)+len(data) <= l.maxData(f.ID) {
		f.Data = data
		l.out.stage(f, true)
		return
	}
	middle := wire.Frame{ID: wire.TagMiddle, Message: c.worker.messages.Add(1), Endpoint: c.peerID}
	switch f.ID {
	case wire.Tag:
		f.ID = wire.TagFirst
	case wire.TagSync:
		f.ID = wire.TagSyncFirst
	default:
		f.ID, middle.ID = wire.ActiveFirst, wire.ActiveMiddle
	}
	f.Size, f.Message, f.Data = uint64(len(data)), middle.Message, data[:min(len(data)-1, l.maxData(f.ID)-len(f.Header))]
	l.out.stage(f, true)
	middle.Offset = uint64(len(f.Data))
	l.out.stageParts(&middle, data[len(f.Data):], l.maxData(middle.ID))
}

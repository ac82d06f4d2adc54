package ucx

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A long message is announced first, and moves once its receiver has a buffer. The
// receiver either reads it by RDMA, or asks the sender to write it. We never offer
// our own buffer for reading.

// announce sends a long message. f has its tag, and an active message's header.
func (c *Conn) announce(ctx context.Context, f *wire.Frame, data []byte) error {
	r := c.newRequest(wire.ReadyToSend, nil, len(data))
	f.ID, f.Endpoint, f.Request, f.Size = wire.ReadyToSend, c.peerID, r.id, r.size
	if err := c.lock(ctx); err != nil {
		r.free()
		return err
	}
	c.link.out.stage(f, false)
	c.link.sendPosted()
	err := r.supply(ctx, data)
	if err != nil && errors.Is(err, ctx.Err()) {
		r.finishLater(data)
	} else {
		r.free()
	}
	return err
}

// supply sends each part of data that the receiver asks for. After an error it can
// be called again.
func (r *request) supply(ctx context.Context, data []byte) error {
	c := r.conn
	for {
		if err := c.link.await(ctx, c, r.wake, func() bool { return r.wanting.Load() || r.done.Load() }); err != nil {
			return err
		}
		if r.done.Load() {
			return r.err
		}
		r.mu.Lock()
		part := r.wanted[0]
		r.mu.Unlock()
		n, err := c.sendPart(ctx, &part, data[part.Offset:][:part.Size])
		r.mu.Lock()
		if uint64(n) == part.Size {
			r.wanted = r.wanted[1:]
			r.wanting.Store(len(r.wanted) > 0)
		} else {
			r.wanted[0].Offset += uint64(n)
			r.wanted[0].Size -= uint64(n)
		}
		r.advance(uint64(n))
		r.mu.Unlock()
		if err != nil {
			return err
		}
	}
}

// sendPart answers one ReadyToReceive, and returns how much of data need not be sent again.
func (c *Conn) sendPart(ctx context.Context, part *wire.Frame, data []byte) (int, error) {
	if key, err := wire.ParseKey(part.Data); err == nil && part.Address != 0 && (key.Type == wire.HostMemory || c.reaches(key, nil)) {
		remote := Remote{conn: c, address: part.Address, size: len(data), key: key}
		if err := c.move(ctx, Put, []Span{{Buf: data, Remote: &remote}}, nil); err != nil {
			return 0, err
		}
		return len(data), c.finishWith(ctx, &wire.Frame{ID: wire.AckToPut, Request: part.Answer, Size: part.Size})
	}
	return c.sendParts(ctx, &wire.Frame{ID: wire.RendezvousData, Request: part.Answer, Offset: part.Offset}, data)
}

// finishWith sends a short frame even if ctx has ended, and waits for it to leave.
func (c *Conn) finishWith(ctx context.Context, f *wire.Frame) error {
	c.link.out.mu.Lock()
	c.link.out.stage(f, false)
	return c.link.drain(ctx, c)
}

// finishLater sends a copy of a message whose caller has given up, since the protocol
// cannot take an announcement back.
func (r *request) finishLater(data []byte) {
	c, size := r.conn, int64(len(data))
	if c.abandoned.Add(size) > int64(c.worker.config.Window) {
		c.abort(fmt.Errorf("%w: sends of more than Config.Window (%d bytes) were given up before the peer took them",
			ucs.ErrCanceled, c.worker.config.Window))
		r.free()
		return
	}
	data = bytes.Clone(data)
	go func() {
		_ = r.supply(context.Background(), data) // nobody is left to tell
		r.free()
		c.abandoned.Add(-size)
	}()
}

// An offer is a sender's request that waits for us: a long message, or a synchronous one.
type offer struct {
	conn    *Conn
	request uint64
	size    int
	address uint64
	key     wire.Key
}

func (l *link) offerIn(f *wire.Frame) (o offer, err error) {
	o = offer{request: f.Request, size: int(f.Size), address: f.Address}
	if o.conn, err = l.connNamed(f.Endpoint); err != nil {
		return o, err
	}
	if f.ID == wire.ReadyToSend && f.Address != 0 && len(f.Data) > 0 {
		o.key, err = wire.ParseKey(f.Data)
	}
	return o, err
}

// dismiss tells the sender that we need nothing more of it.
func (o *offer) dismiss(status wire.Status) { o.conn.link.post(o.dismissal(status)) }

func (o *offer) dismissal(status wire.Status) *wire.Frame {
	return &wire.Frame{ID: wire.AckToSender, Request: o.request, Status: status, Size: uint64(o.size)}
}

// waitOnLink is wait, but goes on after Close for as long as the link does.
func (r *request) waitOnLink(ctx context.Context) error {
	c := r.conn
	if err := c.link.await(ctx, nil, r.wake, r.done.Load); err != nil {
		return cmp.Or(c.Err(), err)
	}
	return r.err
}

// take brings an announced message into buf. One that does not fit is dropped.
func (o *offer) take(ctx context.Context, buf []byte) error {
	if o.size == 0 || o.size > len(buf) {
		o.dismiss(wire.StatusOK)
		return nil
	}
	c, buf := o.conn, buf[:o.size]
	if err := c.Err(); err != nil {
		o.dismiss(wire.StatusCanceled)
		return err
	}
	if c.reaches(o.key, nil) {
		batch := new(rdmaBatch)
		err := c.startRDMA(ctx, batch, Get, buf, nil, o.address, o.key)
		err = cmp.Or(batch.wait(), err)
		switch {
		case err == nil:
			o.dismiss(wire.StatusOK)
			return nil
		case !errors.Is(err, errUnregistered):
			o.dismiss(wire.StatusCanceled)
			return err
		}
	}
	window, err := c.expose(buf)
	if err != nil {
		o.dismiss(wire.StatusCanceled)
		return err
	}
	r := c.newRequest(wire.ReadyToReceive, buf, o.size)
	c.link.post(&wire.Frame{ID: wire.ReadyToReceive, Request: o.request, Answer: r.id, Address: window.address, Size: r.size, Data: window.Key()})
	// The window must outlast a Close. A write to a closed one would end the link, and with
	// it the delivery of what this side has sent.
	err = r.waitOnLink(ctx)
	if err == nil || r.done.Load() || c.link.err() != nil {
		r.free()
		return errors.Join(err, window.Close())
	}
	// The sender will go on, so let the rest fall into nothing.
	r.mu.Lock()
	r.buf = nil
	r.mu.Unlock()
	err = errors.Join(err, window.hollow())
	go func() {
		_ = r.waitOnLink(context.Background())
		r.free()
		_ = window.Close() // it has no registration left to fail
	}()
	return err
}

package soak

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucx"
)

// ucxAPI runs the soak through package ucx, with a worker of ours at both ends.
type ucxAPI struct {
	*actor
	worker   *ucx.Worker
	listener *ucx.Listener
	address  []byte
}

func newUCXAPI(a *actor, c casting) *ucxAPI {
	config := ucx.Config{
		Interfaces: []string{cmp.Or(c.Device.Interface, "lo")}, NoRDMA: true, PeerErrorMode: true,
		Handlers:   map[uint16]ucx.Handler{0: func(_ *ucx.Conn, _, data []byte) { a.receive(data) }},
		EagerLimit: pick(rand.New(rand.NewPCG(c.Seed, 0)), 0, 4<<10), CancelTimeout: forever, CloseTimeout: forever,
	}
	if c.Device.Transport != "tcp" {
		config.NoRDMA, config.Cards = false, []string{c.Device.Name}
		config.Port.AckTimeout = timeout / 8
	}
	worker, err := ucx.NewWorker(config)
	require.NoError(a.node.T, err)
	listener, err := worker.Listen(cmp.Or(c.Device.Address, anyPort))
	require.NoError(a.node.T, err)
	address, err := worker.Address()
	require.NoError(a.node.T, err)
	return &ucxAPI{a, worker, listener, address}
}

func (u *ucxAPI) open(e *end) (offer, error) {
	c := &ucxConn{messaging: messaging{blocking: blocking{end: e}}, api: u}
	e.carrier = c
	if c.byAddress() {
		return offer{Address: u.address}, nil
	}
	return offer{Address: []byte(u.listener.Addr().String())}, nil
}

// close ends the lanes first, since the worker takes their memory with it.
func (u *ucxAPI) close() error {
	for _, e := range u.allEnds() {
		u.check(e.carrier.close(), "closing a connection")
	}
	return u.worker.Close()
}

// A ucxConn carries one end through package ucx.
type ucxConn struct {
	messaging
	*ucx.Conn
	api *ucxAPI
}

func (c *ucxConn) byAddress() bool { return c.Connection%3 == 0 }

func (c *ucxConn) connect(o offer) (err error) {
	ctx, cancel := patient()
	defer cancel()
	switch {
	case c.byAddress():
		c.Conn, err = c.api.worker.Connect(ctx, o.Address)
	case c.Dials:
		c.Conn, err = c.api.worker.Dial(ctx, string(o.Address))
	default:
		c.Conn, err = c.api.listener.AcceptConn(ctx)
	}
	if err != nil {
		return err
	}
	c.stream, c.messenger = c.Conn, ucxMessenger{c.Conn, c.api.worker}
	// Receives are the worker's, so only a context ends them with the connection.
	var ended context.CancelFunc
	c.ctx, ended = context.WithCancel(context.Background())
	go func() {
		<-c.Done()
		ended()
	}()
	return provide(c.end, c.api.worker)
}

func (c *ucxConn) err() error { return c.Err() }

func (c *ucxConn) describe() string {
	return fmt.Sprintf("%+v on %v after %+v: %v", c.plan, c.Path(), c.Counters(), c.Err())
}

// close drops the tagged messages that were not received, which outlive their connection.
func (c *ucxConn) close() error {
	err := c.blocking.close()
	ctx, cancel := patient()
	defer cancel()
	for {
		left, ok := c.api.worker.Probe(c.anyOf(0), connectionMask)
		if !ok {
			return err
		}
		_, _ = c.api.worker.Recv(ctx, left.Tag, ucx.ExactTag, nil) // too short, or its peer has gone
	}
}

func (c *ucxConn) start() {
	c.spawn(func() error {
		m := c.window.(*ucx.Memory)
		return c.Send(c.ctx, c.anyOf(keyTopic), append(binary.LittleEndian.AppendUint64(nil, m.Address()), m.Key()...))
	})
	window := sync.OnceValues(c.openWindow)
	for i := range c.Lanes {
		switch s := c.slot(i); (c.Connection + i) % maxLanes {
		case 0:
			c.startCountedStream(s, i)
		case 1, 3, 6:
			c.startTagged(s, i)
		case 4:
			c.spawn(func() error { return c.sendActive(s) })
		default:
			c.spawn(func() error { return c.access(s, window) })
		}
	}
}

// startCountedStream is startStream for a protocol that has no CloseWrite: a tagged
// message says how long the stream was.
func (c *ucxConn) startCountedStream(s slot, lane int) {
	receiving := s.fork()
	var length atomic.Pointer[uint64]
	c.spawn(func() error {
		if err := c.write(s); err != nil {
			return err
		}
		return c.Send(c.ctx, c.anyOf(lane), binary.LittleEndian.AppendUint64(nil, c.streamWritten.Load()))
	})
	c.spawn(func() error {
		_, message, err := c.api.worker.RecvNew(c.ctx, c.anyOf(lane), ucx.ExactTag, 8)
		if err == nil {
			length.Store(new(binary.LittleEndian.Uint64(message)))
		}
		return err
	})
	c.spawn(func() (err error) {
		for err == nil && (length.Load() == nil || c.streamRead.Load() < *length.Load()) {
			err = c.readSome(receiving, cmp.Or(soon(receiving.random), time.Now().Add(blip)))
		}
		return err
	})
}

func (c *ucxConn) openWindow() (window, error) {
	_, key, err := c.api.worker.RecvNew(c.ctx, c.anyOf(keyTopic), ucx.ExactTag, 4096)
	if err != nil {
		return nil, err
	}
	remote, err := c.Open(binary.LittleEndian.Uint64(key), len(c.shadow), key[8:])
	return ucxWindow{remote, c.Conn}, err
}

type ucxMessenger struct {
	*ucx.Conn
	worker *ucx.Worker
}

func (c ucxMessenger) sendActive(ctx context.Context, buf []byte) error {
	return c.SendActive(ctx, 0, nil, buf)
}

func (c ucxMessenger) probe(tag, mask uint64) (int, bool) {
	probed, ok := c.worker.Probe(tag, mask)
	return probed.Len, ok
}

func (c ucxMessenger) recv(ctx context.Context, tag, mask uint64, buf []byte) (stamp, int, error) {
	got, err := c.worker.Recv(ctx, tag, mask, buf)
	return stamp(got.Tag), got.Len, err
}

type ucxWindow struct {
	*ucx.Remote
	conn *ucx.Conn
}

func (w ucxWindow) flush(ctx context.Context) error { return w.conn.Flush(ctx) }

func (w ucxWindow) startTransfer(put bool, spans []span) (transfer, error) {
	config := ucx.TransferConfig{Direction: ucx.Get, Remote: w.Remote}
	if put {
		config.Direction = ucx.Put
	}
	for _, s := range spans {
		config.Spans = append(config.Spans, ucx.Span{Buf: s.buf, Offset: s.offset})
	}
	return w.conn.StartTransfer(config)
}

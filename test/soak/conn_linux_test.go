package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/internal/bench"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
)

// connAPI runs the soak through package ucp.
type connAPI struct {
	listener *ucp.Listener
	dialer   *ucp.Dialer
}

// forever keeps a limit out of the way where reaching it weakens a promise.
const forever = time.Hour

func newConnAPI(a *actor, c casting) *connAPI {
	transport, device := c.Device.transport()
	config := ucp.Config{
		Transports: []uct.Transport{transport}, Devices: map[string]string{transport.Name(): device},
		Handlers:  map[uint16]ucp.Handler{0: func(_ *ucp.Conn, data []byte) { a.receive(data) }},
		Calls:     map[uint16]ucp.CallHandler{0: a.answer},
		Window:    pick(rand.New(rand.NewPCG(c.Seed, 0)), 0, 64<<10),
		Keepalive: keepalive, CloseTimeout: timeout, CancelTimeout: forever, NoSpin: c.Device.Host == 2,
		Workers: 3, // fewer than a host's connections, so that some share one
	}
	if c.Device.TLS {
		config.TLS = bench.TLSConfig()
	}
	listener, err := config.Listen(anyPort)
	require.NoError(a.node.T, err)
	return &connAPI{listener, &ucp.Dialer{Config: config}}
}

func (c *connAPI) open(e *end) (offer, error) {
	e.carrier = &conn{messaging: messaging{blocking: blocking{end: e}, ctx: context.Background(), withdraws: true}, api: c}
	return offer{Address: []byte(c.listener.Addr().String())}, nil
}

func (c *connAPI) close() error { return c.listener.Close() }

// A conn carries one end through package ucp.
type conn struct {
	messaging
	*ucp.Conn
	api *connAPI
}

func (c *conn) connect(o offer) (err error) {
	ctx, cancel := patient()
	defer cancel()
	if c.Dials {
		c.Conn, err = c.api.dialer.Dial(ctx, string(o.Address))
	} else {
		c.Conn, err = c.api.listener.AcceptConn(ctx)
	}
	if err != nil {
		return err
	}
	c.stream, c.messenger = c.Conn, ucpMessenger{c.Conn}
	return provide(c.end, c.Conn)
}

func (c *conn) err() error { return c.Err() }

func (c *conn) close() error {
	if c.Conn != nil {
		if rails := c.Path().Rails; len(rails) == 2 && min(rails[0].Bytes, rails[1].Bytes) > 0 {
			c.spread.Add(1)
		}
	}
	return c.blocking.close()
}

func (c *conn) describe() string {
	return fmt.Sprintf("%+v on %v after %+v", c.plan, c.Path(), c.Counters())
}

func (c *conn) start() {
	c.spawn(func() error {
		key, err := c.Share(c.ctx, c.window.(*ucp.Memory))
		if err != nil {
			return err
		}
		return c.Send(c.ctx, c.anyOf(keyTopic), key)
	})
	window := sync.OnceValues(c.openWindow)
	// The two ends agree on what a lane does, since one receives what the other sends.
	for i := range c.Lanes {
		switch s := c.slot(i); (c.Connection + i) % maxLanes {
		case 0:
			c.startStream(s)
		case 1, 3:
			c.startTagged(s, i)
		case 4:
			c.spawn(func() error { return c.sendActive(s) })
		case 6:
			c.startCache(s, i)
		case 7:
			c.spawn(func() error { return c.call(s) })
		default:
			c.spawn(func() error { return c.access(s, window) })
		}
	}
}

func (c *conn) openWindow() (window, error) {
	_, key, err := c.RecvNew(c.ctx, c.anyOf(keyTopic), ucp.ExactTag, 4096)
	if err != nil {
		return nil, err
	}
	remote, err := c.Open(c.ctx, key)
	return ucpWindow{remote, c.Conn}, err
}

type ucpMessenger struct{ *ucp.Conn }

func (c ucpMessenger) sendActive(ctx context.Context, buf []byte) error {
	return c.SendActive(ctx, 0, buf)
}

func (c ucpMessenger) probe(tag, mask uint64) (int, bool) {
	probed, ok := c.Probe(tag, mask)
	return probed.Len, ok
}

func (c ucpMessenger) recv(ctx context.Context, tag, mask uint64, buf []byte) (stamp, int, error) {
	got, err := c.Recv(ctx, tag, mask, buf)
	return stamp(got.Tag), got.Len, err
}

type ucpWindow struct {
	*ucp.Remote
	conn *ucp.Conn
}

func (w ucpWindow) flush(ctx context.Context) error { return w.conn.Flush(ctx) }

func (w ucpWindow) startTransfer(put bool, spans []span) (transfer, error) {
	return w.conn.StartTransfer(transferConfig(w.Remote, put, spans))
}

func transferConfig(remote *ucp.Remote, put bool, spans []span) ucp.TransferConfig {
	config := ucp.TransferConfig{Direction: ucp.Get, Remote: remote}
	if put {
		config.Direction = ucp.Put
	}
	for _, s := range spans {
		config.Spans = append(config.Spans, ucp.Span{Buf: s.buf, Offset: s.offset})
	}
	return config
}

// The number in a request's stamp is the length of its reply, and also decides
// whether the handler refuses it or is slow.
func (s stamp) reply() []byte { return payload(^uint64(s), int(s.number())) }
func (s stamp) refused() bool { return s.number()%16 == 15 }
func (s stamp) slow() bool    { return s.number()%16 == 14 }

func (a *actor) answer(ctx context.Context, _ *ucp.Conn, request, reply []byte) ([]byte, error) {
	m, _ := a.intact(request)
	if m.slow() {
		select {
		case <-ctx.Done(): // and it answers all the same
		case <-time.After(time.Millisecond):
		}
	}
	if m.refused() {
		return nil, errors.New(m.String())
	}
	return append(reply, m.reply()...), nil
}

func (c *conn) call(s slot) error {
	for c.goesOn(s) {
		m := newStamp(c.Connection, uint64(sizeUpTo(s.random, c.Slot)), sizeUpTo(s.random, c.Slot-stampSize))
		reply, n := c.lend(s, 0, len(m.reply())), 0
		err := hurried(c.ctx, s.random, func(ctx context.Context) (err error) {
			request := s.source(append(m.bytes(), m.payload()...))
			defer poison(request)
			n, err = c.Call(ctx, 0, request, reply)
			return err
		}, func() { poison(reply) })
		_, refused := errors.AsType[*ucp.CallError](err)
		switch {
		case refused && m.refused() && strings.Contains(err.Error(), m.String()):
		case refused || err == nil && m.refused():
			c.fault("the call with %v gave the error %v", m, err)
		case err != nil:
			poison(reply)
			return err
		default:
			c.check(difference(m.reply(), reply[:n]), "a reply")
		}
		poison(reply)
		c.count(stampSize + m.length() + n)
	}
	return nil
}

package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
)

// connAPI runs the soak through package ucp.
type connAPI struct {
	*actor
	listener *ucp.Listener
	dialer   *ucp.Dialer
}

func newConnAPI(a *actor, c casting) *connAPI {
	transport, device := c.Device.transport()
	config := ucp.Config{
		Transports: []uct.Transport{transport}, Devices: map[string]string{transport.Name(): device},
		Handlers:  map[uint16]ucp.Handler{0: func(_ *ucp.Conn, data []byte) { a.receive(data) }},
		Calls:     map[uint16]ucp.CallHandler{0: a.answer},
		Window:    pick(rand.New(rand.NewPCG(c.Seed, 0)), 0, 64<<10),
		Keepalive: keepalive, CloseTimeout: timeout, Workers: workers, NoSpin: c.Device.Host == 2,
	}
	listener, err := config.Listen("127.0.0.1:0")
	require.NoError(a.node.T, err)
	api := &connAPI{a, listener, &ucp.Dialer{Config: config}}
	if c.Device.Host == 0 {
		api.startWorkers()
	}
	return api
}

// workers is fewer than a host's connections, so that some share one.
const workers = 3

// startWorkers makes the listener open now what it opens on first use and keeps
// until it closes, which a round would take for a leak.
func (c *connAPI) startWorkers() {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var conns []*ucp.Conn
	for range workers {
		client, err := c.dialer.Dial(ctx, c.listener.Addr().String())
		require.NoError(c.node.T, err)
		server, err := c.listener.AcceptConn(ctx)
		require.NoError(c.node.T, err)
		conns = append(conns, client, server)
	}
	for _, conn := range conns {
		require.NoError(c.node.T, conn.Close())
	}
}

func (c *connAPI) open(e *end) (offer, error) {
	e.carrier = &conn{end: e, api: c}
	return offer{Address: []byte(c.listener.Addr().String())}, nil
}

func (c *connAPI) close() error { return c.listener.Close() }

// A conn carries one end through package ucp. Its lanes are goroutines.
type conn struct {
	*end
	api     *connAPI
	conn    *ucp.Conn
	closing sync.WaitGroup
}

func (c *conn) connect(o offer) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if c.Dials {
		c.conn, err = c.api.dialer.Dial(ctx, string(o.Address))
	} else {
		c.conn, err = c.api.listener.AcceptConn(ctx)
	}
	if err != nil {
		return err
	}
	return provide(c.end, c.conn)
}

func (c *conn) spawn(body func() error) {
	c.running.Add(1)
	go func() {
		defer c.running.Add(-1)
		c.refused(body())
	}()
}

func (c *conn) abort() { c.closing.Go(func() { _ = c.conn.Close() }) } // fails if the peer has

func (c *conn) err() error { return c.conn.Err() }

func (c *conn) describe() string { return fmt.Sprintf("%+v after %+v", c.plan, c.conn.Counters()) }

func (c *conn) close() error {
	if c.conn == nil {
		return nil
	}
	c.abort()
	c.closing.Wait()
	for start := time.Now(); c.running.Load() > 0 && time.Since(start) < patience; {
		time.Sleep(time.Millisecond)
	}
	return nil
}

// A tag is a stamp with the number of a lane in place of the connection's.
const (
	keyLane  = 1000
	laneMask = ^uint64(1<<(2*fieldBits) - 1)
)

func laneTag(lane int) uint64 { return uint64(newStamp(lane, 0, 0)) }

func (c *conn) start() {
	c.spawn(func() error {
		key, err := c.conn.Share(context.Background(), c.window.(*ucp.Memory))
		if err != nil {
			return err
		}
		return c.conn.Send(context.Background(), laneTag(keyLane), key)
	})
	window := sync.OnceValues(c.openWindow)
	// The two ends agree on what a lane does, since one receives what the other sends.
	for i := range c.Lanes {
		s := c.slot(i)
		receiving := slot{random: rand.New(rand.NewPCG(s.random.Uint64(), 0)), in: s.in, shadow: s.shadow}
		switch kind := (c.Connection + i) % 8; kind {
		case 0:
			c.spawn(func() error { return c.write(s) })
			c.spawn(func() error { return c.read(receiving) })
		case 4:
			c.spawn(func() error { return c.sendActive(s) })
		case 7:
			c.spawn(func() error { return c.call(s) })
		case 1, 3, 6:
			c.spawn(func() error { return c.send(s, i) })
			c.spawn(func() error { return c.recv(receiving, i) })
		default:
			c.spawn(func() error { return c.access(s, window) })
		}
	}
}

func (c *conn) openWindow() (*ucp.Remote, error) {
	_, key, err := c.conn.RecvNew(context.Background(), laneTag(keyLane), ucp.ExactTag, 4096)
	if err != nil {
		return nil, err
	}
	return c.conn.Open(context.Background(), key)
}

// goesOn lets a lane rest, and reports whether it should take another step.
func (c *conn) goesOn(s slot) bool {
	time.Sleep(c.rest(s))
	return !c.draining.Load()
}

// soon returns a deadline that a call may well miss, or mostly none.
func soon(r *rand.Rand) time.Time {
	if !oneIn(r, 8) {
		return time.Time{}
	}
	return time.Now().Add(time.Duration(sizeUpTo(r, 2000)) * time.Microsecond)
}

// hurried makes a call that has no effect if its context ends, until it is not
// cut short. Between the tries it calls again.
func hurried(r *rand.Rand, call func(context.Context) error, again func()) error {
	for {
		deadline := soon(r)
		if deadline.IsZero() {
			return call(context.Background())
		}
		ctx, cancel := context.WithDeadline(context.Background(), deadline)
		err := call(ctx)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		again()
	}
}

// source returns a copy of data in registered memory or in a plain slice.
func (s slot) source(data []byte) []byte {
	if oneIn(s.random, 2) {
		return s.stage(data)
	}
	return append([]byte{}, data...)
}

// streamAt returns up to n bytes of the stream from a position.
func (c *conn) streamAt(position uint64, n int) []byte {
	return payload(uint64(c.Connection)<<32+position/maxSlot, maxSlot)[position%maxSlot:][:min(n, int(maxSlot-position%maxSlot))]
}

func (c *conn) write(s slot) error {
	for position := uint64(0); c.goesOn(s); {
		buf := s.source(c.streamAt(position, sizeUpTo(s.random, c.Slot)))
		if err := c.conn.SetWriteDeadline(soon(s.random)); err != nil {
			poison(buf)
			return err
		}
		n, err := c.conn.Write(buf)
		poison(buf)
		position += uint64(n)
		c.streamWritten.Add(uint64(n))
		c.count(n)
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
	}
	return c.conn.CloseWrite()
}

func (c *conn) read(s slot) error {
	for position := uint64(0); ; {
		offset, n := s.span(len(c.streamAt(position, c.Slot)))
		buf := c.lend(s, offset, n)
		if err := c.conn.SetReadDeadline(soon(s.random)); err != nil {
			return err
		}
		n, err := c.conn.Read(buf)
		c.check(difference(c.streamAt(position, n), buf[:n]), "the stream")
		poison(buf)
		position += uint64(n)
		c.streamRead.Add(uint64(n))
		switch {
		case err == io.EOF: //nolint:errorlint // a failure must not pass for the end
			return nil
		case err != nil && !errors.Is(err, os.ErrDeadlineExceeded):
			return err
		}
	}
}

func (c *conn) sendActive(s slot) error {
	for c.goesOn(s) {
		m := newStamp(c.Connection, c.sent.Load(), sizeUpTo(s.random, c.Slot-stampSize))
		err := hurried(s.random, func(ctx context.Context) error {
			buf := s.source(append(m.bytes(), m.payload()...))
			defer poison(buf)
			return c.conn.SendActive(ctx, 0, buf)
		}, func() {})
		if err != nil {
			return err
		}
		c.sent.Add(1)
		c.count(stampSize + m.length())
	}
	return nil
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
		err := hurried(s.random, func(ctx context.Context) (err error) {
			request := s.source(append(m.bytes(), m.payload()...))
			defer poison(request)
			n, err = c.conn.Call(ctx, 0, request, reply)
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

// send numbers a lane's tagged messages. An empty one is the last.
func (c *conn) send(s slot, lane int) error {
	for number, n := uint64(0), 1; n > 0; number++ {
		n = sizeUpTo(s.random, c.Slot)
		if !c.goesOn(s) {
			n = 0
		}
		m, send := newStamp(lane, number, n), pick(s.random, c.conn.Send, c.conn.Send, c.conn.Send, c.conn.SendSync)
		err := hurried(s.random, func(ctx context.Context) error {
			buf := s.source(m.payload())
			defer poison(buf)
			return send(ctx, uint64(m), buf)
		}, func() {})
		if err != nil {
			return err
		}
		c.count(n)
	}
	return nil
}

func (c *conn) recv(s slot, lane int) error {
	for number := uint64(0); ; number++ {
		size := c.Slot
		if probed, ok := c.conn.Probe(laneTag(lane), laneMask); ok && oneIn(s.random, 2) {
			size = probed.Len >> s.random.IntN(2) // too short, half of the time
		}
		buf := c.lend(s, 0, size)
		var got ucp.Received
		err := hurried(s.random, func(ctx context.Context) (err error) {
			got, err = c.conn.Recv(ctx, laneTag(lane), laneMask, buf)
			return err
		}, func() { poison(buf) })
		m := stamp(got.Tag)
		if err != nil && (!errors.Is(err, io.ErrShortBuffer) || m.length() <= size) {
			poison(buf)
			return err
		}
		if m != newStamp(lane, number, m.length()) || got.Len != min(m.length(), size) {
			c.fault("lane %d got %v with %d bytes in place of message %d", lane, m, got.Len, number)
		}
		kept := buf[:got.Len]
		c.check(difference(m.payload()[:len(kept)], kept), m)
		poison(kept)
		if m.length() == 0 {
			return nil
		}
	}
}

// access writes to the peer's window, flushes, and compares what it reads there
// with the shadow.
func (c *conn) access(s slot, open func() (*ucp.Remote, error)) error {
	window, err := open()
	for ctx := context.Background(); err == nil && c.goesOn(s); {
		offset, data := s.change(c.Slot)
		at, buf, half := int64(s.base)+int64(offset), s.source(data), len(data)/2
		if oneIn(s.random, 2) {
			err = window.Put(ctx, buf, at)
		} else {
			err = window.PutAll(ctx, []ucp.Span{{Buf: buf[half:], Offset: at + int64(half)}, {Buf: buf[:half], Offset: at}})
		}
		poison(buf)
		c.count(len(buf))
		if err == nil {
			err = hurried(s.random, c.conn.Flush, func() {})
		}
		if err == nil {
			err = pick(s.random, c.get, c.get, c.atomic)(s, window, offset)
		}
	}
	return err
}

func (c *conn) get(s slot, window *ucp.Remote, near int) error {
	offset, n := s.around(near, c.Slot)
	buf := c.lend(s, offset, n)
	if oneIn(s.random, 2) {
		buf = make([]byte, n)
	}
	defer poison(buf)
	err := hurried(s.random, func(ctx context.Context) error { return window.Get(ctx, buf, int64(s.base)+int64(offset)) }, func() { poison(buf) })
	if err == nil {
		c.count(n)
		c.check(difference(s.shadow[offset:][:n], buf), "a get")
	}
	return err
}

func (c *conn) atomic(s slot, window *ucp.Remote, near int) error {
	offset := near &^ 7
	a := randomAtomic(s.random, uct.NumAtomicOps, s.shadow[offset:])
	got, err := window.Atomic(context.Background(), a, int64(s.base)+int64(offset))
	if err != nil {
		return err
	}
	c.count(int(a.Size))
	if want := apply(a, s.shadow[offset:]); got != want {
		c.fault("connection %d: %+v fetched %#x, not %#x", c.Connection, a, got, want)
	}
	return nil
}

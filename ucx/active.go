package ucx

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A Handler receives an active message. header and data are valid until it returns. c is
// the connection to the sender, but may be nil unless the sender passed
// UCP_AM_SEND_FLAG_REPLY, as SendRequest does.
//
// One peer's messages are handled one at a time, in order. A handler may block and call
// any method.
type Handler func(c *Conn, header, data []byte)

// SendActive sends a message to the peer's handler of id, and returns as Send does.
// The header must fit one frame, which is at least 980 bytes unless the peer's
// address says otherwise.
func (c *Conn) SendActive(ctx context.Context, id uint16, header, data []byte) error {
	return c.sendActive(ctx, wire.Active, id, header, data)
}

// SendRequest is SendActive with UCP_AM_SEND_FLAG_REPLY: the peer's handler is given
// an endpoint to answer on. UCX drops the message if its program has closed that endpoint.
func (c *Conn) SendRequest(ctx context.Context, id uint16, header, data []byte) error {
	return c.sendActive(ctx, wire.ActiveReply, id, header, data)
}

func (c *Conn) sendActive(ctx context.Context, kind wire.ID, id uint16, header, data []byte) error {
	if limit := c.link.maxData(wire.ReadyToSend) - 1; len(header) > limit {
		return &ucs.LimitError{What: "the header of an active message (UCX_ADDRESS_VERSION=v2 at the peer allows more)", Need: len(header), Limit: limit}
	}
	f := wire.Frame{ID: kind, Tag: wire.ActiveTag(id, kind == wire.ActiveReply, len(header)), Endpoint: c.peerID, Header: header}
	if len(data) > c.worker.config.EagerLimit {
		f.IsActive = true
		return c.announce(ctx, &f, data)
	}
	if err := c.lock(ctx); err != nil {
		return err
	}
	c.stageEager(&f, data)
	return c.link.drain(ctx, c)
}

// An activeMessage waits for its handler.
type activeMessage struct {
	handler   Handler // nil if the message is to be dropped
	conn      *Conn
	link      *link
	buffer    *buffers.Buffer // the header, then the data
	headerLen int
	sender    *offer // if the data is still with it

	// Under conn.mu, while fragments arrive.
	size, moved uint64
}

func (m *activeMessage) cost() int { return entryCost + cap(m.buffer.Bytes) }

// An activeQueue runs a link's handlers, on a goroutine that lasts while messages
// keep coming.
type activeQueue struct {
	mu       sync.Mutex
	messages []*activeMessage
	waiting  atomic.Bool // messages is not empty
	serving  atomic.Bool
	wake     signal // when the link stalls
}

var activeMessages = sync.Pool{New: func() any { return new(activeMessage) }}

func (l *link) onActive(f *wire.Frame) (err error) {
	config := &l.worker.config
	if l.full() {
		return errFull
	}
	c, size := l.conn.Load(), uint64(len(f.Data))
	var sender *offer
	switch f.ID {
	case wire.Active:
		if c != nil && !c.ready.Load() {
			c = nil
		}
	case wire.ActiveReply:
		c, err = l.connNamed(f.Endpoint)
	case wire.ActiveFirst:
		c, err = l.connNamed(f.Endpoint)
		size = f.Size
	case wire.ReadyToSend:
		sender = new(offer)
		*sender, err = l.offerIn(f)
		c, size = sender.conn, 0
	}
	if err != nil {
		return err
	}
	handler := config.Handlers[f.ActiveID()]
	if limit := uint64(config.MaxActive); max(size, f.Size) > limit {
		err := fmt.Errorf("%w: an active message of %d bytes, where Config.MaxActive is %d", ucs.ErrProtocol, max(size, f.Size), limit)
		if sender == nil {
			return err
		}
		config.Logger.Warn("ucx: refused a message", "peer", l.remote, "error", err)
		return l.refuse(sender, wire.StatusExceedsSize)
	}
	if sender != nil && handler == nil {
		return l.refuse(sender, wire.StatusInvalid)
	}
	if sender == nil && size < uint64(len(f.Data)) {
		return wire.Malformed("a fragment is longer than its message")
	}
	m := activeMessages.Get().(*activeMessage)
	*m = activeMessage{handler: handler, conn: c, link: l, buffer: buffers.Get(len(f.Header) + int(size)), headerLen: len(f.Header), sender: sender, size: size}
	l.charge(m.cost())
	copy(m.buffer.Bytes, f.Header)
	if sender == nil {
		m.moved = uint64(copy(m.buffer.Bytes[m.headerLen:], f.Data))
	}
	if m.moved == m.size {
		l.enqueue(m)
		return nil
	}
	defer l.worker.retry(errEarly)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.arriving[f.Message] != nil {
		return wire.Malformed("two messages have one number")
	}
	c.arriving[f.Message] = m
	return nil
}

func (l *link) refuse(sender *offer, status wire.Status) error {
	err := l.owe()
	if err == nil {
		l.answer(sender.dismissal(status))
	}
	return err
}

func (l *link) onActiveMiddle(f *wire.Frame) error {
	c, err := l.connNamed(f.Endpoint)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.arriving[f.Message]
	if m == nil {
		return errEarly
	}
	if err := checkPart(f, m.moved, m.size); err != nil {
		return err
	}
	m.moved += uint64(copy(m.buffer.Bytes[m.headerLen:][m.moved:], f.Data))
	if m.moved == m.size {
		delete(c.arriving, f.Message)
		m.link.enqueue(m)
	}
	l.worker.retry(errEarly)
	return nil
}

func (l *link) enqueue(m *activeMessage) {
	q := &l.active
	q.mu.Lock()
	defer q.mu.Unlock()
	q.messages = append(q.messages, m)
	q.waiting.Store(true)
	q.wake.raise()
	if !q.serving.Swap(true) {
		go l.serveActive()
	}
}

func (l *link) serveActive() {
	q := &l.active
	var batch []*activeMessage
	for {
		if !q.waiting.Load() {
			l.poll(context.Background(), q.waiting.Load)
		}
		q.mu.Lock()
		batch, q.messages = q.messages, batch[:0]
		q.waiting.Store(false)
		q.serving.Store(len(batch) > 0)
		q.mu.Unlock()
		if len(batch) == 0 {
			l.watch()
			return
		}
		for i, m := range batch {
			if m != nil && m.sender != nil {
				l.fetchAndHandle(m, batch[i+1:])
			} else if m != nil {
				m.handle(m.buffer.Bytes[m.headerLen:])
			}
		}
		clear(batch)
	}
}

// handle runs the message's handler, and frees the message.
func (m *activeMessage) handle(data []byte) {
	if m.handler != nil && m.link.worker.ctx.Err() == nil {
		m.handler(m.conn, m.buffer.Bytes[:m.headerLen:m.headerLen], data)
	}
	m.link.refund(m.cost())
	m.buffer.Release()
	*m = activeMessage{}
	activeMessages.Put(m)
}

// fetchAndHandle is handle for an announced message. later are the next in line.
func (l *link) fetchAndHandle(m *activeMessage, later []*activeMessage) {
	data := buffers.Get(m.sender.size)
	defer data.Release()
	clear(data.Bytes) // a sender could skip a part, and have the handler see another's data
	fetched := make(chan error, 1)
	go func() { fetched <- m.sender.take(context.Background(), data.Bytes) }()
	for {
		if l.full() {
			l.letOvertake(later)
		}
		select {
		case <-l.active.wake:
		case err := <-fetched:
			if err != nil {
				m.handler = nil
			}
			m.handle(data.Bytes)
			return
		}
	}
}

// letOvertake handles the messages that have arrived whole, ahead of their turn. They
// fill the window, and the data that they wait for is behind them in the socket.
func (l *link) letOvertake(later []*activeMessage) {
	var whole []*activeMessage
	take := func(m *activeMessage) bool {
		if m == nil || m.sender != nil {
			return false
		}
		whole = append(whole, m)
		return true
	}
	for i, m := range later {
		if take(m) {
			later[i] = nil
		}
	}
	l.active.mu.Lock()
	l.active.messages = slices.DeleteFunc(l.active.messages, take)
	l.active.mu.Unlock()
	for _, m := range whole {
		m.handle(m.buffer.Bytes[m.headerLen:])
	}
}

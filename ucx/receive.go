package ucx

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// Masks for Recv.
const (
	ExactTag = tagmatch.Exact
	AnyTag   = 0
)

// Received describes a tagged message. UCX does not say who sent it.
type Received struct {
	Tag uint64
	Len int // of the message, which may be more than the buffer took
}

// A message is a tagged one that could not go straight to a receive's buffer.
type message struct {
	entry tagmatch.Entry[*message]
	Received
	link   *link
	number uint64 // if it comes in fragments
	sender offer  // if that waits for a match
	eager  bool

	mu       sync.Mutex
	charged  int
	spilled  buffers.Queue // what came before a receive claimed it
	claimant *receive
	buf      []byte
	moved    uint64
	whole    atomic.Bool
}

// A receive is a call that waits for a tagged message.
type receive struct {
	entry tagmatch.Entry[*receive]
	wake  signal
	buf   []byte
	limit int // for RecvNew; otherwise negative

	matched   bool        // under worker.mu
	delivered atomic.Bool // and then one of these is set
	got       Received
	message   *message
}

var receives = sync.Pool{New: func() any {
	r := &receive{wake: newSignal()}
	r.entry.Value = r
	return r
}}

// Recv receives the oldest message, from any peer, whose tag equals tag in the bits
// of mask. If the message is longer than buf, the error matches io.ErrShortBuffer,
// and buf holds nothing of use.
func (w *Worker) Recv(ctx context.Context, tag, mask uint64, buf []byte) (Received, error) {
	got, _, err := w.receive(ctx, tag, mask, buf, -1)
	return got, err
}

// RecvNew is Recv into a new slice of the message's length, which is at most limit.
func (w *Worker) RecvNew(ctx context.Context, tag, mask uint64, limit int) (uint64, []byte, error) {
	if limit < 0 {
		return 0, nil, fmt.Errorf("%w: a limit of %d bytes", ucs.ErrInvalid, limit)
	}
	got, buf, err := w.receive(ctx, tag, mask, nil, limit)
	if err != nil {
		return got.Tag, nil, err
	}
	return got.Tag, buf, nil
}

// Probe describes the message that Recv would return at once, if there is one.
func (w *Worker) Probe(tag, mask uint64) (Received, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if e := w.matcher.Probe(tag, mask); e != nil {
		return e.Value.Received, true
	}
	return Received{}, false
}

func (w *Worker) receive(ctx context.Context, tag, mask uint64, buf []byte, limit int) (Received, []byte, error) {
	if err := ctx.Err(); err != nil {
		return Received{}, nil, err
	}
	r := receives.Get().(*receive)
	r.buf, r.limit, r.matched = buf, limit, false
	r.delivered.Store(false)
	defer func() {
		r.buf, r.message = nil, nil
		receives.Put(r)
	}()
	if err := w.match(ctx, r, tag, mask); err != nil {
		return Received{}, nil, err
	}
	m := r.message
	if m == nil {
		_, err := tagmatch.Fit(r.got.Len, len(buf))
		return r.got, buf, err
	}
	room := len(buf)
	if limit >= 0 {
		room = limit
		if m.Len <= limit {
			buf = make([]byte, m.Len)
		}
	}
	_, tooLong := tagmatch.Fit(m.Len, room)
	if err := m.collect(ctx, r, buf); err != nil {
		return m.Received, nil, err
	}
	return m.Received, buf, tooLong
}

// match finds r its message.
func (w *Worker) match(ctx context.Context, r *receive, tag, mask uint64) error {
	w.mu.Lock()
	if e := w.matcher.Probe(tag, mask); e != nil {
		w.matcher.Take(e)
		r.message = e.Value
		w.mu.Unlock()
		return nil
	}
	w.matcher.Post(&r.entry, tag, mask)
	w.mu.Unlock()
	w.retry(errFull)

	l := w.latest.Load()
	if l != nil {
		l.poll(ctx, r.delivered.Load)
	}
	if r.delivered.Load() {
		return nil
	}
	w.receivers.Add(1)
	defer w.receivers.Add(-1)
	if l != nil && !l.polling.Load() {
		l.watch()
	}
	var err error
	for err == nil && !r.delivered.Load() {
		select {
		case <-r.wake:
		case <-ctx.Done():
			err = ctx.Err()
		case <-w.ctx.Done():
			err = ErrClosed
		}
	}
	w.mu.Lock()
	w.matcher.Cancel(&r.entry)
	matched := r.matched
	w.mu.Unlock()
	if !matched {
		return err
	}
	for !r.delivered.Load() { // a link is copying into the buffer
		<-r.wake
	}
	return nil
}

// windowsKept bounds the tagged messages of all peers together, past and present.
const windowsKept = 8

func (l *link) cannotKeep() bool {
	w := l.worker
	return l.full() || w.unexpected.Load()/windowsKept >= int64(w.config.Window)
}

func (l *link) onTag(f *wire.Frame) (err error) {
	w := l.worker
	var sender offer
	if f.ID != wire.Tag && f.ID != wire.TagFirst {
		if sender, err = l.offerIn(f); err != nil {
			return err
		}
	}
	eager, fragmented := f.ID != wire.ReadyToSend, f.ID == wire.TagFirst || f.ID == wire.TagSyncFirst
	got := Received{f.Tag, int(f.Size)}
	if eager && !fragmented {
		got.Len = len(f.Data)
	} else if f.Size > math.MaxInt || fragmented && got.Len < len(f.Data) {
		return wire.Malformed("a message of %d bytes", f.Size)
	}
	if w.latest.Load() != l {
		w.latest.Store(l)
	}

	w.mu.Lock()
	if fragmented && w.arriving[f.Message] != nil {
		w.mu.Unlock()
		return wire.Malformed("two messages have one number")
	}
	var r *receive
	if e := w.matcher.Match(f.Tag); e != nil {
		r = e.Value
		r.matched = true
	} else if l.cannotKeep() {
		w.mu.Unlock()
		return errFull
	}
	if r != nil && f.ID == wire.Tag && r.limit < 0 {
		w.mu.Unlock()
		copy(r.buf, f.Data)
		r.got = got
		r.deliver()
		return nil
	}
	m := &message{Received: got, link: l, number: f.Message, sender: sender, eager: eager}
	m.entry.Value = m
	m.mu.Lock() // keeps others off until the frame's data is in
	if r == nil {
		w.matcher.Keep(&m.entry, f.Tag)
	}
	if !eager || got.Len > len(f.Data) {
		w.noteUnfinished(m)
	}
	w.mu.Unlock()

	m.hold(2*entryCost + len(sender.key.RDMA)*8)
	if r != nil && r.limit < 0 {
		m.claimant, m.buf = r, r.buf
	}
	if eager {
		m.add(f.Data)
	}
	m.mu.Unlock()
	if r != nil {
		r.message = m
		r.deliver()
	}
	if fragmented {
		w.retry(errEarly)
	}
	return nil
}

func (r *receive) deliver() {
	r.delivered.Store(true)
	r.wake.raise()
}

func (l *link) onTagMiddle(f *wire.Frame) error {
	w := l.worker
	w.mu.Lock()
	m := w.arriving[f.Message]
	w.mu.Unlock()
	if m == nil {
		return errEarly
	}
	m.mu.Lock()
	err := checkPart(f, m.moved, uint64(m.Len))
	if err == nil && m.claimant == nil && m.link.cannotKeep() {
		err = errFull
	}
	if err == nil {
		m.add(f.Data)
	}
	m.mu.Unlock()
	if err != nil {
		return err
	}
	if m.whole.Load() {
		w.forget(m)
	}
	w.retry(errEarly)
	return nil
}

// add takes the next bytes of an eager message.
func (m *message) add(data []byte) {
	if m.claimant == nil {
		m.spilled.Append(data)
		m.hold(len(data))
	} else if m.moved < uint64(len(m.buf)) {
		copy(m.buf[m.moved:], data)
	}
	m.moved += uint64(len(data))
	if m.moved == uint64(m.Len) {
		m.whole.Store(true)
		if m.claimant != nil {
			m.claimant.wake.raise()
		}
	}
}

func (m *message) hold(n int) {
	m.charged += n
	m.link.charge(n)
	m.link.worker.unexpected.Add(int64(n))
}

// claim sends the message's data, past and future, to buf.
func (m *message) claim(r *receive, buf []byte) {
	m.mu.Lock()
	m.spilled.Read(buf)
	m.spilled, m.claimant, m.buf = buffers.Queue{}, r, buf
	charged := m.charged
	m.charged = 0
	m.mu.Unlock()
	w := m.link.worker
	m.link.refund(charged)
	w.unexpected.Add(-int64(charged))
	w.retry(errFull)
}

// nobody claims the messages whose data is to be dropped.
var nobody = new(receive)

// collect brings the data of a matched message into buf.
func (m *message) collect(ctx context.Context, r *receive, buf []byte) error {
	w := m.link.worker
	m.claim(r, buf)
	if m.eager && m.sender.conn != nil {
		m.sender.conn.link.post(&wire.Frame{ID: wire.TagMatched, Request: m.sender.request})
	}
	if m.whole.Load() {
		return nil
	}
	patient, cancel := outlast(ctx, w.config.CancelTimeout)
	defer cancel()
	var err error
	if m.eager {
		err = m.link.await(patient, nil, r.wake, m.whole.Load)
		m.claim(nobody, nil)
	} else {
		w.forget(m)
		err = m.sender.take(patient, buf)
	}
	if err != nil && patient.Err() != nil {
		return fmt.Errorf("a message was given up while it arrived: %w", ctx.Err())
	}
	return err
}

// outlast returns a context that ends some time after ctx.
func outlast(ctx context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	if ctx.Done() == nil {
		return ctx, func() {}
	}
	later, cancel := context.WithCancel(context.Background())
	stop := context.AfterFunc(ctx, func() {
		timer := time.AfterFunc(grace, cancel)
		context.AfterFunc(later, func() { timer.Stop() })
	})
	return later, func() {
		stop()
		cancel()
	}
}

func (w *Worker) noteUnfinished(m *message) {
	if m.link.unfinished == nil {
		m.link.unfinished = map[*message]struct{}{}
	}
	m.link.unfinished[m] = struct{}{}
	if m.eager {
		w.arriving[m.number] = m
	}
}

// forget undoes noteUnfinished.
func (w *Worker) forget(m *message) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(m.link.unfinished, m)
	if m.eager {
		delete(w.arriving, m.number)
	}
}

// dropUnfinished removes the messages that an ended link can no longer complete.
func (w *Worker) dropUnfinished(l *link) {
	var dropped []*message
	w.mu.Lock()
	for m := range l.unfinished {
		if m.eager {
			delete(w.arriving, m.number)
		}
		if w.matcher.Keeps(&m.entry) {
			w.matcher.Take(&m.entry)
			dropped = append(dropped, m)
		}
	}
	l.unfinished = nil
	w.mu.Unlock()
	for _, m := range dropped {
		m.claim(nobody, nil)
	}
}

package soak

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A window is the other end's memory, as ucp or ucx has opened it.
type window interface {
	Put(ctx context.Context, buf []byte, offset int64) error
	Get(ctx context.Context, buf []byte, offset int64) error
	Atomic(ctx context.Context, a uct.Atomic, offset int64) (uint64, error)
	flush(ctx context.Context) error
	startTransfer(put bool, spans []span) (transfer, error)
}

type span struct {
	buf    []byte
	offset int64
}

type transfer interface {
	Wait(ctx context.Context) error
	Cancel()
	Result(span int) error
}

// cut divides buf, which belongs at offset, into spans in a random order.
func (s slot) cut(buf []byte, offset int64) (spans []span) {
	for pieces := sizeUpTo(s.random, 64); pieces > 1 && len(buf) > 1; pieces-- {
		n := sizeUpTo(s.random, len(buf)-1)
		spans = append(spans, span{buf[:n], offset})
		buf, offset = buf[n:], offset+int64(n)
	}
	spans = append(spans, span{buf, offset})
	s.random.Shuffle(len(spans), func(i, j int) { spans[i], spans[j] = spans[j], spans[i] })
	return spans
}

// await waits for a transfer. Now and then it cancels that, outright or by a deadline.
func (m *messaging) await(s slot, t transfer) (canceled bool, err error) {
	ctx, deadline := m.ctx, soon(s.random)
	switch {
	case deadline.IsZero():
		return false, t.Wait(ctx)
	case oneIn(s.random, 2):
		time.Sleep(time.Until(deadline) / 4)
		t.Cancel()
	default:
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	err = t.Wait(ctx)
	return errors.Is(err, ucs.ErrCanceled) || errors.Is(err, context.DeadlineExceeded), err
}

// move transfers spans, and then again those that it has canceled.
func (m *messaging) move(s slot, w window, put bool, spans []span) error {
	for len(spans) > 0 {
		t, err := w.startTransfer(put, spans)
		if err != nil {
			return err
		}
		canceled, err := m.await(s, t)
		if !canceled {
			return err
		}
		m.canceled.Add(1)
		var left []span
		for i, span := range spans {
			if t.Result(i) != nil {
				left = append(left, span)
			}
		}
		spans = left
	}
	return nil
}

// access writes to the peer's window, and compares what it then reads there with the shadow.
func (m *messaging) access(s slot, open func() (window, error)) error {
	w, err := open()
	for err == nil && m.goesOn(s) {
		offset, data := s.change(m.Slot)
		err = m.put(s, w, offset, data)
		if err == nil {
			err = pick(s.random, m.get, m.get, m.atomic)(s, w, offset)
		}
	}
	return err
}

// put returns when the data is visible at the peer.
func (m *messaging) put(s slot, w window, offset int, data []byte) error {
	at, buf := int64(s.base)+int64(offset), s.source(data)
	m.count(len(buf))
	if oneIn(s.random, 2) {
		defer poison(buf)
		return m.move(s, w, true, s.cut(buf, at))
	}
	err := w.Put(m.ctx, buf, at)
	poison(buf)
	if err != nil {
		return err
	}
	return hurried(m.ctx, s.random, w.flush, func() {})
}

func (m *messaging) get(s slot, w window, near int) (err error) {
	offset, n := s.around(near, m.Slot)
	at, buf := int64(s.base)+int64(offset), m.lend(s, offset, n)
	if oneIn(s.random, 2) {
		buf = make([]byte, n)
	}
	defer poison(buf)
	if oneIn(s.random, 2) {
		err = m.move(s, w, false, s.cut(buf, at))
	} else {
		err = hurried(m.ctx, s.random, func(ctx context.Context) error { return w.Get(ctx, buf, at) }, func() { poison(buf) })
	}
	if err == nil {
		m.count(n)
		m.check(difference(s.shadow[offset:][:n], buf), "a get")
	}
	return err
}

func (m *messaging) atomic(s slot, w window, near int) error {
	offset := near &^ 7
	a, at := randomAtomic(s.random, uct.NumAtomicOps, s.shadow[offset:]), int64(s.base)+int64(offset)
	got, err := w.Atomic(m.ctx, a, at)
	if err != nil && m.Rails && strings.Contains(err.Error(), "may or may not have been done") {
		return m.put(s, w, offset, s.shadow[offset:][:8]) // its rail was cut, and the others go on
	}
	if err != nil {
		return err
	}
	m.count(int(a.Size))
	if want := apply(a, s.shadow[offset:]); got != want {
		m.fault("connection %d: %+v fetched %#x, not %#x", m.Connection, a, got, want)
	}
	return nil
}

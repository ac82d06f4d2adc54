package ucx

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/gouct/gouct/internal/transfer"
	"github.com/gouct/gouct/ucs"
)

// A Notification is an active message that a transfer sends once all its data has
// arrived. It is not sent if any span fails.
type Notification struct {
	ID           uint16
	Header, Data []byte
}

// A Transfer reads or writes any number of spans in the background. Once it has
// ended, it can be started again.
type Transfer struct {
	conn      *Conn
	direction Direction
	spans     []Span
	handle    *transfer.Handle
	runner    func() // run, bound once

	mu           sync.Mutex
	notification *Notification
	results      []error
	ctx          context.Context // of the run, and of later ones until it is canceled
	cancel       context.CancelFunc
}

// NewTransfer prepares a transfer. Each span's Remote must be of this connection.
func (c *Conn) NewTransfer(d Direction, spans []Span) (*Transfer, error) {
	if d != Read && d != Write {
		return nil, fmt.Errorf("%w: direction %d", ucs.ErrInvalid, d)
	}
	t := &Transfer{conn: c, direction: d}
	var err error
	if t.handle, err = transfer.New(len(spans), t.interrupt); err != nil {
		return nil, err
	}
	t.spans, t.runner = slices.Clone(spans), t.run
	return t, nil
}

// Start starts the transfer and returns at once. The buffers, and the notification
// if it is not nil, belong to the transfer until it ends.
func (t *Transfer) Start(n *Notification) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	results, err := t.handle.Begin()
	if err != nil {
		return err
	}
	if t.ctx == nil || t.ctx.Err() != nil {
		t.ctx, t.cancel = context.WithCancel(context.Background())
	}
	t.results, t.notification = results, n
	go t.runner()
	return nil
}

func (t *Transfer) run() {
	c, ctx := t.conn, t.ctx
	err := c.move(ctx, t.direction, t.spans, t.results)
	var late error
	if n := t.notification; n != nil && err == nil {
		late = c.SendActive(ctx, n.ID, n.Header, n.Data)
	}
	if t.direction == Write && late == nil {
		late = c.Flush(ctx)
		failAll(t.results, late)
	}
	if err == nil {
		err = late
	}
	if canceled := t.handle.Canceled(); canceled != nil && err != nil {
		err = canceled
		for i, result := range t.results {
			if result == ctx.Err() { //nolint:errorlint // as it was stored
				t.results[i] = canceled
			}
		}
	}
	t.handle.End(err)
}

func (t *Transfer) interrupt() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.cancel != nil && t.handle.Canceled() != nil {
		t.cancel()
	}
}

// Wait returns once the transfer has ended: a read's data is in its buffers, and a
// write's is visible at the peer. If ctx ends first, Wait cancels the transfer and
// still waits, so that the buffers are the caller's either way.
func (t *Transfer) Wait(ctx context.Context) error { return t.handle.Wait(ctx) }

// Poll reports whether the transfer has ended, and if so with what error.
func (t *Transfer) Poll() (ended bool, err error) { return t.handle.Poll() }

// Done returns a channel that receives one value each time that the transfer ends.
func (t *Transfer) Done() <-chan struct{} { return t.handle.Done() }

// Cancel makes the transfer end early, with ucs.ErrCanceled. It does not wait. Data of
// a write that is on its way may still arrive.
func (t *Transfer) Cancel() { t.handle.Cancel() }

// Result returns the error of one span of a transfer that has ended.
func (t *Transfer) Result(span int) error { return t.handle.Result(span) }

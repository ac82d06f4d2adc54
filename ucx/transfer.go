package ucx

import (
	"cmp"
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

// TransferConfig describes a transfer.
type TransferConfig struct {
	Direction Direction
	// Spans are what it moves. They may be in any of the peer's memories.
	Spans []Span
	// Remote is the memory of the spans that name none.
	Remote *Remote
	// Notification may be nil.
	Notification *Notification
}

// A Transfer moves many spans in the background. It owns their buffers, and the
// notification's, from Start until it has ended. It can then be started again.
type Transfer struct {
	conn   *Conn
	config TransferConfig
	handle *transfer.Handle
	runner func() // run, bound once

	mu      sync.Mutex
	results []error
	ctx     context.Context // of the run, and of later ones until it is canceled
	cancel  context.CancelFunc
}

// NewTransfer prepares a transfer without starting it. It copies the list of spans.
func (c *Conn) NewTransfer(config TransferConfig) (*Transfer, error) {
	if config.Direction != Get && config.Direction != Put {
		return nil, fmt.Errorf("%w: direction %d is neither Get nor Put", ucs.ErrInvalid, config.Direction)
	}
	t := &Transfer{conn: c, config: config}
	var err error
	if t.handle, err = transfer.New(len(config.Spans), t.interrupt); err != nil {
		return nil, err
	}
	t.config.Spans, t.runner = slices.Clone(config.Spans), t.run
	for i, s := range config.Spans {
		t.config.Spans[i].Remote = cmp.Or(s.Remote, config.Remote)
	}
	return t, nil
}

// StartTransfer is NewTransfer and Start.
func (c *Conn) StartTransfer(config TransferConfig) (*Transfer, error) {
	t, err := c.NewTransfer(config)
	if err != nil {
		return nil, err
	}
	return t, t.Start()
}

// Start starts the transfer and returns at once. It returns an error that matches
// ucs.ErrBusy if the transfer is running.
func (t *Transfer) Start() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	results, err := t.handle.Begin()
	if err != nil {
		return err
	}
	if t.ctx == nil || t.ctx.Err() != nil {
		t.ctx, t.cancel = context.WithCancel(context.Background())
	}
	t.results = results
	go t.runner()
	return nil
}

func (t *Transfer) run() {
	c, ctx := t.conn, t.ctx
	err := c.move(ctx, t.config.Direction, t.config.Spans, t.results)
	// What went by RDMA has arrived, and needs no progress of the peer's.
	unconfirmed := t.config.Direction == Put && !c.link.out.confirmed()
	var late error
	if n := t.config.Notification; n != nil && err == nil {
		late = c.SendActive(ctx, n.ID, n.Header, n.Data)
	}
	if unconfirmed && late == nil {
		late = c.Flush(ctx)
	}
	if unconfirmed {
		failAll(t.results, late)
	}
	err = cmp.Or(err, late)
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

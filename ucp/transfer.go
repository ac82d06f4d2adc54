package ucp

import (
	"context"
	"fmt"
	"slices"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/transfer"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
)

// A Span is one piece of a transfer: a local buffer, and its position in the peer's
// memory.
type Span struct {
	// Buf is the local bytes.
	Buf []byte
	// Offset is where they are in the remote memory.
	Offset int64
	// Remote, if set, is the remote memory of this span. It overrides the one that the call
	// or transfer names.
	Remote *Remote

	// Memory, if set, is used instead of Buf. The local bytes are then the Len bytes at
	// MemoryOffset in it. This is the only way to refer to GPU memory.
	Memory       *Memory
	MemoryOffset int64
	Len          int
}

func (s *Span) namesOneBuffer() bool {
	if s.Memory != nil {
		return s.Buf == nil
	}
	return s.MemoryOffset == 0 && s.Len == 0
}

// A Direction is which way a transfer moves its spans.
type Direction uint8

// The directions.
const (
	// Get reads from the peer's memory.
	Get Direction = iota
	// Put writes to it.
	Put
)

func (d Direction) access() Access {
	if d == Get {
		return RemoteRead
	}
	return RemoteWrite
}

func (d Direction) tally(c *counters) *tally {
	if d == Get {
		return &c.got
	}
	return &c.put
}

// MaxSpans is the most spans that one transfer or call may have.
const MaxSpans = transfer.MaxSpans

// TransferConfig describes a transfer.
type TransferConfig struct {
	Direction Direction
	// Spans are what it moves. They may be in any of the peer's memories.
	Spans []Span
	// Remote is the memory of the spans that name none.
	Remote *Remote
	// Notification, if set, is sent once every span has succeeded. When the peer receives
	// it, all the puts are visible there and all the gets have been read.
	Notification *Notification
}

// A Notification is a tagged message that tells the peer that a transfer has succeeded.
// The peer receives it with Recv.
type Notification struct {
	Tag  uint64
	Data []byte
}

// A Transfer moves many spans in the background, and each span succeeds or fails
// separately. From Start until the transfer has ended, the program must not touch the
// spans' buffers or the notification's data. The transfer can then be started again,
// which allocates nothing.
type Transfer struct {
	conn     *Conn
	session  *session
	config   TransferConfig
	handle   *transfer.Handle
	results  []error
	plan     plan
	holders  []*Memory // of the buffers, once surveyed
	surveyed bool
	pinned   []*Memory // from Start to the end
	run      func()    // bound once
}

// NewTransfer prepares a transfer without starting it. It copies the list of spans.
func (c *Conn) NewTransfer(config TransferConfig) (*Transfer, error) {
	if config.Direction != Get && config.Direction != Put {
		return nil, fmt.Errorf("%w: direction %d is neither Get nor Put", ucs.ErrInvalid, config.Direction)
	}
	s := c.line.session.Load()
	if s == nil {
		return nil, fmt.Errorf("%w: open the peer's memory first", ucs.ErrNotConnected)
	}
	handle, err := transfer.New(len(config.Spans), s.nudge)
	if err != nil {
		return nil, err
	}
	config.Spans = slices.Clone(config.Spans)
	t := &Transfer{conn: c, session: s, config: config, handle: handle, plan: plan{wanted: true}}
	t.run = t.move
	return t, nil
}

// StartTransfer is NewTransfer and Start.
func (c *Conn) StartTransfer(config TransferConfig) (*Transfer, error) {
	t, err := c.NewTransfer(config)
	if err != nil {
		return nil, err
	}
	t.plan.wanted = false // unless it is started again
	return t, t.Start()
}

// Start starts the transfer and returns at once. It returns an error that matches
// ucs.ErrBusy if the transfer is running.
func (t *Transfer) Start() error {
	results, err := t.handle.Begin()
	if err != nil {
		return err
	}
	t.results = results
	t.pinBuffers()
	go t.run()
	return nil
}

// pinBuffers keeps the Memories of all the buffers open. The batch does that only once it
// gets to a span, when the caller may have freed the bytes already.
func (t *Transfer) pinBuffers() {
	if !t.surveyed {
		t.holders, t.surveyed = holdersOf(t.config.Spans), true
	}
	for _, m := range t.holders {
		if m.pin() { // the batch reports one that is closed
			t.pinned = append(t.pinned, m)
		}
	}
	if n := t.config.Notification; n != nil {
		t.pinned = append(t.pinned, pin(n.Data))
	}
}

// holdersOf returns the Memories that the spans name, and the allocated ones that hold
// their buffers.
func holdersOf(spans []Span) (holders []*Memory) {
	for len(spans) > 0 {
		m, n := spans[0].Memory, 1
		if m != nil {
			for n < len(spans) && spans[n].Memory == m {
				n++
			}
		} else {
			var low, high uint64
			m, low, high = allocationOf(spans[0].Buf)
			n += leadingInRange(spans[1:], low, high-low)
		}
		if m != nil {
			holders = append(holders, m)
		}
		spans = spans[n:]
	}
	return holders
}

// leadingInRange returns how many spans have a Buf that starts in size bytes from an address.
func leadingInRange(spans []Span, low, size uint64) int {
	for i := range spans {
		if s := &spans[i]; mem.Addr(s.Buf)-low >= size || s.Memory != nil {
			return i
		}
	}
	return len(spans)
}

// transferLimit is a Transfer as a limit, which ends with Cancel.
type transferLimit Transfer

func (t *transferLimit) Err() error          { return t.handle.Canceled() }
func (*transferLimit) Done() <-chan struct{} { return nil }

func (t *Transfer) move() {
	s, lim := t.session, (*transferLimit)(t)
	b := newBatch(s, lim, t.config.Direction)
	b.results, b.patience = t.results, s.config.CancelTimeout
	err := b.runPlanned(&t.plan, t.config.Spans, t.config.Remote)
	b.free()
	if n := t.config.Notification; n != nil && err == nil {
		err = s.send(lim, &outgoing{channel: wire.TagChannel, key: n.Tag, data: n.Data})
	}
	for _, m := range t.pinned {
		m.unpin()
	}
	t.pinned = t.pinned[:0]
	t.handle.End(t.conn.report(s, err))
}

// Poll reports, without waiting, whether the transfer has ended. If so, err is what Wait returns.
func (t *Transfer) Poll() (ended bool, err error) { return t.handle.Poll() }

// Done returns a channel that receives one value each time that the transfer ends. Start
// discards a value that nobody has received.
func (t *Transfer) Done() <-chan struct{} { return t.handle.Done() }

// Wait returns when the transfer has ended, with the error of the first span that failed,
// or of the notification. If ctx ends first, Wait cancels the transfer and returns ctx's
// error once it has stopped.
func (t *Transfer) Wait(ctx context.Context) error { return t.handle.Wait(ctx) }

// Cancel makes the transfer end soon, and does not wait for that. The spans that it has not
// finished fail with an error that matches ucs.ErrCanceled, and may have moved in part.
func (t *Transfer) Cancel() { t.handle.Cancel() }

// Result returns the error of one span, by its index, once the transfer has ended.
func (t *Transfer) Result(span int) error { return t.handle.Result(span) }

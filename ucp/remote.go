package ucp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Remote is memory of a connection's peer. Writes to it are ordered, among
// themselves and with messages, only by Flush.
type Remote struct {
	conn   *Conn
	memory *core.Remote
}

var (
	_ io.ReaderAt = (*Remote)(nil)
	_ io.WriterAt = (*Remote)(nil)
)

// Share returns the key with which the peer's Open gains m's access. It stays
// valid until m is closed.
func (c *Conn) Share(ctx context.Context, m *Memory) ([]byte, error) {
	if m == nil || m.node != c.node {
		return nil, fmt.Errorf("%w: the memory is not from this connection's Listener, Dialer or Mesh", ucs.ErrInvalid)
	}
	if m.closed.Load() {
		return nil, fmt.Errorf("memory: %w", ucs.ErrClosed)
	}
	w := c.begin()
	defer c.end(w)
	if err := c.awaitConnected(ctx, w); err != nil {
		return nil, err
	}
	key, err := c.ep.Share(m.memory.In(c.shard.worker))
	if err == nil && !m.shared.Swap(true) {
		c.node.services.Add(1)
	}
	return key, err
}

// Open parses what the peer's Share returned.
func (c *Conn) Open(ctx context.Context, key []byte) (*Remote, error) {
	w := c.begin()
	defer c.end(w)
	if err := c.awaitConnected(ctx, w); err != nil {
		return nil, err
	}
	memory, err := c.ep.Open(key)
	if err != nil {
		return nil, err
	}
	return &Remote{c, memory}, nil
}

func (c *Conn) awaitConnected(ctx context.Context, w *waiter) error {
	if c.path.Transport != "" && c.closed == nil {
		return nil
	}
	return c.awaitOrLeave(ctx, w, c.ep.Flush(&w.Request))
}

// Flush returns when all earlier puts are visible at the peer.
func (c *Conn) Flush(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := c.begin()
	err := c.awaitOrLeave(ctx, w, c.ep.Flush(&w.Request))
	c.end(w)
	return err
}

// Len returns the size of the memory.
func (m *Remote) Len() int { return m.memory.Len() }

// Close releases the key; closing the connection does too.
func (m *Remote) Close() error {
	return m.conn.shard.locked(func() error {
		m.memory.Close()
		return nil
	})
}

// A Span is a local buffer, and the offset of its bytes in remote memory.
type Span struct {
	Buf    []byte
	Offset int64
}

// Get fills buf from offset.
func (m *Remote) Get(ctx context.Context, buf []byte, offset int64) error {
	return m.transferOne(ctx, Span{buf, offset}, (*core.Remote).Get)
}

// Put writes buf at offset. It returns when buf may be reused; only Conn.Flush
// tells that the data is visible at the peer.
func (m *Remote) Put(ctx context.Context, buf []byte, offset int64) error {
	return m.transferOne(ctx, Span{buf, offset}, (*core.Remote).Put)
}

// GetAll is Get for many spans, which are in flight together. It returns the
// first error.
func (m *Remote) GetAll(ctx context.Context, spans []Span) error {
	return m.transfer(ctx, spans, (*core.Remote).Get)
}

// PutAll is to Put what GetAll is to Get.
func (m *Remote) PutAll(ctx context.Context, spans []Span) error {
	return m.transfer(ctx, spans, (*core.Remote).Put)
}

// A poster starts a put or a get.
type poster func(*core.Remote, []byte, uint64, *core.Request) error

func (m *Remote) transferOne(ctx context.Context, span Span, post poster) error {
	if ctx.Err() != nil || span.Offset < 0 {
		return checkAccess(ctx, span.Offset)
	}
	c := m.conn
	w := c.begin()
	return c.finish(ctx, w, post(m.memory, span.Buf, uint64(span.Offset), &w.Request))
}

// maxInFlight is how many spans of one call are posted at a time.
const maxInFlight = 64

func (m *Remote) transfer(ctx context.Context, spans []Span, post poster) error {
	c, s := m.conn, m.conn.shard
	s.lock()
	defer s.unlock()
	var flight [maxInFlight]*waiter
	var first error
	for posted, ended := 0, 0; ended < posted || posted < len(spans) && first == nil; {
		if first == nil && posted < len(spans) && posted-ended < maxInFlight {
			w, span := s.getWaiter(), spans[posted]
			if first = checkAccess(ctx, span.Offset); first == nil {
				if err := post(m.memory, span.Buf, uint64(span.Offset), &w.Request); err != nil {
					first = c.await(ctx, w, err)
				}
			}
			flight[posted%maxInFlight] = w
			posted++
			continue
		}
		w := flight[ended%maxInFlight]
		first = cmp.Or(first, c.await(ctx, w, nil))
		s.putWaiter(w)
		ended++
	}
	return first
}

func checkAccess(ctx context.Context, offset int64) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if offset < 0 {
		return fmt.Errorf("%w: offset %d is negative", ucs.ErrInvalid, offset)
	}
	return nil
}

// ReadAt is Get for io.ReaderAt: it stops at the end of the memory, with io.EOF.
func (m *Remote) ReadAt(buf []byte, offset int64) (int, error) {
	if offset >= int64(m.Len()) {
		return 0, io.EOF
	}
	n := min(len(buf), m.Len()-int(max(offset, 0)))
	if err := m.Get(context.Background(), buf[:n], offset); err != nil {
		return 0, notEOF(err)
	}
	if n < len(buf) {
		return n, io.EOF
	}
	return n, nil
}

// notEOF keeps a peer that has closed from passing for the end of its memory.
func notEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%w: it closed the connection", ucs.ErrPeerFailed)
	}
	return err
}

// WriteAt is Put and Flush, for io.WriterAt.
func (m *Remote) WriteAt(buf []byte, offset int64) (int, error) {
	ctx := context.Background()
	if err := m.Put(ctx, buf, offset); err != nil {
		return 0, err
	}
	if err := m.conn.Flush(ctx); err != nil {
		return 0, err
	}
	return len(buf), nil
}

// Atomic applies any atomic operation to the aligned 32- or 64-bit word at offset,
// and returns what the word held before. If it returns its context's error, the
// operation may still take effect.
func (m *Remote) Atomic(ctx context.Context, a uct.Atomic, offset int64) (old uint64, err error) {
	if ctx.Err() != nil || offset < 0 {
		return 0, checkAccess(ctx, offset)
	}
	c := m.conn
	w := c.begin()
	if err = m.memory.Atomic(a, uint64(offset), &w.Request); !w.succeeded(err) {
		err = c.awaitOrLeave(ctx, w, err)
	}
	if err == nil {
		old = w.Value()
	}
	c.end(w)
	return old, err
}

// FetchAdd is Atomic for adding to a 64-bit word.
func (m *Remote) FetchAdd(ctx context.Context, offset int64, delta uint64) (old uint64, err error) {
	return m.Atomic(ctx, uct.Atomic{Op: uct.AtomicAdd, Size: 8, Value: delta}, offset)
}

// CompareSwap is Atomic for setting a 64-bit word to swap if it equals compare.
func (m *Remote) CompareSwap(ctx context.Context, offset int64, compare, swap uint64) (old uint64, err error) {
	return m.Atomic(ctx, uct.Atomic{Op: uct.AtomicCompareSwap, Size: 8, Compare: compare, Value: swap}, offset)
}

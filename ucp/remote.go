package ucp

import (
	"context"
	"fmt"
	"io"
	"math"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Remote gives access to a Memory of a connection's peer. Accesses are not ordered with
// each other or with messages, so wait for one to finish before you start anything that
// depends on it.
type Remote struct {
	conn    *Conn
	session *session
	key     uint64
	size    int
	access  Access
	mapping *mapping       // nil if the peer's CPU serves it
	railed  *fabric.Remote // nil without rails
	inset   uint8          // of its start from a multiple of 8, in the peer's addresses
	closed  atomic.Bool

	onGPU      bool
	gpuMapping *mapping // in place of mapping
}

var (
	_ io.ReaderAt = (*Remote)(nil)
	_ io.WriterAt = (*Remote)(nil)
)

var (
	errRefused      = fmt.Errorf("%w: the peer has closed that memory", ucs.ErrRemoteAccess)
	errFaulted      = fmt.Errorf("%w: the peer cannot touch that memory, as when its file has been truncated or its GPU has failed", ucs.ErrRemoteAccess)
	errMisaligned   = fmt.Errorf("%w: an atomic's word must be aligned to its size", ucs.ErrInvalid)
	errRemoteClosed = fmt.Errorf("remote memory: %w", ucs.ErrClosed)
	errOtherProcess = fmt.Errorf("%w: the descriptor is from another process than this connection's peer, or from an earlier life of it", ucs.ErrStale)
)

// accessError returns the error for the answer to a remote access.
func accessError(status wire.Status) error {
	switch status {
	case wire.OK:
		return nil
	case wire.Faulted:
		return errFaulted
	case wire.Misaligned:
		return errMisaligned
	}
	return errRefused
}

// Share returns m's Descriptor, which the peer passes to Open. It also keeps the garbage
// collector from closing the connection, so the peer can go on using the memory even if
// the program drops the Conn.
func (c *Conn) Share(ctx context.Context, m *Memory) ([]byte, error) {
	if m == nil {
		return nil, fmt.Errorf("%w: there is no memory to share", ucs.ErrInvalid)
	}
	s, err := c.line.current(ctx)
	if err != nil {
		return nil, err
	}
	s.in.Lock()
	err = s.sendError()
	if err == nil && s.owner == nil {
		s.owner = c
		s.attend()
	}
	s.in.Unlock()
	if err != nil {
		return nil, c.report(s, err)
	}
	if s.oneSided() {
		if err := s.register(ctx, m); err != nil {
			return nil, err
		}
	}
	return m.Descriptor()
}

// Open gives access to the peer's memory, given the result of the peer's
// [Memory.Descriptor]. It takes a round trip, so keep the Remote for as long as you need
// it.
func (c *Conn) Open(ctx context.Context, descriptor []byte) (*Remote, error) {
	process, key, err := parseDescriptor(descriptor)
	if err != nil {
		return nil, err
	}
	s, err := c.line.current(ctx)
	if err != nil {
		return nil, err
	}
	if process != s.peer.Process {
		return nil, errOtherProcess
	}
	f := wire.Frame{Type: wire.Open, Key: key}
	if s.shared != nil {
		f.Code = 1
	}
	o := newOp(make([]byte, 2))
	defer o.free()
	asked := time.Now()
	if err := s.ask(ctx, f, o); err != nil {
		return nil, c.report(s, err)
	}
	s.in.Lock()
	s.noteRoundTrip(time.Since(asked)) // which the first transfer would overestimate
	s.in.Unlock()
	if o.status != wire.OK && o.status != wire.Mapped || o.value > 1<<62 {
		return nil, accessError(wire.Refused)
	}
	m := &Remote{conn: c, session: s, key: key, size: int(o.value), access: Access(o.buf[0]) & RemoteAll, inset: o.buf[1] % 8}
	m.onGPU = o.buf[0]&wire.OnGPU != 0
	if o.status == wire.Mapped && m.onGPU {
		m.gpuMapping = s.mapPeerGPU(o.id, key, m.size)
	} else if o.status == wire.Mapped {
		m.mapping = s.mapPeer(o.id, key, m.size, m.access)
	}
	if s.oneSided() || s.rails != nil && !m.onGPU {
		if err := m.joinRails(ctx); err != nil {
			return nil, c.report(s, err)
		}
	}
	return m, nil
}

// Flush returns when all earlier puts are visible at the peer. It returns an error if the
// peer has refused one of them since the last Flush.
func (c *Conn) Flush(ctx context.Context) error {
	s, err := c.line.current(ctx)
	if err != nil {
		return err
	}
	return c.report(s, s.flushPuts(ctx))
}

func (s *session) flushPuts(ctx context.Context) error {
	s.out.Lock()
	puts, due := s.remotes.puts, s.remotes.puts != s.remotes.flushed
	s.out.Unlock()
	if !due {
		if err := ctx.Err(); err != nil {
			return err
		}
		return s.mayAccess()
	}
	o := newOp(nil)
	defer o.free()
	if err := s.ask(ctx, wire.Frame{Type: wire.Flush}, o); err != nil {
		return err
	}
	s.out.Lock()
	defer s.out.Unlock()
	s.remotes.flushed = max(s.remotes.flushed, puts)
	return accessError(o.status)
}

// Len returns the size of the memory.
func (m *Remote) Len() int { return m.size }

// Close releases what this side holds for the memory; closing the connection does too.
// Operations that have not ended may fail.
func (m *Remote) Close() error {
	switch {
	case m.closed.Swap(true):
	case m.mapping != nil:
		m.session.releaseMapping(m.key, m.mapping)
	case m.gpuMapping != nil:
		m.session.releaseMapping(m.key, m.gpuMapping)
	case m.railed != nil:
		m.session.rails.Release(m.railed)
	}
	return nil
}

// check returns why an access is not allowed, or nil.
func (m *Remote) check(access Access, offset int64, n int) error {
	switch {
	case m.closed.Load():
		return errRemoteClosed
	case offset < 0:
		return fmt.Errorf("%w: offset %d is negative", ucs.ErrInvalid, offset)
	case m.access&access == 0:
		return fmt.Errorf("%w: the peer's memory does not have that access", ucs.ErrRemoteAccess)
	case offset > int64(m.size) || n > m.size-int(offset):
		return fmt.Errorf("%w: %d bytes at offset %d do not fit a memory of %d", ucs.ErrRemoteAccess, n, offset, m.size)
	}
	return nil
}

// Get reads len(buf) bytes from the peer's memory, starting at offset.
func (m *Remote) Get(ctx context.Context, buf []byte, offset int64) error {
	return m.moveOne(ctx, Get, buf, offset)
}

// Put writes buf to the peer's memory, starting at offset. It returns when buf may be
// reused, which may be before the data has arrived. [Conn.Flush] waits until the data is
// visible at the peer.
func (m *Remote) Put(ctx context.Context, buf []byte, offset int64) error {
	if m.mapping != nil || m.onGPU || m.railed != nil && m.session.rails.Wants(len(buf)) {
		return m.moveOne(ctx, Put, buf, offset)
	}
	if err := m.check(RemoteWrite, offset, len(buf)); err != nil {
		return err
	}
	defer pin(buf).unpin()
	return m.conn.report(m.session, m.session.put(ctx, m.key, buf, uint64(offset)))
}

// put sends puts that the peer does not answer.
func (s *session) put(lim limit, key uint64, buf []byte, offset uint64) error {
	s.out.Lock()
	defer s.out.Unlock()
	for rest := buf; len(rest) > 0; s.out.Yield() {
		if err := lim.Err(); err != nil {
			return err
		}
		room, err := s.reserve(lim, min(len(rest), maxPiece))
		if err != nil {
			return err
		}
		s.remotes.puts++
		s.writeData(&wire.Frame{Type: wire.Put, Key: key, Offset: offset}, rest[:room])
		rest, offset = rest[room:], offset+uint64(room)
	}
	s.counters.put.add(len(buf))
	return s.settle(lim)
}

// GetAll is Get for many spans, which are in flight together. It returns the error of the
// first that fails. A Transfer does the same in the background, and reports on each span.
func (m *Remote) GetAll(ctx context.Context, spans []Span) error { return m.move(ctx, Get, spans) }

// PutAll writes many spans at once, and returns when the data is visible at the peer. It
// returns the error of the first span that fails.
func (m *Remote) PutAll(ctx context.Context, spans []Span) error { return m.move(ctx, Put, spans) }

func (m *Remote) move(ctx context.Context, direction Direction, spans []Span) error {
	b := newBatch(m.session, ctx, direction)
	defer b.free()
	return m.conn.report(m.session, b.run(spans, m))
}

func (m *Remote) moveOne(ctx context.Context, direction Direction, buf []byte, offset int64) error {
	if m.moveDirect(ctx, direction, buf, offset) {
		return m.conn.report(m.session, nil)
	}
	b := newBatch(m.session, ctx, direction)
	defer b.free()
	b.single[0] = Span{Buf: buf, Offset: offset}
	return m.conn.report(m.session, b.run(b.single[:], m))
}

// ReadAt is Get for io.ReaderAt: it stops at the end of the memory, with io.EOF.
func (m *Remote) ReadAt(buf []byte, offset int64) (int, error) {
	if offset >= int64(m.Len()) {
		return 0, io.EOF
	}
	n := min(len(buf), m.Len()-int(max(offset, 0)))
	if err := m.Get(context.Background(), buf[:n], offset); err != nil {
		return 0, err
	}
	if n < len(buf) {
		return n, io.EOF
	}
	return n, nil
}

// WriteAt is Put for io.WriterAt. It returns when the data is visible at the peer.
func (m *Remote) WriteAt(buf []byte, offset int64) (int, error) {
	if err := m.moveOne(context.Background(), Put, buf, offset); err != nil {
		return 0, err
	}
	return len(buf), nil
}

func checkAtomic(a uct.Atomic) error {
	switch {
	case a.Op >= uct.NumAtomicOps || a.Size != 4 && a.Size != 8:
		return fmt.Errorf("%w: there is no atomic %v of %d bytes", ucs.ErrInvalid, a.Op, a.Size)
	case a.Size == 4 && max(a.Value, a.Compare) > math.MaxUint32:
		return fmt.Errorf("%w: the operands of an atomic of 4 bytes must fit them", ucs.ErrInvalid)
	}
	return nil
}

// Atomic applies any atomic operation to the aligned 32- or 64-bit word at offset, and
// returns what the word held before. If it returns its context's error, the operation may
// still take effect.
func (m *Remote) Atomic(ctx context.Context, a uct.Atomic, offset int64) (old uint64, err error) {
	if err := checkAtomic(a); err != nil {
		return 0, err
	}
	if err := m.check(RemoteAtomic, offset, int(a.Size)); err != nil {
		return 0, err
	}
	s := m.session
	switch {
	case m.mapping != nil:
		old, err = m.atomicDirect(ctx, a, offset)
		return old, m.conn.report(s, err)
	case s.oneSided():
		old, err = m.deviceAtomic(ctx, a, offset)
	default:
		old, err = m.servedAtomic(ctx, a, offset)
	}
	if err != nil {
		return 0, m.conn.report(s, err)
	}
	s.counters.atomics.Add(1)
	return old, nil
}

func (m *Remote) servedAtomic(ctx context.Context, a uct.Atomic, offset int64) (uint64, error) {
	o := newOp(nil)
	defer o.free()
	f := wire.Frame{Type: wire.Atomic, Code: uint16(a.Op) | uint16(a.Size)<<8, Key: m.key, Offset: uint64(offset), Size: a.Value, Compare: a.Compare}
	if err := m.session.ask(ctx, f, o); err != nil {
		return 0, err
	}
	return o.value, accessError(o.status)
}

// FetchAdd atomically adds delta to the aligned 64-bit word at offset, and returns the
// word's old value.
func (m *Remote) FetchAdd(ctx context.Context, offset int64, delta uint64) (old uint64, err error) {
	return m.Atomic(ctx, uct.Atomic{Op: uct.AtomicAdd, Size: 8, Value: delta}, offset)
}

// CompareSwap atomically sets the aligned 64-bit word at offset to swap if it equals
// compare. It returns the word's old value either way.
func (m *Remote) CompareSwap(ctx context.Context, offset int64, compare, swap uint64) (old uint64, err error) {
	return m.Atomic(ctx, uct.Atomic{Op: uct.AtomicCompareSwap, Size: 8, Compare: compare, Value: swap}, offset)
}

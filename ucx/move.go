package ucx

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A Direction is the way that a transfer's data goes.
type Direction uint8

// The directions.
const (
	Get Direction = iota // reads from the peer's memory
	Put                  // writes to it
)

// A Span is a local buffer, and the place of its bytes in a peer's memory.
type Span struct {
	Buf    []byte
	Offset int64
	Remote *Remote

	// Memory, if set, names the local bytes in place of Buf: Len of them, from MemoryOffset.
	Memory       *Memory
	MemoryOffset int64
	Len          int
}

// A mover keeps the spans of one call in flight, each on RDMA or on TCP.
type mover struct {
	conn   *Conn
	rdma   rdmaBatch
	gets   fifo.Queue[*request]
	held   []*Memory // that the buffers are in
	unsent int       // staged since the last drain
}

var movers = sync.Pool{New: func() any { return new(mover) }}

const (
	getsInFlight = 256
	// getsPerWrite gets share a system call.
	getsPerWrite = 32
)

// move reads or writes spans. One that is invalid fails alone, and any other error
// fails them all. results, unless it is nil, gets each span's error.
func (c *Conn) move(ctx context.Context, d Direction, spans []Span, results []error) error {
	if slices.ContainsFunc(spans, func(s Span) bool { return s.Memory != nil || s.Len != 0 || s.MemoryOffset != 0 }) {
		return c.moveNamed(ctx, d, spans, results)
	}
	m := movers.Get().(*mover)
	m.conn = c
	regions := &c.worker.regions
	for i := range spans {
		if memory := regions.borrow(spans[i].Buf, false); memory != nil {
			m.held = append(m.held, memory)
		}
	}
	var invalid error
	err := c.usable(ctx)
	for i := 0; i < len(spans) && err == nil; i++ {
		if address, refusal := c.locate(&spans[i]); refusal == nil {
			err = m.start(ctx, d, spans[i].Buf, address, spans[i].Remote.key)
		} else {
			invalid = cmp.Or(invalid, refusal)
			if results != nil {
				results[i] = refusal
			}
		}
	}
	err = m.finish(ctx, err)
	for _, memory := range m.held {
		regions.giveBack(memory)
	}
	clear(m.held)
	m.conn, m.held = nil, m.held[:0]
	movers.Put(m)
	failAll(results, err)
	return cmp.Or(err, invalid)
}

func failAll(results []error, err error) {
	if err != nil {
		for i := range results {
			results[i] = cmp.Or(results[i], err)
		}
	}
}

func (c *Conn) locate(s *Span) (uint64, error) {
	if s.Remote == nil || s.Remote.conn != c {
		return 0, fmt.Errorf("%w: a span's Remote was not opened on this connection", ucs.ErrInvalid)
	}
	return s.Remote.at(s.Offset, len(s.Buf)+s.Len)
}

func (m *mover) start(ctx context.Context, d Direction, buf []byte, address uint64, key wire.Key) error {
	c := m.conn
	if c.reaches(key, nil) {
		if err := c.startRDMA(ctx, &m.rdma, d, buf, nil, address, key); !errors.Is(err, errUnregistered) {
			return err
		}
	}
	for part := range slices.Chunk(buf, turn) {
		var err error
		if d == Get {
			err = m.get(ctx, part, address, key.Type)
		} else {
			err = m.put(ctx, part, address, key.Type)
		}
		if err != nil {
			return err
		}
		address += uint64(len(part))
	}
	return nil
}

func (m *mover) put(ctx context.Context, data []byte, address uint64, memory wire.MemoryType) error {
	c := m.conn
	f := wire.Frame{ID: wire.TCPPut, Address: address}
	if memory != wire.HostMemory { // which the peer's kernel cannot write to
		f = wire.Frame{ID: wire.Put, Address: address, Endpoint: c.peerID, Memory: memory}
	}
	if err := c.lock(ctx); err != nil {
		return err
	}
	c.link.out.stageParts(&f, data, c.link.maxData(f.ID))
	return m.staged(ctx, wire.MaxFields+len(data))
}

func (m *mover) get(ctx context.Context, buf []byte, address uint64, memory wire.MemoryType) error {
	c := m.conn
	if m.gets.Len() == getsInFlight {
		if err := m.awaitGet(ctx); err != nil {
			return err
		}
	}
	r := c.newRequest(wire.Get, buf, len(buf))
	m.gets.Push(r)
	if err := c.lock(ctx); err != nil {
		return err
	}
	c.link.out.stage(&wire.Frame{ID: wire.Get, Address: address, Size: r.size, Endpoint: c.peerID, Request: r.id, Memory: memory}, false)
	return m.staged(ctx, turn/getsPerWrite)
}

// staged unlocks the outbox, and writes it once a turn's worth is there.
func (m *mover) staged(ctx context.Context, weight int) error {
	l := m.conn.link
	m.unsent += weight
	if m.unsent < turn {
		l.out.mu.Unlock()
		return nil
	}
	m.unsent = 0
	return l.drain(ctx, m.conn)
}

func (m *mover) awaitGet(ctx context.Context) error {
	r := m.gets.Pop()
	defer r.free()
	return r.wait(ctx)
}

// finish waits for what is in flight, or after an error takes the buffers back.
func (m *mover) finish(ctx context.Context, err error) error {
	if l := m.conn.link; m.unsent > 0 {
		m.unsent = 0
		l.out.mu.Lock()
		err = cmp.Or(err, l.drain(ctx, m.conn))
	}
	for m.gets.Len() > 0 {
		if err == nil {
			err = m.awaitGet(ctx)
		} else {
			m.gets.Pop().free()
		}
	}
	return cmp.Or(m.rdma.wait(), err)
}

package ucx

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
)

// Cards reach GPU memory by its dma-buf. On TCP, and on cards that refuse that, it moves through
// pinned host memory. A peer need not tell it from the host's either way, so its key says
// "host", which suits a UCX that was built without CUDA too.

// A GPUBuffer is memory on a GPU: a *cuda.Buffer.
type GPUBuffer = device.Buffer

// RegisterGPU is Register for a buffer on a GPU, which it takes over: closing the Memory
// closes the buffer. The Memory has no Bytes, so a Span names it by Memory and MemoryOffset.
// It cannot have RemoteAtomic.
func (w *Worker) RegisterGPU(buf GPUBuffer, access Access) (*Memory, error) {
	if buf == nil || access&^(RemoteRead|RemoteWrite) != 0 {
		return nil, fmt.Errorf("%w: RegisterGPU needs a buffer, and no access but RemoteRead and RemoteWrite", ucs.ErrInvalid)
	}
	region, err := buf.Take()
	if err != nil {
		return nil, err
	}
	m := &Memory{worker: w, size: region.Len, access: access, gpu: region}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := w.regions.add(m); err != nil {
		return nil, errors.Join(err, region.Close())
	}
	for _, c := range w.cards {
		if err := m.registerDMABuf(c); err != nil {
			w.config.Logger.Info("ucx: GPU memory goes through the host, and not by a card", "card", c.name, "error", err)
		}
	}
	return m, nil
}

func (m *Memory) registerDMABuf(c *card) error {
	fd, offset, err := m.gpu.DMABuf()
	if err != nil {
		return err
	}
	mr, err := c.pd.RegisterDMABufAt(fd, offset, uint64(m.size), m.address, m.rights())
	if err == nil {
		m.addRegistration(c, mr)
	}
	return err
}

// GPU returns the index of the GPU that the memory is on. It returns false for the host's
// memory, and after Close.
func (m *Memory) GPU() (index int, ok bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if m.gpu == nil || m.closed {
		return 0, false
	}
	return m.gpu.Device.Ordinal(), true
}

// touchGPU is touch, on a copy of the bytes. It needs the Memory's lock.
func (a *access) touchGPU(limit int, use func([]byte) (int, error)) (n int, err error) {
	gpu, address := a.memory.gpu.Device, a.memory.gpu.Address+uint64(a.offset)
	stage, err := gpu.Stage()
	if err != nil {
		return 0, err
	}
	defer gpu.Unstage(stage)
	b := stage[:min(limit, a.left, len(stage))]
	move := func(n int) error {
		if n == 0 {
			return nil
		}
		return gpu.Copy([]device.Copy{device.Between(address, mem.Addr(b), n, a.writes)})
	}
	if !a.writes {
		if err := move(len(b)); err != nil {
			return 0, err
		}
	}
	n, err = use(b)
	if a.writes {
		err = cmp.Or(err, move(n))
	}
	a.offset += n
	a.left -= n
	return n, err
}

// hold keeps a Memory that a span names open, until giveBack.
func (t *regionTable) hold(m *Memory) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	open := t.slots[m.address>>slotBits] == m
	if open {
		m.users++
	}
	return open
}

// A namedMove is a move in which some spans name their local bytes by a Memory.
type namedMove struct {
	conn      *Conn
	ctx       context.Context
	direction Direction
	spans     []Span // a copy, so that callers can keep theirs on the stack

	mu      sync.Mutex
	results []error
}

// moveNamed is move for such spans.
func (c *Conn) moveNamed(ctx context.Context, d Direction, spans []Span, results []error) error {
	if results == nil {
		results = make([]error, len(spans))
	}
	n := &namedMove{conn: c, ctx: ctx, direction: d, spans: slices.Clone(spans), results: results}
	pipeline := device.Pipeline{Inbound: d == Get, Move: n.moveParts, Fail: n.fail}
	var onHost []device.Part
	var direct []int
	var batch rdmaBatch
	var held *Memory
	for i := range spans {
		s := &spans[i]
		m, part := s.Memory, device.Part{Span: i, Buf: s.Buf}
		if m != nil && m != held && m.worker == c.worker && c.worker.regions.hold(m) {
			held = m
			defer c.worker.regions.giveBack(m)
		}
		switch err := n.check(s, m == held); {
		case err != nil:
			n.fail(i, err)
		case m != nil && m.gpu != nil && c.reaches(s.Remote.key, m):
			direct = append(direct, i)
			names := m.gpu.Names()[s.MemoryOffset:][:s.Len]
			n.fail(i, c.startRDMA(ctx, &batch, d, names, m, s.Remote.address+uint64(s.Offset), s.Remote.key))
		case m != nil && m.gpu != nil:
			part.Address, part.Len = m.gpu.Address+uint64(s.MemoryOffset), s.Len
			for part.Len > 0 && c.usable(ctx) == nil {
				pipeline.Add(m.gpu.Device, part.Cut(device.StageSize))
			}
			if part.Len > 0 {
				n.fail(i, c.usable(ctx))
			}
		case m != nil:
			part.Buf = m.Bytes()[s.MemoryOffset:][:s.Len]
			fallthrough
		default:
			onHost = append(onHost, part)
		}
	}
	n.moveParts(onHost)
	pipeline.Wait()
	failure := batch.wait()
	for _, i := range direct {
		n.fail(i, failure)
	}
	for _, part := range onHost {
		n.fail(part.Span, part.Err)
	}
	return cmp.Or(results...)
}

func (n *namedMove) check(s *Span, open bool) error {
	switch m := s.Memory; {
	case m == nil && (s.Len != 0 || s.MemoryOffset != 0), m != nil && s.Buf != nil:
		return fmt.Errorf("%w: a span needs either a Buf, or a Memory with its MemoryOffset and Len", ucs.ErrInvalid)
	case m == nil:
		return nil
	case m.worker != n.conn.worker || m.access&ReadOnly != 0 && n.direction == Get:
		return fmt.Errorf("%w: a span's Memory is another worker's, or cannot be written", ucs.ErrInvalid)
	case !open:
		return fmt.Errorf("a span's Memory: %w", ucs.ErrClosed)
	case s.MemoryOffset < 0 || s.Len < 0 || s.MemoryOffset > int64(m.size-s.Len):
		return fmt.Errorf("%w: %d bytes at offset %d do not fit a local Memory of %d", ucs.ErrInvalid, s.Len, s.MemoryOffset, m.size)
	}
	_, err := n.conn.locate(s)
	return err
}

func (n *namedMove) fail(span int, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.results[span] = cmp.Or(n.results[span], err)
}

// moveParts moves parts that are in host memory.
func (n *namedMove) moveParts(parts []device.Part) {
	spans, results := make([]Span, len(parts)), make([]error, len(parts))
	for i, part := range parts {
		s := &n.spans[part.Span]
		spans[i] = Span{Buf: part.Buf, Offset: s.Offset + int64(part.At), Remote: s.Remote}
	}
	_ = n.conn.move(n.ctx, n.direction, spans, results) // its error is among the results
	for i := range parts {
		parts[i].Err = results[i]
	}
}

package ucp

import (
	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/uct"
)

// This file serves the peer's access to this side's memory with the CPU. Each request is
// checked and answered by itself, so one that is refused costs no other. The functions
// need the inbound lock, unless they say otherwise.

const (
	// maxPiece is the most that one request moves, and so about how long any other frame
	// waits for its turn.
	maxPiece = 256 << 10
	// Pieces up to maxBatched are copied into the queue, and share a system call with
	// others until that has maxBatch.
	maxBatched = 4 << 10
	maxBatch   = 128 << 10
	// maxGets is more than a correct peer can ask for without reading the answers.
	maxGets = 1 << 18
)

// A request is a get that waits for room in the link.
type request struct {
	id, offset, size uint64
	memory           *Memory
}

func (s *session) onRequest(f *wire.Frame) error {
	if f.Type == wire.Flush {
		s.answer(f.ID, s.remotes.putStatus, 0, nil)
		s.remotes.putStatus = wire.OK
		return nil
	}
	if f.Type == wire.Relay {
		return s.onRelay(f)
	}
	m := findMemory(f.Key)
	if m != nil && !s.keeper.permanent {
		s.attend()
	}
	if m.onGPU() && (f.Type == wire.Get || f.Type == wire.Put) {
		return s.onGPURequest(f, m)
	}
	switch f.Type {
	case wire.Open:
		s.onOpen(f, m)
	case wire.Get:
		return s.onGet(f, m)
	case wire.Put:
		s.remotes.put = putSink{memory: m, offset: f.Offset}
		s.in.sink = &s.remotes.put
	case wire.Atomic:
		return s.onAtomic(f, m)
	}
	return nil
}

func (s *session) onOpen(f *wire.Frame, m *Memory) {
	if m == nil {
		s.answer(f.ID, wire.Refused, 0, nil)
		return
	}
	status := wire.OK
	if f.Code == 1 && s.lend(m, f.ID) {
		status = wire.Mapped
	}
	traits := byte(m.access & RemoteAll)
	if m.onGPU() {
		traits |= wire.OnGPU
	}
	s.answer(f.ID, status, uint64(m.Len()), []byte{traits, byte(mem.Addr(m.bytes) % 8)})
}

func (s *session) onGet(f *wire.Frame, m *Memory) error {
	s.out.Lock()
	defer s.out.Unlock()
	if f.Size > maxPiece || s.out.gets.Len() == maxGets {
		return wire.Violation("a get of %d bytes behind %d others", f.Size, s.out.gets.Len())
	}
	s.in.flushDue = true
	r := request{f.ID, f.Offset, f.Size, m}
	switch alone := !s.out.responding && s.out.crowd == 0 && s.out.gets.Len() == 0 && !s.link.Readable(); {
	case r.size <= maxBatched && len(s.out.queue) < maxBatch:
		s.answerGet(&r, r.size, s.enqueue)
	case alone && s.room(int(r.size)) == int(r.size): // which spares it a goroutine
		s.answerGet(&r, r.size, s.write)
	default:
		s.out.gets.Push(r)
	}
	return nil
}

// serveGet sends what fits of the oldest get that waits. It needs the outbound lock alone.
func (s *session) serveGet() {
	gets := &s.out.gets
	if r := gets.At(0); r.size <= maxBatched && len(s.out.queue) < maxBatch {
		s.answerGet(r, r.size, s.enqueue)
		gets.Pop()
		return
	}
	room, err := s.reserve(noLimit, int(gets.At(0).size))
	if err != nil {
		return
	}
	if !s.gatherGets() && s.answerGet(gets.At(0), uint64(room), s.write) {
		gets.Pop()
	}
}

// gatherGets answers about a piece's worth of the oldest gets with one system call, and
// reports whether it has answered any. It needs the outbound lock.
func (s *session) gatherGets() bool {
	gets := &s.out.gets
	open := make([]*Memory, 0, maxPiece/maxBatched)
	for size := 0; s.gatherer != nil && gets.Len() > 0 && size < maxPiece && len(open) < cap(open); gets.Pop() {
		r := gets.At(0)
		if !r.memory.allows(RemoteRead, r.offset, r.size) || r.memory.isStaged() || s.room(int(r.size)) < int(r.size) || !r.memory.tryAcquire() {
			break
		}
		open, size = append(open, r.memory), size+int(r.size)
		s.counters.servedGets.add(int(r.size))
		s.gather(wire.Frame{Type: wire.Answer, ID: r.id}, r.memory.bytes[r.offset:][:r.size])
	}
	s.endGathering()
	for _, m := range open {
		m.release()
	}
	return len(open) > 0
}

// isStaged reports whether gets are answered from a copy. A fault in mid-frame would cost the
// connection. And the race detector must see the memory read before the frame leaves, since
// the peer may then put to it.
func (m *Memory) isStaged() bool { return m.mayFault || raceorder.Enabled }

// answerGet sends the next n bytes of a get, and reports whether that has ended it. It
// needs the outbound lock.
func (s *session) answerGet(r *request, n uint64, send func(wire.Frame, []byte)) (ended bool) {
	f := wire.Frame{Type: wire.Answer, ID: r.id}
	b, ok := r.memory.acquire(RemoteRead, r.offset, r.size)
	if !ok {
		f.Code = uint16(wire.Refused)
		send(f, nil)
		return true
	}
	defer r.memory.release()
	b = b[:n]
	if r.memory.isStaged() {
		stage := buffers.Get(len(b))
		defer stage.Release()
		if _, err := mem.GuardedCopy(stage.Bytes, b); err != nil {
			f.Code = uint16(wire.Faulted)
			send(f, nil)
			return true
		}
		b = stage.Bytes
	}
	r.offset, r.size = r.offset+n, r.size-n
	if r.size > 0 {
		f.Flags = wire.More
	} else {
		s.counters.servedGets.Count.Add(1)
	}
	s.counters.servedGets.Bytes.Add(n)
	send(f, b)
	return r.size == 0
}

// dropGets needs the outbound lock.
func (s *session) dropGets() {
	for s.out.gets.Len() > 0 {
		s.out.gets.Pop()
	}
}

// A putSink lands the payload of the peer's put.
type putSink struct {
	memory *Memory
	offset uint64
	status wire.Status
}

func (p *putSink) land(s *session, n int) int {
	if p.status != wire.OK {
		return s.skip(n)
	}
	b, ok := p.memory.acquire(RemoteWrite, p.offset, uint64(n))
	if !ok {
		p.status = wire.Refused
		return s.skip(n)
	}
	defer p.memory.release()
	if p.memory.mayFault {
		stage := buffers.Get(min(n, maxPiece))
		defer stage.Release()
		n = s.read(stage.Bytes)
		if _, err := mem.GuardedCopy(b, stage.Bytes[:n]); err != nil {
			p.status = wire.Faulted
		}
	} else {
		n = s.read(b)
	}
	p.offset += uint64(n)
	return n
}

func (p *putSink) landed(s *session) {
	f := &s.in.frame
	if p.status == wire.OK {
		s.counters.servedPuts.add(f.Length)
	}
	if f.ID != 0 {
		s.answer(f.ID, p.status, 0, nil)
	} else if s.remotes.putStatus == wire.OK {
		s.remotes.putStatus = p.status
	}
	p.memory = nil
}

func (s *session) onAtomic(f *wire.Frame, m *Memory) error {
	a := uct.Atomic{Op: uct.AtomicOp(f.Code), Size: uint8(f.Code >> 8), Value: f.Size, Compare: f.Compare}
	if checkAtomic(a) != nil {
		return wire.Violation("the atomic operation %#x", f.Code)
	}
	status, old := wire.Refused, uint64(0)
	if b, ok := m.acquire(RemoteAtomic, f.Offset, uint64(a.Size)); ok {
		switch {
		case mem.Addr(b)%uint64(a.Size) != 0:
			status = wire.Misaligned
		case mem.Guard(func() { old = applyAtomic(a, b) }) != nil:
			status = wire.Faulted
		default:
			status = wire.OK
			s.counters.servedAtomics.Add(1)
		}
		m.release()
	}
	s.answer(f.ID, status, old, nil)
	return nil
}

// applyAtomic applies a valid operation to the aligned word at the start of b.
func applyAtomic(a uct.Atomic, b []byte) (old uint64) {
	if a.Size == 8 {
		return atomics.Apply64(atomics.Op(a.Op), mem.Uint64(b), a.Value, a.Compare)
	}
	return uint64(atomics.Apply32(atomics.Op(a.Op), mem.Uint32(b), uint32(a.Value), uint32(a.Compare)))
}

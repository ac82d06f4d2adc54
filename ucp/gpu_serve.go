package ucp

import (
	"sync"

	"github.com/gouct/gouct/internal/buffers"
	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// This file serves the peer's gets and puts of GPU memory. A busy GPU can keep a copy
// waiting, so goroutines do them, many at a time, and hold none of the session's locks meanwhile.

const (
	// gpuGetters goroutines take turns: one sends while the other's copy is under way.
	gpuGetters = 2
	// gpuServing is how much one takes at a time: half of what a peer nearby has in flight.
	gpuServing = defaultWindow / 2
	// maxHeldPuts is how much may wait for the GPU before the link has to wait too.
	maxHeldPuts = 8 << 20
)

// gpuState is what a session needs once GPU memory is involved.
type gpuState struct {
	relay relayState
	put   gpuPutSink

	mu      sync.Mutex // comes after the session's locks
	queues  [2]fifo.Queue[gpuAccess]
	workers [2]int // both by Direction
	held    int    // the cost of the puts in the queue
	freed   sync.Cond
}

// gpuState needs the inbound lock.
func (s *session) gpuState() *gpuState {
	if s.remotes.gpu == nil {
		g := new(gpuState)
		g.freed.L = &g.mu
		s.remotes.gpu = g
	}
	return s.remotes.gpu
}

// dropRelays follows the session's end. It needs the inbound lock.
func (s *session) dropRelays() {
	if g := s.remotes.gpu; g != nil {
		go g.relay.own.Close()
		go g.relay.peers.Close()
	}
}

// A gpuAccess is one get or put of the peer's.
type gpuAccess struct {
	id      uint64
	region  *device.Region // nil if it was refused at once
	address uint64
	size    int
	place   int             // in the stage or the relay
	data    *buffers.Buffer // of a put
	status  wire.Status
}

// gpuAccess checks a peer's access to a Memory, which may be nil.
func (m *Memory) gpuAccess(need Access, offset, n uint64) gpuAccess {
	if !m.onGPU() || !m.allows(need, offset, n) {
		return gpuAccess{status: wire.Refused}
	}
	return gpuAccess{region: m.gpu.Region, address: m.gpu.Address + offset, size: int(n)}
}

func (a *gpuAccess) gpu() device.Device {
	if a.region == nil {
		return nil
	}
	return a.region.Device
}

// copyAccesses copies between the memories of one GPU and the accesses' places after base.
func copyAccesses(direction Direction, base uint64, accesses []gpuAccess) {
	copies := make([]device.Copy, 0, len(accesses))
	for i := range accesses {
		if a := &accesses[i]; a.region.Enter() {
			copies = append(copies, device.Between(a.address, base+uint64(a.place), a.size, direction == Put))
		} else {
			a.status = wire.Refused
		}
	}
	err := accesses[0].gpu().Copy(copies)
	for i := range accesses {
		if a := &accesses[i]; a.status == wire.OK {
			a.region.Leave()
			if err != nil {
				a.status = wire.Faulted
			}
		}
	}
}

func (s *session) countServed(direction Direction, a *gpuAccess) {
	if a.status == wire.OK && direction == Get {
		s.counters.servedGets.add(a.size)
	} else if a.status == wire.OK {
		s.counters.servedPuts.add(a.size)
	}
}

// onGPURequest takes a Get or a Put. It needs the inbound lock.
func (s *session) onGPURequest(f *wire.Frame, m *Memory) error {
	g := s.gpuState()
	direction, size := Get, f.Size
	if f.Type == wire.Put {
		direction, size = Put, uint64(f.Length)
	}
	a := m.gpuAccess(direction.access(), f.Offset, size)
	a.id = f.ID
	s.out.Lock()
	unread := len(s.out.queue)
	s.out.Unlock()
	switch {
	case size > maxPiece || f.ID == 0 || unread > maxQueue:
		return wire.Violation("an access to GPU memory that is too long, or whose answer it does not read")
	case a.status != wire.OK:
		s.answer(f.ID, a.status, 0, nil)
	case direction == Put:
		a.data = buffers.Get(a.size)
		g.put = gpuPutSink{access: a}
		s.in.sink = &g.put
	case s.queueOnGPU(Get, a) > maxGets:
		return wire.Violation("a get behind %d others", maxGets)
	}
	return nil
}

// A gpuPutSink lands the payload of a put in host memory.
type gpuPutSink struct {
	access gpuAccess
	n      int
}

func (p *gpuPutSink) land(s *session, n int) int {
	n = s.readAt(p.access.data.Bytes, p.n, n)
	p.n += n
	return n
}

func (p *gpuPutSink) landed(s *session) {
	s.queueOnGPU(Put, p.access)
	*p = gpuPutSink{}
}

// queueOnGPU returns the length of the queue. It needs the inbound lock.
func (s *session) queueOnGPU(direction Direction, a gpuAccess) int {
	g := s.gpuState()
	g.mu.Lock()
	defer g.mu.Unlock()
	workers := gpuGetters
	if direction == Put {
		for g.held > maxHeldPuts {
			g.freed.Wait()
		}
		g.held += a.size + messageCharge
		workers = 1 // which overlaps with reading the link
	}
	g.queues[direction].Push(a)
	if g.workers[direction] < workers {
		g.workers[direction]++
		go s.serveGPU(g, direction)
	}
	return g.queues[direction].Len()
}

// take appends the next accesses that are on one GPU, and gives them places in a stage. A
// worker that gets none must return.
func (g *gpuState) take(direction Direction, accesses []gpuAccess) []gpuAccess {
	g.mu.Lock()
	defer g.mu.Unlock()
	queue := &g.queues[direction]
	for at := 0; queue.Len() > 0 && at < gpuServing && len(accesses) < maxLoadParts; {
		if len(accesses) > 0 && queue.At(0).gpu() != accesses[0].gpu() {
			break
		}
		a := queue.Pop()
		a.place = device.Align(at, a.address)
		accesses, at = append(accesses, a), a.place+a.size
		if direction == Put {
			g.held -= a.size + messageCharge
			g.freed.Signal()
		}
	}
	if len(accesses) == 0 {
		g.workers[direction]--
	}
	return accesses
}

// serveGPU runs on a goroutine, with no lock, while there is work.
func (s *session) serveGPU(g *gpuState, direction Direction) {
	for accesses := g.take(direction, nil); len(accesses) > 0; accesses = g.take(direction, accesses[:0]) {
		gpu := accesses[0].gpu()
		stage, err := gpu.Stage()
		for i := range accesses {
			a := &accesses[i]
			if err != nil {
				a.status = wire.Faulted
			} else if direction == Put {
				copy(stage[a.place:], a.data.Bytes)
			}
			a.data.Release()
		}
		if err == nil {
			copyAccesses(direction, mem.Addr(stage), accesses)
		}
		s.answerFromStage(direction, stage, accesses)
		if err == nil {
			gpu.Unstage(stage)
		}
	}
}

// answerFromStage waits for room only for gets, since the link may be waiting for the puts.
func (s *session) answerFromStage(direction Direction, stage []byte, accesses []gpuAccess) {
	staged := Memory{bytes: stage, access: RemoteRead}
	s.out.Lock()
	defer s.out.Unlock()
	for i := 0; i < len(accesses) && s.err == nil; i++ {
		a := &accesses[i]
		r := request{id: a.id, offset: uint64(a.place), size: uint64(a.size), memory: &staged}
		switch {
		case direction == Put || a.status != wire.OK:
			s.countServed(direction, a)
			s.enqueue(wire.Frame{Type: wire.Answer, Code: uint16(a.status), ID: a.id}, nil)
		case r.size <= maxBatched && len(s.out.queue) < maxBatch:
			s.answerGet(&r, r.size, s.enqueue)
		default:
			for ended := false; !ended; s.out.Yield() {
				room, err := s.reserve(noLimit, int(r.size))
				ended = err != nil || s.answerGet(&r, uint64(room), s.write)
			}
		}
	}
	s.flush()
}

package core

import (
	"fmt"
	"slices"
	"sync"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Memory is memory that the worker's transports move in place, and that peers
// can be given access to. Operations know its slices by their address. It is
// registered with a transport when that first needs it.
type Memory struct {
	*pages
	w      *Worker
	bytes  []byte
	access uct.Access
	known  []registration // what w has seen of pages.regions

	users     int
	borrowers map[*Endpoint]int // the index of each one's loan
}

// pages are what the views of a Memory, one for each worker of a family, share.
type pages struct {
	views  []*Memory
	free   func() error // of what Allocate made
	closed bool

	mu      sync.Mutex
	regions []registration // by transport
}

type registration struct {
	region *uct.Region
	failed bool
	owns   bool // closing it frees the memory
}

var errMemoryClosed = fmt.Errorf("memory: %w", ucs.ErrClosed)

// Allocate returns size zeroed bytes of the fastest kind of memory. It is outside
// the Go heap: touching it after Close crashes the program.
//
// If access is uct.RemoteRead alone, a peer that is sent a long message from the
// memory gets the key to read all of it.
func (w *Worker) Allocate(size int, access uct.Access) (*Memory, error) {
	if err := w.checkMemory(size, access); err != nil {
		return nil, err
	}
	for _, t := range w.transports {
		if t.mapsPeers() && w.openDomain(t) == nil {
			region, err := t.domain.Allocate(size, access)
			if err != nil {
				return nil, err
			}
			m := w.addMemory(region.Bytes(), access)
			m.regions[t.index], m.free = registration{region: region, owns: true}, region.Close
			return m, nil
		}
	}
	pages, err := mem.Map(size)
	if err != nil {
		return nil, err
	}
	m := w.addMemory(pages, access)
	m.free = func() error { return mem.Unmap(pages) }
	return m, nil
}

// Register is Allocate for memory that the caller has, such as a Go slice. It
// must not overlap another Memory of the worker.
func (w *Worker) Register(buf []byte, access uct.Access) (*Memory, error) {
	if err := w.checkMemory(len(buf), access); err != nil {
		return nil, err
	}
	if m := w.memoryBelow(mem.Addr(buf) + uint64(len(buf)) - 1); m != nil && mem.Addr(m.bytes)+uint64(len(m.bytes)) > mem.Addr(buf) {
		return nil, fmt.Errorf("%w: the %d bytes overlap memory that is registered already", ucs.ErrInvalid, len(buf))
	}
	return w.addMemory(buf, access), nil
}

func (w *Worker) checkMemory(size int, access uct.Access) error {
	switch {
	case w.closed:
		return errWorkerClosed
	case size <= 0:
		return fmt.Errorf("%w: memory cannot have %d bytes", ucs.ErrInvalid, size)
	case access&^uct.RemoteAll != 0 && access&^uct.RemoteRead != uct.ReadOnly:
		return fmt.Errorf("%w: access %#x is unknown, or both read-only and writable", ucs.ErrInvalid, uint8(access))
	}
	return nil
}

func (w *Worker) addMemory(b []byte, access uct.Access) *Memory {
	pattern := Memory{pages: &pages{regions: make([]registration, len(w.transports))}, bytes: b[:len(b):len(b)], access: access}
	for _, worker := range w.kin().workers {
		worker.memories = slices.Insert(worker.memories, worker.memoriesUpTo(mem.Addr(b)), pattern.newView(worker))
	}
	return pattern.In(w)
}

func (m *Memory) newView(w *Worker) *Memory {
	view := &Memory{
		pages: m.pages, w: w, bytes: m.bytes, access: m.access,
		known: make([]registration, len(m.regions)), borrowers: map[*Endpoint]int{},
	}
	m.views = append(m.views, view)
	return view
}

// In returns the memory as Share takes it on w, which is a fork of m's worker or its
// parent. For any other worker it returns m.
func (m *Memory) In(w *Worker) *Memory {
	for _, view := range m.views {
		if view.w == w {
			return view
		}
	}
	return m
}

// memoriesUpTo counts the memories that start at or below an address.
func (w *Worker) memoriesUpTo(address uint64) int {
	low, high := 0, len(w.memories)
	for low < high {
		if middle := int(uint(low+high) / 2); mem.Addr(w.memories[middle].bytes) <= address {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

func (w *Worker) memoryBelow(address uint64) *Memory {
	if i := w.memoriesUpTo(address); i > 0 {
		return w.memories[i-1]
	}
	return nil
}

// memoryOf returns the Memory that holds all of buf, or nil.
func (w *Worker) memoryOf(buf []byte) *Memory {
	if m := w.recent; m.holds(buf) {
		return m
	}
	if m := w.memoryBelow(mem.Addr(buf)); m.holds(buf) {
		w.recent = m
		return m
	}
	return nil
}

func (m *Memory) holds(buf []byte) bool {
	return m != nil && len(buf) <= len(m.bytes) && m.offsetOf(buf) <= uint64(len(m.bytes)-len(buf))
}

func (m *Memory) offsetOf(buf []byte) uint64 { return mem.Addr(buf) - mem.Addr(m.bytes) }

// Bytes returns the memory.
func (m *Memory) Bytes() []byte { return m.bytes }

func (m *Memory) region(t *transport) (_ *uct.Region, err error) {
	known := &m.known[t.index]
	if known.region == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		r := &m.regions[t.index]
		if r.region == nil {
			r.region, err = t.domain.Register(m.bytes, m.access)
		}
		known.region, known.failed = r.region, err != nil
	}
	return known.region, err
}

// usableRegion is region for transfers, which can copy instead. It does not try
// again what has failed, as registering does at the limit on locked memory.
func (m *Memory) usableRegion(t *transport) *uct.Region {
	if m.known[t.index].failed {
		return nil
	}
	region, _ := m.region(t)
	return region
}

// Close revokes the memory's keys, and frees it if it came from Allocate. It
// returns ucs.ErrBusy while an operation needs it. Closing twice does
// nothing.
func (m *Memory) Close() error {
	if m.closed {
		return nil
	}
	if slices.ContainsFunc(m.views, (*Memory).busy) {
		return fmt.Errorf("memory is %w: wait for the operations on it to end", ucs.ErrBusy)
	}
	for _, view := range m.views {
		for ep, i := range view.borrowers {
			ep.recall(i)
		}
		clear(view.known)
	}
	for i, r := range m.regions {
		if r.region != nil && !r.owns {
			if err := r.region.Close(); err != nil {
				return err
			}
			m.regions[i].region = nil
		}
	}
	if m.free != nil {
		if err := m.free(); err != nil {
			return err
		}
	}
	for _, view := range m.views {
		i := view.w.memoriesUpTo(mem.Addr(m.bytes))
		view.w.memories, view.w.recent = slices.Delete(view.w.memories, i-1, i), nil
	}
	m.closed = true
	return nil
}

func (m *Memory) busy() bool { return m.users > 0 || m.free != nil && m.awaited() }

// awaited reports whether a request will copy to or from the memory. Searching
// here spares every short message the look-up that users would need.
func (m *Memory) awaited() bool {
	inside := func(r *Request) bool { return r != nil && len(r.buf) > 0 && m.offsetOf(r.buf) < uint64(len(m.bytes)) }
	for ep := range m.w.endpoints {
		if ep.anyRequest(inside) {
			return true
		}
	}
	return m.w.anyReceive(inside)
}

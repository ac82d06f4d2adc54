package core

import (
	"fmt"
	"sync"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Memory is a buffer that the worker's transports can move without a copy, and that peers
// can be given access to. To use it, pass a slice of it to any operation, which
// recognizes it by its address. It is registered with each transport when that transport
// first needs it.
type Memory struct {
	family *family
	entry  *mem.Entry[*Memory] // nil once closed
	bytes  []byte
	access uct.Access
	uses   []*memoryUse // by Worker.number

	free  func() error         // set if it came from Allocate
	inner map[*Memory]struct{} // what is registered inside such a one
	outer *Memory

	mu      sync.Mutex
	regions []registration // by transport
}

type registration struct {
	region *uct.Region
	failed bool
	owns   bool // closing it frees the memory
}

var errMemoryClosed = fmt.Errorf("memory: %w", ucs.ErrClosed)

// Allocate returns size zeroed bytes of the fastest kind of memory. If the machine or
// the cgroup cannot spare them, the error matches syscall.ENOMEM. The memory is
// outside the Go heap: touching it after Close crashes the program.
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
			m := w.family.add(region.Bytes(), access, region.Close)
			m.regions[t.index] = registration{region: region, owns: true}
			return m, nil
		}
	}
	block, err := mem.Allocate(size)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	return w.family.add(block.Bytes(), access, block.Close), nil
}

// Register is Allocate for memory that the caller has, such as a Go slice. It may
// overlap other Memories, and each has its own access and keys. One that lies inside
// an allocated Memory is closed with that.
func (w *Worker) Register(buf []byte, access uct.Access) (*Memory, error) {
	if err := w.checkMemory(len(buf), access); err != nil {
		return nil, err
	}
	if err := mem.CheckAccess(buf, access&(uct.RemoteWrite|uct.RemoteAtomic) != 0); err != nil {
		return nil, fmt.Errorf("%w: register %d bytes: %w", ucs.ErrInvalid, len(buf), err)
	}
	m := w.family.add(buf, access, nil)
	m.outer = w.family.allocated.Find(buf)
	if m.outer != nil {
		m.outer.inner[m] = struct{}{}
	} else if !w.family.guarded && !mem.IsGo(buf) {
		w.family.noteMapping()
	}
	return m, nil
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

func (f *family) add(b []byte, access uct.Access, free func() error) *Memory {
	m := &Memory{family: f, bytes: b[:len(b):len(b)], access: access, free: free, regions: make([]registration, len(f.domains))}
	if free != nil {
		m.inner = map[*Memory]struct{}{}
	}
	m.entry, f.memories[m] = m.index().Add(b, m), struct{}{}
	m.addUses()
	return m
}

func (m *Memory) index() *mem.Index[*Memory] {
	if m.free != nil {
		return &m.family.allocated
	}
	return &m.family.registered
}

// Bytes returns the memory.
func (m *Memory) Bytes() []byte { return m.bytes }

func (m *Memory) holds(buf []byte) bool {
	return len(buf) <= len(m.bytes) && m.offsetOf(buf) <= uint64(len(m.bytes)-len(buf))
}

func (m *Memory) offsetOf(buf []byte) uint64 { return mem.Addr(buf) - mem.Addr(m.bytes) }

func (m *Memory) region(t *transport) (_ *uct.Region, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := &m.regions[t.index]
	if r.region == nil {
		r.region, err = t.domain.Register(m.bytes, m.access)
	}
	return r.region, err
}

// Close revokes the memory's keys, and frees it if it came from Allocate. It
// returns ucs.ErrBusy while an operation needs it. Closing twice does
// nothing.
func (m *Memory) Close() error {
	if m.entry == nil {
		return nil
	}
	if m.free != nil {
		m.family.countReceives()
	}
	for _, use := range m.uses {
		if use.requests > 0 {
			return fmt.Errorf("memory is %w: wait for the operations on it to end", ucs.ErrBusy)
		}
	}
	for inner := range m.inner { // which no request holds: see Worker.holdMemory
		if err := inner.Close(); err != nil {
			return err
		}
	}
	for _, use := range m.uses {
		use.forget()
	}
	if err := m.release(); err != nil {
		return err
	}
	m.index().Remove(m.entry)
	delete(m.family.memories, m)
	if m.outer != nil {
		delete(m.outer.inner, m)
	}
	for _, w := range m.family.workers {
		if w != nil {
			w.recent = nil
		}
	}
	m.entry = nil
	return nil
}

func (m *Memory) release() error {
	for i, r := range m.regions {
		if r.region != nil && !r.owns {
			if err := r.region.Close(); err != nil {
				return err
			}
			m.regions[i].region = nil
		}
	}
	if m.free != nil {
		return m.free()
	}
	return nil
}

package ucx

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// Access is what peers that know a Memory's address may do to it.
type Access = uct.Access

// The kinds of access.
const (
	RemoteRead   = uct.RemoteRead
	RemoteWrite  = uct.RemoteWrite
	RemoteAtomic = uct.RemoteAtomic
	RemoteAll    = uct.RemoteAll
	// ReadOnly, alone or with RemoteRead, admits memory that cannot be written, such
	// as a file that is mapped for reading.
	ReadOnly = uct.ReadOnly
)

// Memory is memory that peers can reach, and that RDMA cards can move without
// registering it each time: pass any slice of it to any call.
type Memory struct {
	worker  *Worker
	address uint64
	size    int
	access  Access
	key     wire.Key
	block   *mem.Block     // if it came from Allocate
	gpu     *device.Region // if it came from RegisterGPU, and then it has no bytes

	mu            sync.RWMutex // held for reading while a peer's data is copied
	bytes         []byte
	closed        bool
	registrations map[*card]*ibv.MR
	users         int // puts and gets of ours; under the table's lock
}

// Register lets peers access buf with the given permissions, until the Memory is closed.
// A peer needs the Memory's Address and Key for that.
func (w *Worker) Register(buf []byte, access Access) (*Memory, error) {
	switch {
	case len(buf) == 0:
		return nil, fmt.Errorf("%w: registering no memory", ucs.ErrInvalid)
	case access&^(RemoteAll|ReadOnly) != 0 || access&ReadOnly != 0 && access&(RemoteWrite|RemoteAtomic) != 0:
		return nil, fmt.Errorf("%w: access %#x; ReadOnly goes with RemoteRead only", ucs.ErrInvalid, uint8(access))
	}
	if err := mem.CheckAccess(buf, access&ReadOnly == 0); err != nil {
		return nil, fmt.Errorf("%w: %w", ucs.ErrInvalid, err)
	}
	m, err := w.newMemory(buf, access, w.cards)
	if err == nil && len(w.cards) > 0 {
		w.regions.addLocal(m)
	}
	return m, err
}

// Allocate is Register for size new, zeroed bytes. They lie outside the Go heap:
// touching them after Close crashes the program.
func (w *Worker) Allocate(size int, access Access) (*Memory, error) {
	if size <= 0 {
		return nil, fmt.Errorf("%w: allocating %d bytes", ucs.ErrInvalid, size)
	}
	block, err := mem.Allocate(size)
	if err != nil {
		return nil, err
	}
	m, err := w.Register(block.Bytes()[:size:size], access)
	if err != nil {
		return nil, errors.Join(err, block.Close())
	}
	if len(w.cards) == 0 {
		w.regions.addLocal(m)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.block = block
	return m, nil
}

// expose lets the peer write one message into buf. If the cards cannot register
// that much, the message comes by TCP.
func (c *Conn) expose(buf []byte) (*Memory, error) {
	var cards []*card
	for _, card := range c.worker.cards {
		if slices.ContainsFunc(c.rails, func(r *rail) bool { return r.card == card }) {
			cards = append(cards, card)
		}
	}
	m, err := c.worker.newMemory(buf, RemoteWrite, cards)
	if err != nil && cards != nil {
		return c.worker.newMemory(buf, RemoteWrite, nil)
	}
	return m, err
}

func (w *Worker) newMemory(buf []byte, access Access, cards []*card) (*Memory, error) {
	m := &Memory{worker: w, size: len(buf), access: access, bytes: buf}
	m.mu.Lock()
	err := w.regions.add(m)
	if err == nil && len(cards) > 0 {
		err = m.registerWith(cards)
	}
	m.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *Memory) registerWith(cards []*card) error {
	for _, c := range cards {
		mr, err := c.pd.RegisterAt(m.bytes, m.address, m.rights())
		if err != nil {
			return fmt.Errorf("registering with %s: %w", c.name, err)
		}
		m.addRegistration(c, mr)
	}
	return nil
}

func (m *Memory) rights() (rights ibv.Access) {
	if m.access&ReadOnly == 0 {
		rights |= ibv.LocalWrite
	}
	if m.access&RemoteRead != 0 {
		rights |= ibv.RemoteRead
	}
	if m.access&RemoteWrite != 0 {
		rights |= ibv.RemoteWrite
	}
	return rights
}

func (m *Memory) addRegistration(c *card, mr *ibv.MR) {
	if m.registrations == nil {
		m.registrations = map[*card]*ibv.MR{}
	}
	m.registrations[c] = mr
	m.key.RDMA = append(m.key.RDMA, wire.DomainKey{Domain: c.domain, RKey: mr.Remote(0).Key})
}

// Address returns the number by which peers name the memory's first byte. It is
// random, and is the secret that guards the memory: on TCP, UCX sends no key.
func (m *Memory) Address() uint64 { return m.address }

// Key returns what a peer passes to ucp_ep_rkey_unpack.
func (m *Memory) Key() []byte { return m.key.Append(nil) }

// Len returns the memory's size.
func (m *Memory) Len() int { return m.size }

// Bytes returns the memory, or nil after Close or if it is on a GPU.
func (m *Memory) Bytes() []byte {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.bytes
}

// Close ends all access to the memory, and frees it if it came from Allocate. It returns
// ucs.ErrBusy if that would free a buffer that one of this worker's puts, gets or
// transfers is using. A peer that accesses the memory afterwards loses its connection,
// because UCX's protocol cannot refuse a single access.
func (m *Memory) Close() error {
	if err := m.worker.regions.remove(m); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = true
	return m.letGo()
}

// hollow takes the bytes away, and leaves the address open to puts on TCP, which are dropped.
func (m *Memory) hollow() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.letGo()
}

func (m *Memory) letGo() (err error) {
	for _, mr := range m.registrations {
		err = errors.Join(err, mr.Close())
	}
	m.bytes, m.registrations = nil, nil
	return errors.Join(err, m.block.Close(), m.gpu.Close())
}

// Peers' addresses have 63 bits, to suit programs that keep them signed. Each Memory
// lies at random in a random slot, which finds it in one step.
const (
	slotBits    = 42
	maxMemory   = 1 << (slotBits - 1)
	maxMemories = 1 << (63 - slotBits - 1)
	hugePage    = 2 << 20
)

// A regionTable holds a worker's memories.
type regionTable struct {
	mu     sync.RWMutex
	closed bool
	slots  map[uint64]*Memory
	local  []localMemory // those that Close frees or the cards know, by their true address
}

type localMemory struct {
	start  uint64
	memory *Memory
}

func (t *regionTable) add(m *Memory) error {
	// A card needs the two addresses to agree within a page.
	start, unit := mem.Addr(m.bytes), uint64(os.Getpagesize())
	if m.gpu != nil {
		start = m.gpu.Address
	}
	if start%hugePage == 0 {
		unit = hugePage
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closed:
		return ErrClosed
	case m.size > maxMemory:
		return &ucs.LimitError{What: "the size of a Memory", Need: m.size, Limit: maxMemory}
	case len(t.slots) == maxMemories:
		return &ucs.LimitError{What: "the number of Memories", Need: maxMemories + 1, Limit: maxMemories}
	case t.slots == nil:
		t.slots = map[uint64]*Memory{}
	}
	for m.address>>slotBits == 0 || t.slots[m.address>>slotBits] != nil {
		m.address = secret()>>1&^maxMemory&^(unit-1) | start%unit
	}
	t.slots[m.address>>slotBits] = m
	return nil
}

// after returns the place in local of the first memory that starts after an address.
func (t *regionTable) after(address uint64) int {
	i, _ := slices.BinarySearchFunc(t.local, address+1, func(l localMemory, a uint64) int { return cmp.Compare(l.start, a) })
	return i
}

func (t *regionTable) addLocal(m *Memory) {
	start := mem.Addr(m.Bytes())
	t.mu.Lock()
	defer t.mu.Unlock()
	t.local = slices.Insert(t.local, t.after(start), localMemory{start, m})
}

func (t *regionTable) remove(m *Memory) error {
	start := mem.Addr(m.Bytes())
	t.mu.Lock()
	defer t.mu.Unlock()
	if m.users > 0 {
		return fmt.Errorf("the memory is %w by a call", ucs.ErrBusy)
	}
	if t.slots[m.address>>slotBits] == m {
		delete(t.slots, m.address>>slotBits)
	}
	for i := t.after(start) - 1; i >= 0 && t.local[i].start == start; i-- {
		if t.local[i].memory == m {
			t.local = slices.Delete(t.local, i, i+1)
		}
	}
	return nil
}

// find checks a peer's access.
func (t *regionTable) find(address, size uint64, need Access) (access, error) {
	t.mu.RLock()
	m := t.slots[address>>slotBits]
	t.mu.RUnlock()
	switch {
	case m == nil || size > uint64(m.size) || address-m.address > uint64(m.size)-size:
		return access{}, fmt.Errorf("%w: %d bytes that are not all in one open Memory", ucs.ErrRemoteAccess, size)
	case m.access&need == 0:
		return access{}, fmt.Errorf("%w: the Memory was not registered for it", ucs.ErrRemoteAccess)
	}
	return access{m, int(address - m.address), int(size), need == RemoteWrite}, nil
}

// borrow returns the Memory that buf is a part of, or nil. It stays open until giveBack.
func (t *regionTable) borrow(buf []byte, write bool) *Memory {
	start := mem.Addr(buf)
	t.mu.Lock()
	defer t.mu.Unlock()
	i := t.after(start) - 1
	if i < 0 {
		return nil
	}
	m := t.local[i].memory
	if start+uint64(len(buf)) > t.local[i].start+uint64(m.size) || write && m.access&ReadOnly != 0 {
		return nil
	}
	m.users++
	return m
}

func (t *regionTable) giveBack(m *Memory) {
	t.mu.Lock()
	defer t.mu.Unlock()
	m.users--
}

func (t *regionTable) close() (err error) {
	t.mu.Lock()
	t.closed = true
	memories := slices.Collect(maps.Values(t.slots))
	t.mu.Unlock()
	for _, m := range memories {
		err = errors.Join(err, m.Close())
	}
	return err
}

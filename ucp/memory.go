package ucp

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Access is what peers that are given a Memory's descriptor may do to it.
type Access = uct.Access

// The kinds of access.
const (
	RemoteRead   = uct.RemoteRead
	RemoteWrite  = uct.RemoteWrite
	RemoteAtomic = uct.RemoteAtomic
	RemoteAll    = uct.RemoteAll
	// ReadOnly, alone or with RemoteRead, lets RDMA register memory that cannot be
	// written, such as a file that is mapped for reading.
	ReadOnly = uct.ReadOnly
)

// Memory is a buffer that peers can be allowed to read and write. It belongs to the
// process rather than to a connection, and lasts until its own Close.
type Memory struct {
	bytes  []byte
	access Access
	key    uint64     // the secret that names it to peers
	block  *mem.Block // if it came from Allocate
	entry  *mem.Entry[*Memory]
	gpu    *gpuMemory    // if it came from RegisterGPU, and then it has no bytes
	dmaBuf *mappedDMABuf // if it came from RegisterDMABuf
	// mayFault says that it could be a file, which somebody could truncate.
	mayFault bool
	users    atomic.Int64 // calls that have a slice of it as their buffer

	registered *fabric.Memory // with the devices of rails

	// mu is held for reading during each piece of a peer's access.
	mu      sync.RWMutex
	closed  bool
	mappers map[*session]struct{} // whose peers have mapped it, or have a key to it
}

// memories are all that are open in this process.
var memories struct {
	sync.RWMutex
	byKey map[uint64]*Memory
	index mem.Index[*Memory]
	// All that has ever been allocated lies between these, and the Go heap does not.
	low, high atomic.Uint64
}

// Allocate returns a Memory of size zeroed bytes. This is the fastest kind, because peers
// on the same host map it directly. It is outside the Go heap, and touching it after
// Close crashes the program.
func Allocate(size int, access Access) (*Memory, error) {
	if err := checkMemory(size, access); err != nil {
		return nil, err
	}
	block, err := allocateBlock(size, access)
	if err != nil {
		return nil, fmt.Errorf("ucp: allocate %d bytes: %w", size, err)
	}
	m := &Memory{bytes: block.Bytes()[:size:size], access: access, block: block}
	if block.FD() >= 0 {
		atomics.StoreFenced(openWord(block, size), 1)
	}
	m.enter()
	return m, nil
}

func allocateBlock(size int, access Access) (*mem.Block, error) {
	if access&RemoteAll == 0 {
		return mem.Allocate(size)
	}
	block, err := mem.AllocateShared(mappedSize(size), peersWrite(access))
	if errors.Is(err, syscall.EMFILE) {
		return mem.Allocate(size) // which peers reach through the connection
	}
	return block, err
}

func peersWrite(access Access) bool { return access&(RemoteWrite|RemoteAtomic) != 0 }

// Register makes a Memory from bytes that the caller already has, such as a Go slice or a
// mapped file. They may overlap other Memories.
func Register(buf []byte, access Access) (*Memory, error) {
	if err := checkMemory(len(buf), access); err != nil {
		return nil, err
	}
	if err := mem.CheckAccess(buf, peersWrite(access)); err != nil {
		return nil, fmt.Errorf("%w: register %d bytes: %w", ucs.ErrInvalid, len(buf), err)
	}
	m := &Memory{bytes: buf[:len(buf):len(buf)], access: access, mayFault: !mem.IsGo(buf)}
	m.enter()
	return m, nil
}

func checkMemory(size int, access Access) error {
	switch {
	case size <= 0 || size > 1<<62:
		return fmt.Errorf("%w: a Memory cannot have %d bytes", ucs.ErrInvalid, size)
	case access&^(RemoteAll|ReadOnly) != 0 || access&ReadOnly != 0 && peersWrite(access):
		return fmt.Errorf("%w: access %#x has an unknown flag, or ReadOnly together with RemoteWrite or RemoteAtomic", ucs.ErrInvalid, uint8(access))
	}
	return nil
}

// An allocator gives Allocate and Register to the types that embed it.
type allocator struct{}

// Allocate is the package's Allocate.
func (allocator) Allocate(size int, access Access) (*Memory, error) { return Allocate(size, access) }

// Register is the package's Register.
func (allocator) Register(buf []byte, access Access) (*Memory, error) { return Register(buf, access) }

func randomID() uint64 {
	var id [8]byte
	_, _ = rand.Read(id[:]) // documented never to fail
	return binary.LittleEndian.Uint64(id[:])
}

// thisProcess tells this process from all others, earlier lives of itself included.
var thisProcess = sync.OnceValue(randomID)

func (m *Memory) enter() {
	memories.Lock()
	defer memories.Unlock()
	if memories.byKey == nil {
		memories.byKey = map[uint64]*Memory{}
	}
	for m.key == 0 || memories.byKey[m.key] != nil {
		m.key = randomID()
	}
	memories.byKey[m.key] = m
	if m.onGPU() {
		return
	}
	m.entry = memories.index.Add(m.bytes, m)
	if m.registered == nil {
		m.registered = fabric.NewMemory(m.bytes, m.access)
	}
	if !m.ownsBytes() {
		return
	}
	start := mem.Addr(m.bytes)
	if low := memories.low.Load(); low == 0 || start < low {
		memories.low.Store(start)
	}
	memories.high.Store(max(memories.high.Load(), start+uint64(len(m.bytes))))
}

// ownsBytes reports whether Close unmaps the memory.
func (m *Memory) ownsBytes() bool { return m.block != nil || m.dmaBuf != nil }

func hasMemories() bool {
	memories.RLock()
	defer memories.RUnlock()
	return len(memories.byKey) > 0
}

// findMemory returns the open Memory that a peer names, or nil.
func findMemory(key uint64) *Memory {
	memories.RLock()
	defer memories.RUnlock()
	return memories.byKey[key]
}

// pin keeps the allocated Memory that holds a caller's buffer from being closed until
// unpin. It returns nil for any other buffer.
func pin(buf []byte) *Memory {
	if at := mem.Addr(buf); at >= memories.high.Load() || at < memories.low.Load() || len(buf) == 0 {
		return nil
	}
	return pinIf(buf, (*Memory).ownsBytes)
}

// allocationOf returns the allocated Memory that holds buf, or nil, and a range of addresses
// in which any buffer that starts there gets the same answer.
func allocationOf(buf []byte) (m *Memory, low, high uint64) {
	switch at, low, high := mem.Addr(buf), memories.low.Load(), memories.high.Load(); {
	case at < low:
		return nil, 0, low
	case at >= high:
		return nil, high, math.MaxUint64
	}
	memories.RLock()
	defer memories.RUnlock()
	m = memories.index.FindFunc(buf, (*Memory).ownsBytes)
	if m == nil {
		return nil, 0, 0
	}
	return m, mem.Addr(m.bytes), mem.Addr(m.bytes) + uint64(len(m.bytes))
}

// pinAny is pin for a Memory of either kind, whose registration the buffer can then use.
func pinAny(buf []byte) *Memory { return pinIf(buf, func(*Memory) bool { return true }) }

// gapAround returns addresses around the start of buf between which there is no Memory.
func gapAround(buf []byte) (low, high uint64) {
	memories.RLock()
	defer memories.RUnlock()
	return memories.index.Gap(mem.Addr(buf))
}

func pinIf(buf []byte, accept func(*Memory) bool) *Memory {
	memories.RLock()
	defer memories.RUnlock()
	m := memories.index.FindFunc(buf, accept)
	if m != nil {
		m.users.Add(1)
	}
	return m
}

// pin is the function pin for a Memory that is named. It returns false if that is closed.
func (m *Memory) pin() bool {
	memories.RLock()
	defer memories.RUnlock()
	open := memories.byKey[m.key] == m
	if open {
		m.users.Add(1)
	}
	return open
}

func (m *Memory) unpin() {
	if m != nil {
		m.users.Add(-1)
	}
}

// holds reports whether buf is a slice of the memory, which may be nil.
func (m *Memory) holds(buf []byte) bool {
	return m != nil && mem.Addr(buf) >= mem.Addr(m.bytes) && mem.Addr(buf)+uint64(len(buf)) <= mem.Addr(m.bytes)+uint64(len(m.bytes))
}

// allows reports whether a peer may have an access to the memory, which may be nil.
func (m *Memory) allows(access Access, offset, n uint64) bool {
	return m != nil && m.access&access != 0 && offset <= uint64(m.Len()) && n <= uint64(m.Len())-offset
}

// acquire returns the bytes that a peer asks for, if it may have them. The memory, which
// may be nil, then stays open until release.
func (m *Memory) acquire(access Access, offset, n uint64) (b []byte, ok bool) {
	if !m.allows(access, offset, n) || m.onGPU() {
		return nil, false
	}
	m.mu.RLock()
	if m.closed {
		m.mu.RUnlock()
		return nil, false
	}
	return m.bytes[offset:][:n], true
}

// tryAcquire keeps the memory open until release, unless it is being closed. It never waits, so
// the caller may hold others.
func (m *Memory) tryAcquire() bool {
	open := m.mu.TryRLock()
	if open && m.closed {
		m.mu.RUnlock()
		return false
	}
	return open
}

func (m *Memory) release() { m.mu.RUnlock() }

// Bytes returns the memory, or nil after Close or if it is on a GPU.
func (m *Memory) Bytes() []byte {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if m.closed {
		return nil
	}
	return m.bytes
}

// Len returns the size of the memory.
func (m *Memory) Len() int {
	if m.onGPU() {
		return m.gpu.Len
	}
	return len(m.bytes)
}

var (
	errMemoryClosed = fmt.Errorf("memory: %w", ucs.ErrClosed)
	errMemoryBusy   = fmt.Errorf("memory is %w: it holds the buffer of a call that has not returned", ucs.ErrBusy)
)

// Close permanently revokes peers' access to the memory, and frees it if it came from
// Allocate. A peer's operation on it then fails, but its connection stays open. Close
// returns an error that matches ucs.ErrBusy while one of this process's calls or
// transfers is using a buffer in the memory. Closing twice does nothing.
func (m *Memory) Close() error {
	memories.Lock()
	open, busy := memories.byKey[m.key] == m, m.users.Load() > 0
	if open && !busy {
		delete(memories.byKey, m.key)
		if !m.onGPU() {
			memories.index.Remove(m.entry)
		}
	}
	memories.Unlock()
	if busy {
		return errMemoryBusy
	}
	m.mu.Lock()
	first, mappers := !m.closed, m.mappers
	if first && m.mappable() {
		atomics.StoreFenced(openWord(m.block, len(m.bytes)), 0)
	}
	m.closed, m.mappers = true, nil
	m.mu.Unlock()
	for s := range mappers {
		s.revoke(m)
	}
	switch err := m.registered.Close(); {
	case err != nil:
		return err // and memory that a device may still reach is never freed
	case m.onGPU():
		return m.closeGPU(first)
	case first:
		return errors.Join(m.block.Close(), m.dmaBuf.close())
	}
	return nil
}

// A descriptor is the version, the process and the key, and a checksum of those.
const descriptorSize = 1 + 8 + 8 + 4

// Descriptor returns the bytes that a peer passes to [Conn.Open] to access the memory.
// They work for any peer that is connected to this process, over any transport, until
// Close. Treat them as a secret.
func (m *Memory) Descriptor() ([]byte, error) {
	if findMemory(m.key) != m {
		return nil, errMemoryClosed
	}
	le := binary.LittleEndian
	b := le.AppendUint64(le.AppendUint64(append(make([]byte, 0, descriptorSize), wire.Version), thisProcess()), m.key)
	return le.AppendUint32(b, crc32.ChecksumIEEE(b)), nil
}

func parseDescriptor(b []byte) (process, key uint64, err error) {
	le := binary.LittleEndian
	if len(b) != descriptorSize || le.Uint32(b[17:]) != crc32.ChecksumIEEE(b[:17]) || b[0] != wire.Version {
		return 0, 0, fmt.Errorf("%w: these %d bytes are not a Memory's descriptor, or have been damaged", ucs.ErrInvalid, len(b))
	}
	return le.Uint64(b[1:]), le.Uint64(b[9:]), nil
}

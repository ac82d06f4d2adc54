package softrma

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// A Key names a region in a Table. Only its random secret grants access, so a
// key of a closed region does not open the next one in the same slot.
type Key struct {
	slot   uint32
	secret uint64
}

// KeySize is the length of a packed Key.
const KeySize = 12

func (k Key) put(b []byte) {
	binary.LittleEndian.PutUint32(b, k.slot)
	binary.LittleEndian.PutUint64(b[4:], k.secret)
}

func keyAt(b []byte) Key {
	return Key{binary.LittleEndian.Uint32(b), binary.LittleEndian.Uint64(b[4:])}
}

// KeyOf returns the Key of a remote key whose binding came from UnpackKey.
func KeyOf(key *uct.RemoteKey) Key {
	b := &driver.KeyOf(key).Binding
	return Key{b.Key, b.Base}
}

// A Table holds the regions that peers may access. The zero value is empty. It
// is safe for any number of goroutines, and look-ups share no lock.
//
// Its Register and UnpackKey are those of a driver.Domain.
type Table struct {
	slots atomic.Pointer[[]atomic.Pointer[entry]]

	mu   sync.Mutex
	free []uint32
}

type entry struct {
	table  *Table
	key    Key
	access uct.Access

	// mu is read-locked for one copy or system call at a time, never while
	// waiting for a peer, so no peer can hold up the region's Close.
	mu    sync.RWMutex
	bytes []byte // nil once revoked
}

// Register enters a region. Closing the registration's handle revokes its key,
// and returns once no access is under way.
func (t *Table) Register(region *uct.Region) (driver.Registration, error) {
	packed := make([]byte, KeySize)
	if region.Access()&uct.RemoteAll == 0 {
		return driver.Registration{Packed: packed}, nil
	}
	_, _ = rand.Read(packed) // documented never to fail
	e := &entry{table: t, key: keyAt(packed), access: region.Access(), bytes: region.Bytes()}

	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.free) == 0 {
		t.grow()
	}
	last := len(t.free) - 1
	e.key.slot, t.free = t.free[last], t.free[:last]
	t.all()[e.key.slot].Store(e)
	e.key.put(packed)
	return driver.Registration{Packed: packed, Handle: e}, nil
}

// UnpackKey parses the KeySize bytes that a peer's Register packed. It fills the
// binding's Base and Key, and leaves its Handle to the caller.
func (*Table) UnpackKey(_ *uct.RemoteKey, packed []byte) (driver.Binding, error) {
	if len(packed) != KeySize {
		return driver.Binding{}, fmt.Errorf("%w: a software key has %d bytes, not %d", ucs.ErrInvalid, KeySize, len(packed))
	}
	k := keyAt(packed)
	return driver.Binding{Base: k.secret, Key: k.slot}, nil
}

func (t *Table) all() []atomic.Pointer[entry] {
	if slots := t.slots.Load(); slots != nil {
		return *slots
	}
	return nil
}

func (t *Table) grow() {
	old := t.all()
	slots := make([]atomic.Pointer[entry], max(16, 2*len(old)))
	for i := range old {
		slots[i].Store(old[i].Load())
	}
	for i := len(slots) - 1; i >= len(old); i-- {
		t.free = append(t.free, uint32(i))
	}
	t.slots.Store(&slots)
}

func (e *entry) Close() error {
	e.mu.Lock()
	e.bytes = nil
	e.mu.Unlock()

	t := e.table
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all()[e.key.slot].Store(nil)
	t.free = append(t.free, e.key.slot)
	return nil
}

// A refusal is why a target does not allow an access. Zero means that it does.
type refusal uint8

const (
	unknownKey refusal = iota + 1
	forbidden
	outOfRange
	misaligned
	faulted
	numRefusals
)

var refusalErrors = [numRefusals]error{
	unknownKey: fmt.Errorf("%w by the target: the key is wrong, or its region was closed", ucs.ErrRemoteAccess),
	forbidden:  fmt.Errorf("%w by the target: the region was not registered for this access", ucs.ErrRemoteAccess),
	outOfRange: fmt.Errorf("%w by the target: the bytes do not lie within the region", ucs.ErrRemoteAccess),
	misaligned: fmt.Errorf("%w by the target: the atomic's word is not aligned to its size", ucs.ErrRemoteAccess),
	faulted:    fmt.Errorf("%w by the target: %w", ucs.ErrRemoteAccess, mem.ErrFault),
}

// A span is a range of a region, as a peer names it.
type span struct {
	key            Key
	offset, length uint64
}

func (s *span) advance(n int) {
	s.offset += uint64(n)
	s.length -= uint64(n)
}

// acquire checks an access. If it is allowed, the bytes are the caller's until
// it releases the entry.
func (t *Table) acquire(s span, access uct.Access) ([]byte, *entry, refusal) {
	slots := t.all()
	if uint64(s.key.slot) >= uint64(len(slots)) {
		return nil, nil, unknownKey
	}
	e := slots[s.key.slot].Load()
	if e == nil || e.key.secret != s.key.secret {
		return nil, nil, unknownKey
	}
	if e.access&access == 0 {
		return nil, nil, forbidden
	}
	e.mu.RLock()
	var why refusal
	switch size := uint64(len(e.bytes)); {
	case e.bytes == nil:
		why = unknownKey
	case s.offset > size || s.length > size-s.offset:
		why = outOfRange
	case access == uct.RemoteAtomic && (mem.Addr(e.bytes)+s.offset)&(s.length-1) != 0:
		why = misaligned
	default:
		return e.bytes[s.offset : s.offset+s.length], e, 0
	}
	e.release()
	return nil, nil, why
}

func (e *entry) release() { e.mu.RUnlock() }

// touch checks an access, and if it is allowed calls use with the bytes, under a guard.
func (t *Table) touch(s span, access uct.Access, use func([]byte)) refusal {
	b, e, why := t.acquire(s, access)
	if why != 0 {
		return why
	}
	defer e.release()
	if mem.Guard(func() { use(b) }) != nil {
		return faulted
	}
	return 0
}

// Write copies data to offset in a region. Its errors, like those of Read and
// Atomic, match ucs.ErrRemoteAccess. A fault of data's counts as the region's.
func (t *Table) Write(key Key, offset uint64, data []byte) error {
	return refusalErrors[t.touch(span{key, offset, uint64(len(data))}, uct.RemoteWrite, func(dst []byte) { copy(dst, data) })]
}

// Read fills dst from offset in a region.
func (t *Table) Read(key Key, offset uint64, dst []byte) error {
	return refusalErrors[t.touch(span{key, offset, uint64(len(dst))}, uct.RemoteRead, func(src []byte) { copy(dst, src) })]
}

// Atomic is Apply on the word at offset in a region.
func (t *Table) Atomic(key Key, offset uint64, a uct.Atomic, result []byte) error {
	return refusalErrors[t.atomic(key, offset, a, result)]
}

func (t *Table) atomic(key Key, offset uint64, a uct.Atomic, result []byte) refusal {
	return t.touch(span{key, offset, uint64(a.Size)}, uct.RemoteAtomic, func(word []byte) { Apply(a, word, result) })
}

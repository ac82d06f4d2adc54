package mlx5sim

import (
	"errors"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// access is a set of a memory key's permissions.
type access uint8

const (
	localRead access = 1 << iota
	localWrite
	remoteRead
	remoteWrite
	remoteAtomic
)

func accessOf(mkc mlx5ifc.MKC) (set access) {
	for i, bit := range [...]mlx5ifc.Flag{mkc.Lr(), mkc.Lw(), mkc.Rr(), mkc.Rw(), mkc.A()} {
		if bit.Get() {
			set |= 1 << i
		}
	}
	return set
}

// mkey maps a range of addresses to memory: directly, through a list of pages,
// or through other keys.
type mkey struct {
	object
	adapter *Adapter
	variant uint8 // the low byte of the key
	mode    uint32
	pd      uint32
	access  access

	free          bool // maps nothing until a UMR request fills it
	umrEnabled    bool
	invalidatable bool // by a peer

	start, length uint64
	everywhere    bool  // the length is 2^64
	logPage       uint8 // of a page, or of each entry of a fixed-size list

	// shift leads from the key's addresses to memory. In process it stands in for
	// the page list that the kernel would make.
	shift uint64

	capacity uint64 // of the list, in 16-byte units
	pages    []uint64
	entries  []keyEntry
}

// keyEntry is part of an indirect key.
type keyEntry struct {
	length, key uint32
	addr        uint64
}

const (
	octword = 16
	// endOfList is the lkey that ends a scatter list.
	endOfList = 0x100
)

var (
	errNoKey      = errors.New("no such key")
	errWrongPD    = errors.New("the key is of another PD")
	errNoAccess   = errors.New("the key does not allow this access")
	errOutOfRange = errors.New("outside the key's range")
	errUnmapped   = errors.New("the key maps no memory there")
)

// release places held writes, which were accepted while the key was valid.
func (k *mkey) release() { k.adapter.placeAllWrites() }

func (a *Adapter) validKey(key uint32) *mkey {
	if k := a.mkeys.get(key >> 8); k != nil && k.variant == uint8(key) && !k.free {
		return k
	}
	return nil
}

// translation is a walk from a key to memory.
type translation struct {
	adapter *Adapter
	into    *iovec
	pd      uint32
	need    access
	depth   int
}

// translate adds the n bytes at addr under key to v.
func (a *Adapter) translate(v *iovec, pd uint32, need access, key uint32, addr uint64, n int) error {
	return translation{adapter: a, into: v, pd: pd, need: need}.walk(key, addr, n)
}

func (t translation) walk(key uint32, addr uint64, n int) error {
	k := t.adapter.validKey(key)
	switch {
	case k == nil || t.depth > maxIndirection:
		return errNoKey
	case k.pd != t.pd:
		return errWrongPD
	case k.access&t.need != t.need:
		return errNoAccess
	}
	r := region{bus: t.adapter.host, offset: k.start + k.shift, size: k.length}
	off := addr - k.start
	switch k.mode {
	case mlx5ifc.KeyModeMemic: // addressed from 0
		r.bus, r.offset, off = t.adapter.memic.bytes, k.start-memicOffset, addr
		t.adapter.stats.FromDeviceMemory++
	case mlx5ifc.KeyModeMTT:
		r.pages, r.logPage, r.offset = k.pages, k.logPage, k.start&(1<<k.logPage-1)
	}
	switch {
	case !k.everywhere && !r.contains(off, uint64(n)):
		return errOutOfRange
	case k.indirect():
		return t.walkEntries(k, off, n)
	case k.mode == mlx5ifc.KeyModeMTT && k.logPage < logPageSize, !r.each(off, n, t.into.add):
		return errUnmapped
	}
	return nil
}

func (k *mkey) indirect() bool { return k.mode == mlx5ifc.KeyModeKlms || k.mode == mlx5ifc.KeyModeKSM }

// walkEntries follows an indirect key. The keys below it need only the matching
// local permission.
func (t translation) walkEntries(k *mkey, off uint64, n int) error {
	t.depth++
	if t.need&(localWrite|remoteWrite|remoteAtomic) != 0 {
		t.need = localWrite
	} else {
		t.need = localRead
	}
	for _, e := range k.entries {
		size := uint64(e.length)
		if k.mode == mlx5ifc.KeyModeKSM {
			size = 1 << k.logPage
		}
		if off >= size {
			off -= size
			continue
		}
		part := int(min(uint64(n), size-off))
		if err := t.walk(e.key, e.addr+off, part); err != nil || part == n {
			return err
		}
		off, n = 0, n-part
	}
	return errUnmapped
}

// setList stores part of the key's list, and reports whether it fits.
func (k *mkey) setList(offset uint64, list []byte) bool {
	n := len(list) / octword
	if offset > k.capacity || uint64(n) > k.capacity-offset {
		return false
	}
	if !k.indirect() {
		k.pages = overlay(k.pages, 2*int(offset), pageList(list, 2*n))
		return true
	}
	entries := make([]keyEntry, n)
	for i := range entries {
		b := list[i*octword:]
		entries[i] = keyEntry{length: be.Uint32(b), key: be.Uint32(b[4:]), addr: be.Uint64(b[8:])}
	}
	k.entries = overlay(k.entries, int(offset), entries)
	return true
}

// overlay copies part into list at offset, and grows list to hold it.
func overlay[T any](list []T, offset int, part []T) []T {
	list = append(list, make([]T, max(0, offset+len(part)-len(list)))...)
	copy(list[offset:], part)
	return list
}

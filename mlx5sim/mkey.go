package mlx5sim

import (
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
	qpn     uint32 // the only queue pair that may use it, or anyQP
	access  access

	free          bool // maps nothing until a UMR request fills it
	umrEnabled    bool
	invalidatable bool // by a peer

	start, length uint64
	everywhere    bool  // the length is 2^64
	logPage       uint8 // of a page, or of each entry of a fixed-size list

	// shift leads from the key's addresses to memory. In process it stands in for
	// the page list that the kernel would make.
	shift    uint64
	resident residentPages // if it is paged on demand there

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
	// repeatedKey in the first entry of a list makes the others a pattern to repeat.
	repeatedKey = 0x400
	anyQP       = 0xffffff
)

// release places held writes, which were accepted while the key was valid.
func (k *mkey) release() { k.adapter.placeAllWrites() }

func (a *Adapter) validKey(key uint32) *mkey {
	if k := a.mkeys.get(key >> 8); k != nil && k.variant == uint8(key) && !k.free {
		return k
	}
	return nil
}

func (k *mkey) indirect() bool { return k.mode == mlx5ifc.KeyModeKlms || k.mode == mlx5ifc.KeyModeKSM }

func (k *mkey) usableBy(q *qp) bool { return k.qpn == anyQP || k.qpn == q.num }

// covers reports whether n bytes, off bytes into the key, are in its range.
func (k *mkey) covers(off uint64, n int) bool {
	return k.everywhere || off <= k.length && uint64(n) <= k.length-off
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

package mlx5sim

import (
	"cmp"
	"errors"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

var (
	errNoKey      = errors.New("no such key")
	errWrongPD    = errors.New("the key is of another PD")
	errWrongQP    = errors.New("the key is bound to another QP")
	errNoAccess   = errors.New("the key does not allow this access")
	errOutOfRange = errors.New("outside the key's range")
	errUnmapped   = errors.New("the key maps no memory there")
)

// translation is a walk from a key to memory.
type translation struct {
	qp       *qp
	into     *iovec
	pd       uint32
	need     access
	depth    int
	implicit *mkey // Linux's key for a whole address space, if the walk has passed one
}

// translate adds the n bytes at addr under key to v. After errPageFault, it is
// worth trying again.
func (q *qp) translate(v *iovec, pd uint32, need access, key uint32, addr uint64, n int) error {
	return translation{qp: q, into: v, pd: pd, need: need}.walk(key, addr, n)
}

func (t translation) writes() bool { return t.need&(localWrite|remoteWrite|remoteAtomic) != 0 }

func (t translation) walk(key uint32, addr uint64, n int) error {
	a := t.qp.adapter
	k := a.validKey(key)
	switch {
	case k == nil || t.depth > maxIndirection:
		return errNoKey
	case k.pd != t.pd:
		return errWrongPD
	case !k.usableBy(t.qp):
		return errWrongQP
	case k.access&t.need != t.need:
		return errNoAccess
	}
	off := addr - k.start
	if k.mode == mlx5ifc.KeyModeMemic { // addressed from 0
		off = addr
	}
	if !k.covers(off, n) {
		return errOutOfRange
	}
	if k.mode == mlx5ifc.KeyModeKSM && k.everywhere && k.uid == kernelUID {
		t.implicit = k
	}
	if k.indirect() {
		return t.below().walkList(k, off, n)
	}
	r, err := t.memoryOf(k, off, n)
	if err == nil && !r.each(off, n, t.into.add) {
		return errUnmapped
	}
	return err
}

// memoryOf returns what a direct key maps, once it has the n bytes at off.
func (t translation) memoryOf(k *mkey, off uint64, n int) (region, error) {
	a := k.adapter
	r := region{bus: a.host, offset: k.start + k.shift}
	switch {
	case k.mode == mlx5ifc.KeyModeMemic:
		r.bus, r.offset = a.memic.bytes, k.start-memicOffset
		a.stats.FromDeviceMemory++
	case k.mode == mlx5ifc.KeyModeMTT && k.logPage < logPageSize:
		return r, errUnmapped
	case k.mode == mlx5ifc.KeyModeMTT:
		r.pages, r.logPage, r.offset = k.pages, k.logPage, k.start&(1<<k.logPage-1)
		return r, k.requirePages(off, n, t.writes(), cmp.Or(t.implicit, k))
	case k.resident != nil:
		t.into.unpinned = true
		return r, k.requireResident(k.start+off, n, t.writes())
	}
	return r, nil
}

// below goes on to the keys under an indirect one, which need only the matching
// local permission.
func (t translation) below() translation {
	t.depth++
	if t.writes() {
		t.need = localWrite
	} else {
		t.need = localRead
	}
	return t
}

func (t translation) walkList(k *mkey, off uint64, n int) error {
	entries := k.entries
	if k.mode == mlx5ifc.KeyModeKSM {
		entries, off = entries[min(off>>k.logPage, uint64(len(entries))):], off&(1<<k.logPage-1)
	} else if len(entries) > 0 && entries[0].key == repeatedKey {
		return t.walkPattern(entries[0], entries[1:], off, n)
	}
	for _, e := range entries {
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

// walkPattern follows an interleaved key. Its header gives the bytes in a round,
// the number of rounds and the number of entries. In each round every entry adds
// its bytes, and then moves on by its stride.
func (t translation) walkPattern(header keyEntry, entries []keyEntry, off uint64, n int) error {
	perRound, rounds, count := uint64(header.length), header.addr>>32, int(uint16(header.addr))
	if perRound == 0 || count > len(entries) {
		return errUnmapped
	}
	for round, off := off/perRound, off%perRound; round < rounds; round++ {
		left := n
		for _, e := range entries[:count] {
			stride, size := uint64(e.length>>16), uint64(uint16(e.length))
			if off >= size {
				off -= size
				continue
			}
			part := int(min(uint64(n), size-off))
			if err := t.walk(e.key, e.addr+round*stride+off, part); err != nil || part == n {
				return err
			}
			off, n = 0, n-part
		}
		if n == left { // the entries hold less than the header says
			break
		}
	}
	return errUnmapped
}

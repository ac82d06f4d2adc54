//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// A lastAccess is the key that an endpoint used last, if that is its peer's, its
// region was mapped, and no fence has come since.
type lastAccess struct {
	key    *uct.RemoteKey
	region mapping // a copy, which saves each operation a load
}

var noAccess = lastAccess{new(uct.RemoteKey), noMapping}

// recall makes key the last one if it can be, and otherwise one that allows nothing.
func (f *fastPath) recall(key *uct.RemoteKey) {
	f.last = noAccess
	if f.host.Accepts(key) && f.ready && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) && key.Len() <= len(m.bytes) {
			f.last = lastAccess{key, *m}
		}
	}
}

// at returns bytes that the key allows, in a region that is open.
func (l *lastAccess) at(offset uint64, n int) []byte { return mem.Within(l.region.bytes, offset, n) }

// reachable reports whether the last region is open, and the peer has not closed.
func (f *fastPath) reachable() bool {
	return atomic.LoadUint64(f.last.region.entry)^f.last.region.digest|atomic.LoadUint64(f.peerGone) == 0
}

// cannotFault reports whether a region came from Allocate. Any other may be a mapped
// file, and is copied under a guard.
func cannotFault(r *uct.Region) bool { return driver.RegionOf(r).Allocation != nil }

// canAtomic refuses a misaligned word, which only a forged key allows.
func (l *lastAccess) canAtomic(offset uint64, size int) bool {
	return offset&uint64(size-1) == 0 && driver.KeyOf(l.key).CanAtomic(offset, size)
}

// The conditions below are nested, since the compiler makes slow code of a long one.

func (f *fastPath) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	if key != f.last.key {
		f.recall(key)
	}
	if uint(len(data)-1) < maxMessage-softrma.PutOverhead && driver.KeyOf(f.last.key).CanPut(offset, len(data)) {
		if f.reachable() {
			dst := f.last.at(offset, len(data))
			f.host.Count(uct.OpPutShort, len(data))
			if len(data) == wordSize {
				*(*[wordSize]byte)(dst) = [wordSize]byte(data)
			} else {
				mem.Copy(dst, data)
			}
			return nil
		}
	}
	return f.general.PutShort(data, key, offset)
}

func (f *fastPath) PutZcopy(buf []byte, from *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if key != f.last.key {
		f.recall(key)
	}
	if len(buf) > 0 && f.host.CanSend(buf, from) && driver.KeyOf(f.last.key).CanPut(offset, len(buf)) {
		if f.reachable() {
			if dst := f.last.at(offset, len(buf)); cannotFault(from) {
				mem.Copy(dst, buf)
			} else if _, fault := mem.GuardedCopy(dst, buf); fault != nil {
				return driver.LocalFault(fault)
			}
			f.host.Count(uct.OpPutZcopy, len(buf))
			f.host.Finished(comp)
			return nil
		}
	}
	return f.general.PutZcopy(buf, from, key, offset, comp)
}

func (f *fastPath) GetBcopy(dst []byte, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if key != f.last.key {
		f.recall(key)
	}
	if len(dst) > 0 && driver.KeyOf(f.last.key).CanGet(offset, len(dst)) {
		if f.reachable() {
			if f.fetched(uct.OpGetBcopy, mem.Copy(dst, f.last.at(offset, len(dst)))) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.general.GetBcopy(dst, key, offset, comp)
}

func (f *fastPath) GetZcopy(buf []byte, to *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if key != f.last.key {
		f.recall(key)
	}
	if len(buf) > 0 && f.host.CanReceive(buf, to) && driver.KeyOf(f.last.key).CanGet(offset, len(buf)) {
		if f.reachable() {
			if src := f.last.at(offset, len(buf)); cannotFault(to) {
				mem.Copy(buf, src)
			} else if _, fault := mem.GuardedCopy(buf, src); fault != nil {
				return driver.LocalFault(fault)
			}
			if f.fetched(uct.OpGetZcopy, len(buf)) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.general.GetZcopy(buf, to, key, offset, comp)
}

// fetched counts an operation that has read n bytes of the last region, and returns
// false instead if that has been closed meanwhile.
func (f *fastPath) fetched(op uct.Op, n int) bool {
	if !f.last.region.open() {
		return false
	}
	f.host.Count(op, n)
	return true
}

func (f *fastPath) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	if key != f.last.key {
		f.recall(key)
	}
	if op == uct.AtomicAdd && f.last.canAtomic(offset, wordSize) {
		if f.reachable() {
			atomic.AddUint64(mem.Uint64(f.last.at(offset, wordSize)), value)
			f.host.Count(uct.OpAtomicPost, wordSize)
			return nil
		}
	}
	return f.general.AtomicPost64(op, value, key, offset)
}

func (f *fastPath) AtomicFetch64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	if key != f.last.key {
		f.recall(key)
	}
	if (op == uct.AtomicAdd || op == uct.AtomicSwap) && result != nil && f.last.canAtomic(offset, wordSize) {
		if f.reachable() {
			if word := mem.Uint64(f.last.at(offset, wordSize)); op == uct.AtomicAdd {
				*result = atomic.AddUint64(word, value) - value
			} else {
				*result = atomic.SwapUint64(word, value)
			}
			if f.fetched(uct.OpAtomicFetch, wordSize) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.general.AtomicFetch64(op, value, key, offset, result, comp)
}

func (f *fastPath) Atomic32(op uct.AtomicOp, value, compare uint32, key *uct.RemoteKey, offset uint64, result *uint32, comp *ucs.Completion) error {
	const size = 4
	if key != f.last.key {
		f.recall(key)
	}
	if op < uct.NumAtomicOps && f.last.canAtomic(offset, size) {
		if f.reachable() {
			var old uint32
			if word := mem.Uint32(f.last.at(offset, size)); op == uct.AtomicAdd {
				old = atomic.AddUint32(word, value) - value
			} else {
				old = atomics.Apply32(atomics.Op(op), word, value, compare)
			}
			if result == nil {
				f.host.Count(uct.OpAtomicPost, size)
				return nil
			}
			*result = old
			if f.fetched(uct.OpAtomicFetch, size) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.general.Atomic32(op, value, compare, key, offset, result, comp)
}

func (f *fastPath) Atomic64(op uct.AtomicOp, value, compare uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	const size = 8
	if key != f.last.key {
		f.recall(key)
	}
	if op < uct.NumAtomicOps && f.last.canAtomic(offset, size) {
		if f.reachable() {
			old := atomics.Apply64(atomics.Op(op), mem.Uint64(f.last.at(offset, size)), value, compare)
			if result == nil {
				f.host.Count(uct.OpAtomicPost, size)
				return nil
			}
			*result = old
			if f.fetched(uct.OpAtomicFetch, size) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.general.Atomic64(op, value, compare, key, offset, result, comp)
}

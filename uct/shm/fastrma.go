//go:build linux

package shm

import (
	"sync/atomic"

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
	region *mapping
}

var noAccess = lastAccess{new(uct.RemoteKey), &noMapping}

// recall makes key the last one if it can be, and otherwise one that allows nothing.
func (f *fastPath) recall(key *uct.RemoteKey) {
	f.last = noAccess
	if f.host.Accepts(key) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) && key.Len() <= len(m.bytes) {
			f.last = lastAccess{key, m}
		}
	}
}

// at returns bytes that the key allows, in a region that is open.
func (l *lastAccess) at(offset uint64, n int) []byte { return mem.Within(l.region.bytes, offset, n) }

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
		if f.last.region.open() {
			dst := f.last.at(offset, len(data))
			if f.host.Count(uct.OpPutShort, len(data)); len(data) == wordSize {
				*(*[wordSize]byte)(dst) = [wordSize]byte(data)
			} else {
				mem.Copy(dst, data)
			}
			return nil
		}
	}
	return f.host.General().PutShort(data, key, offset)
}

func (f *fastPath) PutZcopy(buf []byte, from *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if key != f.last.key {
		f.recall(key)
	}
	if len(buf) > 0 && f.host.CanSend(buf, from) && driver.KeyOf(f.last.key).CanPut(offset, len(buf)) {
		if f.last.region.open() {
			f.host.Count(uct.OpPutZcopy, len(buf))
			f.host.Finished(comp)
			mem.Copy(f.last.at(offset, len(buf)), buf)
			return nil
		}
	}
	return f.host.General().PutZcopy(buf, from, key, offset, comp)
}

func (f *fastPath) GetBcopy(dst []byte, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if key != f.last.key {
		f.recall(key)
	}
	if len(dst) > 0 && driver.KeyOf(f.last.key).CanGet(offset, len(dst)) {
		if f.last.region.open() {
			if f.fetched(uct.OpGetBcopy, mem.Copy(dst, f.last.at(offset, len(dst)))) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.host.General().GetBcopy(dst, key, offset, comp)
}

func (f *fastPath) GetZcopy(buf []byte, to *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if key != f.last.key {
		f.recall(key)
	}
	if len(buf) > 0 && f.host.CanReceive(buf, to) && driver.KeyOf(f.last.key).CanGet(offset, len(buf)) {
		if f.last.region.open() {
			if f.fetched(uct.OpGetZcopy, mem.Copy(buf, f.last.at(offset, len(buf)))) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.host.General().GetZcopy(buf, to, key, offset, comp)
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
		if f.last.region.open() {
			atomic.AddUint64(mem.Uint64(f.last.at(offset, wordSize)), value)
			f.host.Count(uct.OpAtomicPost, wordSize)
			return nil
		}
	}
	return f.host.General().AtomicPost64(op, value, key, offset)
}

func (f *fastPath) AtomicFetch64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	if key != f.last.key {
		f.recall(key)
	}
	if (op == uct.AtomicAdd || op == uct.AtomicSwap) && result != nil && f.last.canAtomic(offset, wordSize) {
		if f.last.region.open() {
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
	return f.host.General().AtomicFetch64(op, value, key, offset, result, comp)
}

func (f *fastPath) Atomic32(op uct.AtomicOp, value, compare uint32, key *uct.RemoteKey, offset uint64, result *uint32, comp *ucs.Completion) error {
	const size = 4
	if key != f.last.key {
		f.recall(key)
	}
	if op < uct.NumAtomicOps && f.last.canAtomic(offset, size) {
		if f.last.region.open() {
			old := softrma.Apply32(op, mem.Uint32(f.last.at(offset, size)), value, compare)
			if result == nil {
				f.host.Count(uct.OpAtomicPost, size)
				return nil
			}
			if *result = old; f.fetched(uct.OpAtomicFetch, size) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.host.General().Atomic32(op, value, compare, key, offset, result, comp)
}

func (f *fastPath) Atomic64(op uct.AtomicOp, value, compare uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	const size = 8
	if key != f.last.key {
		f.recall(key)
	}
	if op < uct.NumAtomicOps && f.last.canAtomic(offset, size) {
		if f.last.region.open() {
			old := softrma.Apply64(op, mem.Uint64(f.last.at(offset, size)), value, compare)
			if result == nil {
				f.host.Count(uct.OpAtomicPost, size)
				return nil
			}
			if *result = old; f.fetched(uct.OpAtomicFetch, size) {
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.host.General().Atomic64(op, value, compare, key, offset, result, comp)
}

//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/softrma"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// fastPath is an endpoint as its uct.FastPath.
type fastPath endpoint

// The short calls make no call of their own for the smallest sizes, and so spill no
// register. While a store waits for a line that the peer holds, every later one
// takes a place in the processor's queue, and a full queue stalls it.

func (f *fastPath) AmShort(id uct.AmID, first uint64, payload []byte) error {
	w, n := &f.tx, wordSize+len(payload)
	next := w.shape.after(w.offset + wordSize + uint64(n))
	if id >= uct.NumAmIDs || len(payload) > mem.MaxShort || !w.fits(next) || f.link.Fenced() {
		return f.amShort(id, uct.Words{First: first}, 1, payload)
	}
	frame, h := w.shortFrame(), newHeader(w.offset, uint8(id), n, w.shape)
	if frame.first = first; len(payload) > 0 {
		mem.CopyShort(frame.afterFirst(), payload)
	}
	w.publishInLap(h, next)
	if f.host.Count(uct.OpAmShort, n); f.mustSignal() {
		f.signal()
	}
	return nil
}

func (f *fastPath) AmShort2(id uct.AmID, words uct.Words, payload []byte) error {
	w, n := &f.tx, 2*wordSize+len(payload)
	next := w.shape.after(w.offset + wordSize + uint64(n))
	if id >= uct.NumAmIDs || len(payload) > mem.MaxShort || !w.fits(next) || f.link.Fenced() {
		return f.amShort(id, words, 2, payload)
	}
	frame, h := w.shortFrame(), newHeader(w.offset, uint8(id), n, w.shape)
	frame.first, frame.second = words.First, words.Second
	mem.CopyShort(&frame.rest, payload)
	w.publishInLap(h, next)
	if f.host.Count(uct.OpAmShort, n); f.mustSignal() {
		f.signal()
	}
	return nil
}

// amShort sends the first count of words and a payload of any size.
func (f *fastPath) amShort(id uct.AmID, words uct.Words, count int, payload []byte) error {
	w, n := &f.tx, count*wordSize+len(payload)
	shape := w.shapeFor(n)
	body := shape.bodyAt(w.offset)
	next := shape.after(body + uint64(n))
	if id >= uct.NumAmIDs || n > maxMessage || f.link.Fenced() || !w.fits(next) && f.reserve(next) != nil {
		if count == 1 {
			return f.host.General().AmShort(id, words.First, payload)
		}
		return f.host.General().AmShort2(id, words, payload)
	}
	if *mem.Uint64(w.data[body:]) = words.First; count == 2 {
		*mem.Uint64(w.data[body+wordSize:]) = words.Second
	}
	f.host.Count(uct.OpAmShort, n)
	h := newHeader(w.offset, uint8(id), n, shape)
	mem.Copy(w.data[body+uint64(count*wordSize):], payload)
	if w.publish(h, next); f.mustSignal() {
		f.signal()
	}
	return nil
}

func (f *fastPath) AmBcopy(id uct.AmID, size int, pack uct.Packer) (int, error) {
	w, shape := &f.tx, f.tx.shapeFor(size)
	body := shape.bodyAt(w.offset)
	next := shape.after(body + uint64(size))
	if id >= uct.NumAmIDs || uint(size) > maxMessage || pack == nil || f.link.Fenced() || !w.fits(next) && f.reserve(next) != nil {
		return f.host.General().AmBcopy(id, size, pack)
	}
	n := pack(w.span(body, size))
	if uint(n) > uint(size) {
		return 0, uct.BadPackedLength(n, size)
	}
	f.host.Count(uct.OpAmBcopy, n)
	if w.publish(newHeader(w.offset, uint8(id), n, shape), shape.after(body+uint64(n))); f.mustSignal() {
		f.signal()
	}
	return n, nil
}

func (f *fastPath) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	if uint(len(data)-1) < maxMessage-softrma.PutOverhead && f.host.CanPut(key, offset, len(data)) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) {
			f.host.Count(uct.OpPutShort, len(data))
			if dst := m.bytes[offset : offset+uint64(len(data))]; len(data) == wordSize {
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
	if len(buf) > 0 && f.host.CanSend(buf, from) && f.host.CanPut(key, offset, len(buf)) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) {
			f.host.Count(uct.OpPutZcopy, len(buf))
			f.host.Finished(comp)
			mem.Copy(m.bytes[offset:], buf)
			return nil
		}
	}
	return f.host.General().PutZcopy(buf, from, key, offset, comp)
}

func (f *fastPath) GetBcopy(dst []byte, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if len(dst) > 0 && f.host.CanGet(key, offset, len(dst)) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) {
			if mem.Copy(dst, m.bytes[offset:offset+uint64(len(dst))]); m.open() {
				f.host.Count(uct.OpGetBcopy, len(dst))
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.host.General().GetBcopy(dst, key, offset, comp)
}

func (f *fastPath) GetZcopy(buf []byte, to *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if len(buf) > 0 && f.host.CanReceive(buf, to) && f.host.CanGet(key, offset, len(buf)) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) {
			if mem.Copy(buf, m.bytes[offset:offset+uint64(len(buf))]); m.open() {
				f.host.Count(uct.OpGetZcopy, len(buf))
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.host.General().GetZcopy(buf, to, key, offset, comp)
}

func (f *fastPath) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	if op == uct.AtomicAdd && offset%wordSize == 0 && f.host.CanAtomic(key, offset, wordSize) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) {
			f.host.Count(uct.OpAtomicPost, wordSize)
			atomic.AddUint64(mem.Uint64(m.bytes[offset:offset+wordSize]), value)
			return nil
		}
	}
	return f.host.General().AtomicPost64(op, value, key, offset)
}

func (f *fastPath) AtomicFetch64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	if (op == uct.AtomicAdd || op == uct.AtomicSwap) && result != nil &&
		offset%wordSize == 0 && f.host.CanAtomic(key, offset, wordSize) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) {
			if word := mem.Uint64(m.bytes[offset : offset+wordSize]); op == uct.AtomicAdd {
				*result = atomic.AddUint64(word, value) - value
			} else {
				*result = atomic.SwapUint64(word, value)
			}
			if m.open() {
				f.host.Count(uct.OpAtomicFetch, wordSize)
				f.host.Finished(comp)
				return nil
			}
		}
	}
	return f.host.General().AtomicFetch64(op, value, key, offset, result, comp)
}

func (f *fastPath) Atomic32(op uct.AtomicOp, value, compare uint32, key *uct.RemoteKey, offset uint64, result *uint32, comp *ucs.Completion) error {
	const size = 4
	if op < uct.NumAtomicOps && offset%size == 0 && f.host.CanAtomic(key, offset, size) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) {
			if old := softrma.Apply32(op, mem.Uint32(m.bytes[offset:offset+size]), value, compare); m.open() {
				return applied(f.host, old, size, result, comp)
			}
		}
	}
	return f.host.General().Atomic32(op, value, compare, key, offset, result, comp)
}

func (f *fastPath) Atomic64(op uct.AtomicOp, value, compare uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	const size = 8
	if op < uct.NumAtomicOps && offset%size == 0 && f.host.CanAtomic(key, offset, size) && !f.link.Fenced() {
		if m := f.peer.recentFor(key); m.serves(key) {
			if old := softrma.Apply64(op, mem.Uint64(m.bytes[offset:offset+size]), value, compare); m.open() {
				return applied(f.host, old, size, result, comp)
			}
		}
	}
	return f.host.General().Atomic64(op, value, compare, key, offset, result, comp)
}

func applied[W uint32 | uint64](host *uct.EndpointHost, old W, size int, result *W, comp *ucs.Completion) error {
	if result == nil {
		host.Count(uct.OpAtomicPost, size)
		return nil
	}
	*result = old
	host.Count(uct.OpAtomicFetch, size)
	host.Finished(comp)
	return nil
}

func (f *fastPath) PostBatch(ops []uct.BatchOp) (int, error) { return f.host.General().PostBatch(ops) }

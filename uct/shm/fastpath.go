//go:build linux

package shm

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// fastPath is an endpoint as its driver.CopyPath.
type fastPath endpoint

var _ driver.CopyPath = (*fastPath)(nil)

// The short calls make no call of their own for the smallest sizes, and so spill no
// register. While a store waits for a line that the peer holds, every later one
// takes a place in the processor's queue, and a full queue stalls it.

func (f *fastPath) AmShort(id uct.AmID, first uint64, payload []byte) error {
	w, n := &f.tx, wordSize+len(payload)
	size := w.sizeOf(wordSize, n)
	if id >= uct.NumAmIDs || len(payload) > mem.MaxShort || !w.fits(size) || f.link.Fenced() {
		return f.amShort(id, uct.Words{First: first}, 1, payload)
	}
	frame := w.shortFrame()
	frame.first = first
	if len(payload) > 0 {
		mem.CopyShort(frame.afterFirst(), payload)
	}
	w.publish(newHeader(w.position, size, wordSize, uint8(id), n), size)
	f.host.Count(uct.OpAmShort, n)
	if f.mustSignal() {
		f.signal()
	}
	return nil
}

func (f *fastPath) AmShort2(id uct.AmID, words uct.Words, payload []byte) error {
	w, n := &f.tx, 2*wordSize+len(payload)
	size := w.sizeOf(wordSize, n)
	if id >= uct.NumAmIDs || len(payload) > mem.MaxShort || !w.fits(size) || f.link.Fenced() {
		return f.amShort(id, words, 2, payload)
	}
	frame := w.shortFrame()
	frame.first, frame.second = words.First, words.Second
	mem.CopyShort(&frame.rest, payload)
	w.publish(newHeader(w.position, size, wordSize, uint8(id), n), size)
	f.host.Count(uct.OpAmShort, n)
	if f.mustSignal() {
		f.signal()
	}
	return nil
}

// amShort sends the first count of words and a payload of any size.
func (f *fastPath) amShort(id uct.AmID, words uct.Words, count int, payload []byte) error {
	w, n := &f.tx, count*wordSize+len(payload)
	body := w.bodyFor(n)
	size := w.sizeOf(body, n)
	if id >= uct.NumAmIDs || n > maxMessage || f.link.Fenced() || !w.fits(size) && f.reserve(size, n < mem.MinString) != nil {
		if count == 1 {
			return f.general.AmShort(id, words.First, payload)
		}
		return f.general.AmShort2(id, words, payload)
	}
	dst := w.span(body, n)
	*mem.Uint64(dst) = words.First
	if count == 2 {
		*mem.Uint64(dst[wordSize:]) = words.Second
	}
	f.host.Count(uct.OpAmShort, n)
	mem.HandOver(dst[count*wordSize:], payload)
	w.publish(newHeader(w.position, size, body, uint8(id), n), size)
	if f.mustSignal() {
		f.signal()
	}
	return nil
}

func (f *fastPath) AmBcopy(id uct.AmID, size int, pack uct.Packer) (int, error) {
	w, body := &f.tx, f.tx.bodyFor(size)
	room := w.sizeOf(body, size)
	if id >= uct.NumAmIDs || uint(size) > maxMessage || pack == nil || f.link.Fenced() || !w.fits(room) && f.reserve(room, size <= 2*maxStride) != nil {
		return f.general.AmBcopy(id, size, pack)
	}
	n := pack(w.span(body, size))
	if uint(n) > uint(size) {
		return 0, driver.BadPackedLength(n, size)
	}
	f.host.Count(uct.OpAmBcopy, n)
	room = w.sizeOf(body, n)
	w.publish(newHeader(w.position, room, body, uint8(id), n), room)
	if f.mustSignal() {
		f.signal()
	}
	return n, nil
}

func (f *fastPath) PostBatch(ops []uct.BatchOp) (int, error) { return f.general.PostBatch(ops) }

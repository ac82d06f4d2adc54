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
		return 0, driver.BadPackedLength(n, size)
	}
	f.host.Count(uct.OpAmBcopy, n)
	if w.publish(newHeader(w.offset, uint8(id), n, shape), shape.after(body+uint64(n))); f.mustSignal() {
		f.signal()
	}
	return n, nil
}

func (f *fastPath) PostBatch(ops []uct.BatchOp) (int, error) { return f.host.General().PostBatch(ops) }

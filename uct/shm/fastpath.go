//go:build linux

package shm

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/softrma"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// fastPath is an endpoint as its uct.FastPath.
type fastPath endpoint

func (f *fastPath) AmShort(id uct.AmID, header uint64, payload []byte) error {
	n := uct.AmHeaderSize + len(payload)
	if id >= uct.NumAmIDs || n > maxMessage || !f.tx.fits(n) || f.link.Fenced() {
		return f.host.General().AmShort(id, header, payload)
	}
	body := f.tx.body(n)
	binary.LittleEndian.PutUint64(body, header)
	if len(payload) > 0 {
		copy(body[uct.AmHeaderSize:], payload)
	}
	f.tx.publish(uint8(id), n)
	f.host.Count(uct.OpAmShort, n)
	if f.mustSignal() {
		f.signal()
	}
	return nil
}

func (f *fastPath) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	if len(data) <= maxMessage-softrma.PutOverhead && f.host.CanPut(key, offset, len(data)) && !f.link.Fenced() {
		if region := f.peer.recentlyMapped(key); region != nil {
			f.host.Count(uct.OpPutShort, len(data))
			copy(region[offset:], data)
			return nil
		}
	}
	return f.host.General().PutShort(data, key, offset)
}

func (f *fastPath) PutZcopy(buf []byte, from *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if f.host.CanSend(buf, from) && f.host.CanPut(key, offset, len(buf)) && !f.link.Fenced() {
		if region := f.peer.recentlyMapped(key); region != nil {
			f.host.Count(uct.OpPutZcopy, len(buf))
			f.host.Finished(comp)
			copy(region[offset:], buf)
			return nil
		}
	}
	return f.host.General().PutZcopy(buf, from, key, offset, comp)
}

func (f *fastPath) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	if op == uct.AtomicAdd && offset%8 == 0 && f.host.CanAtomic(key, offset, 8) && !f.link.Fenced() {
		if region := f.peer.recentlyMapped(key); region != nil {
			f.host.Count(uct.OpAtomicPost, 8)
			atomic.AddUint64(mem.Uint64(region[offset:]), value)
			return nil
		}
	}
	return f.host.General().AtomicPost64(op, value, key, offset)
}

func (f *fastPath) PostBatch(ops []uct.BatchOp) (int, error) { return f.host.General().PostBatch(ops) }

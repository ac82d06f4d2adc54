package softrma

import (
	"fmt"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// An operation is one buffer of a put or get, a fetch or a flush.
type operation struct {
	kind   kind   // zero for a flush that only waits for earlier replies
	buf    []byte // what is left to send, or to fill
	key    Key
	offset uint64
	region *uct.Region // retained, if set
	comp   *ucs.Completion
}

var errRegionClosed = fmt.Errorf("region: %w", ucs.ErrClosed)

// Fenced reports whether a fence holds later operations back.
func (l *Link) Fenced() bool { return l.fenced }

func (l *Link) full() bool {
	return l.fenced || l.unsent.Len() > 0 || l.awaited.Len() >= window
}

// PutShort implements driver.Endpoint.
func (l *Link) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	if l.full() {
		return ucs.ErrNoResource
	}
	var h header
	l.dirty = true
	return l.send(h.place(kindPut, KeyOf(key), offset), data)
}

// PutBcopy implements driver.Endpoint.
func (l *Link) PutBcopy(size int, pack uct.Packer, key *uct.RemoteKey, offset uint64) (int, error) {
	if l.full() {
		return 0, ucs.ErrNoResource
	}
	var h header
	l.dirty = true
	return l.channel.SendPacked(mem.BorrowBytes(h.place(kindPut, KeyOf(key), offset)), size, pack)
}

// PutZcopy implements driver.Endpoint.
func (l *Link) PutZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if err := l.post(kindPut, iov, key, offset); err != nil {
		return err
	}
	l.dirty = true
	l.sendOperations()
	if l.unsent.Len() == 0 {
		l.host.Finished(comp)
	} else {
		l.completeLast(comp)
	}
	return nil
}

// GetBcopy implements driver.Endpoint.
func (l *Link) GetBcopy(dst []byte, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	return l.GetZcopy([]uct.IOV{{Buf: dst}}, key, offset, comp)
}

// GetZcopy implements driver.Endpoint.
func (l *Link) GetZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if err := l.post(kindGet, iov, key, offset); err != nil {
		return err
	}
	l.gets += len(iov)
	l.completeLast(comp)
	l.sendOperations()
	return nil
}

// post queues one operation for each buffer.
func (l *Link) post(k kind, iov []uct.IOV, key *uct.RemoteKey, offset uint64) error {
	if l.full() {
		return ucs.ErrNoResource
	}
	for _, v := range iov {
		if v.Region != nil && !driver.RegionOf(v.Region).Retain() {
			for l.unsent.Len() > 0 {
				l.unsent.Pop().end(nil)
			}
			return errRegionClosed
		}
		*l.unsent.Extend() = operation{kind: k, buf: v.Buf, key: KeyOf(key), offset: offset, region: v.Region}
		offset += uint64(len(v.Buf))
	}
	return nil
}

// completeLast gives comp to the newest unsent operation, which ends after the
// others.
func (l *Link) completeLast(comp *ucs.Completion) {
	comp.Begin()
	l.unsent.At(l.unsent.Len() - 1).comp = comp
}

// Atomic implements driver.Endpoint.
func (l *Link) Atomic(a uct.Atomic, key *uct.RemoteKey, offset uint64, result []byte, comp *ucs.Completion) error {
	if l.full() {
		return ucs.ErrNoResource
	}
	k := kindFetch
	if result == nil {
		k = kindAtomic
	}
	var h header
	if err := l.send(h.atomic(k, a, KeyOf(key), offset), nil); err != nil {
		return err
	}
	if result == nil {
		l.dirty = true
		l.host.Finished(comp)
	} else {
		comp.Begin()
		l.awaited.Push(operation{kind: k, buf: result, comp: comp})
	}
	return nil
}

// Fence implements driver.Endpoint, for an owner whose other operations go
// through the same channel. The target runs all else as it arrives, so only a
// get or an unsent put needs waiting for.
func (l *Link) Fence() { l.fenced = l.fenced || l.gets > 0 || l.unsent.Len() > 0 }

// FenceAll is Fence for an owner that also reaches the target's memory in some
// other way: the Link is Fenced until the target has run all that was sent. It
// may make the Link Busy.
func (l *Link) FenceAll() {
	if l.dirty {
		l.dirty = false
		l.unsent.Push(operation{kind: kindFlush})
		l.runnable = true
	}
	l.fenced = !l.Idle()
}

// Idle reports whether every operation has ended, and is visible at the target.
func (l *Link) Idle() bool { return !l.dirty && l.unsent.Len()+l.awaited.Len() == 0 }

// Cover makes the next Flush wait until the peer has received what the owner
// has sent through the channel itself.
func (l *Link) Cover() { l.dirty = true }

// Flush implements driver.Endpoint. Either scope waits for the target.
func (l *Link) Flush(_ uct.FlushScope, comp *ucs.Completion) error {
	if l.full() {
		return ucs.ErrNoResource
	}
	if l.Idle() {
		l.host.Finished(comp)
		return nil
	}
	op := operation{comp: comp}
	if l.dirty {
		var h header
		if err := l.send(h.bare(kindFlush), nil); err != nil {
			return err
		}
		op.kind, l.dirty = kindFlush, false
	}
	comp.Begin()
	l.awaited.Push(op)
	return nil
}

// sendOperations sends a burst of the unsent operations. Only Progress may run
// callbacks, so other callers must not have given a put its completion yet.
func (l *Link) sendOperations() (sent int) {
	for ; l.unsent.Len() > 0; sent++ {
		if sent == burst {
			l.runnable = true
			break
		}
		op := l.unsent.At(0)
		if l.sendNext(op) != nil {
			break
		}
		if op.kind != kindPut {
			l.awaited.Push(l.unsent.Pop())
		} else if len(op.buf) == 0 {
			done := l.unsent.Pop()
			l.liftFence()
			done.end(nil)
		}
	}
	return sent
}

func (l *Link) sendNext(op *operation) error {
	var h header
	switch op.kind {
	case kindFlush:
		return l.send(h.bare(kindFlush), nil)
	case kindGet:
		return l.send(h.get(op.key, op.offset, len(op.buf)), nil)
	}
	n := min(len(op.buf), l.maxPayload)
	var err error
	if fault := mem.Guard(func() { err = l.send(h.place(kindPut, op.key, op.offset), op.buf[:n]) }); fault != nil {
		err = driver.LocalFault(fault)
		l.host.Fail(err) // part of the put may have gone
	}
	if err != nil {
		return err
	}
	op.buf, op.offset = op.buf[n:], op.offset+uint64(n)
	return nil
}

func (l *Link) liftFence() {
	l.fenced = l.fenced && l.unsent.Len()+l.awaited.Len() > 0
}

func (op operation) end(err error) {
	if op.region != nil {
		driver.RegionOf(op.region).Release()
	}
	op.comp.End(err)
}

func (l *Link) startReply(data []byte, rest int) error {
	size := len(data) + rest
	if l.awaited.Len() == 0 || size > len(l.awaited.At(0).buf) {
		return violation("a reply of %d bytes that nothing asked for", size)
	}
	l.arriving, l.rest.length = kindReply, uint64(size)
	return l.continueReply(func(dst []byte) (int, error) { return mem.GuardedCopy(dst, data) })
}

func (l *Link) continueReply(read Reader) error {
	op := l.awaited.At(0)
	n, fault := read(op.buf[:l.rest.length])
	if fault != nil {
		return driver.LocalFault(fault)
	}
	l.rest.advance(n)
	op.buf = op.buf[n:]
	if len(op.buf) == 0 {
		l.endOldest()
	}
	return nil
}

// endOldest ends the oldest awaited operation, and the flushes that waited only
// for it.
func (l *Link) endOldest() {
	for more := true; more; more = l.awaited.Len() > 0 && l.awaited.At(0).kind == 0 {
		op := l.awaited.Pop()
		if op.kind == kindGet {
			l.gets--
		}
		l.liftFence()
		op.end(nil)
	}
}

// Confirm ends the oldest flushes without their replies, for an owner that knows
// that the target has run all that was sent.
func (l *Link) Confirm() {
	for n := l.awaited.Len(); n > 0 && l.awaited.Len() > 0 && l.awaited.At(0).kind == kindFlush; n-- {
		l.endOldest()
	}
}

// Abort ends the unfinished operations with reason. After it the Link touches no
// buffer, and must receive nothing more.
func (l *Link) Abort(reason error) {
	l.replies, l.rest, l.fenced = fifo.Queue[reply]{}, span{}, true
	for l.awaited.Len() > 0 {
		l.awaited.Pop().end(reason)
	}
	for l.unsent.Len() > 0 {
		l.unsent.Pop().end(reason)
	}
}

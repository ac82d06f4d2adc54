package soak

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// writeAndRead changes the lane's part of the peer's window, orders that by a
// fence or a flush, and compares what it reads there with the shadow.
func (l *lane) writeAndRead() error {
	r := l.random
	write := pick(r, l.putShort, l.putBcopy, l.putZcopy, l.putZcopy, l.postAtomic, l.postBatch)
	w, err := write()
	if err != nil {
		return err
	}
	if oneIn(r, 2) {
		// Poisoning the source now shows a completion that came too soon.
		err = l.wait(w.op)
		poison(w.source)
	}
	if err == nil && oneIn(r, 4) {
		err = l.flush(uct.FlushRemote)
	} else if err == nil {
		err = l.post(0, l.ep.Fence)
	}
	if err == nil {
		err = pick(r, l.getBcopy, l.getZcopy, l.getZcopy, l.fetchAtomic)(w.offset)
	}
	err = cmp.Or(l.wait(w.op), err)
	poison(w.source)
	return err
}

// A write is a change at offset in a slot. Until op ends, it may use source.
type write struct {
	offset int
	op     *operation
	source []byte
}

// change picks a span of up to limit bytes, and gives it new bytes in the shadow.
func (s slot) change(limit int) (offset int, data []byte) {
	offset, n := s.span(limit)
	data = payload(s.random.Uint64(), n)
	copy(s.shadow[offset:], data)
	return offset, data
}

// stage copies data to the slot's buffer for sending.
func (s slot) stage(data []byte) []byte {
	staged := s.out[s.random.IntN(len(s.out)-len(data)+1):][:len(data)]
	copy(staged, data)
	return staged
}

// scatter cuts buf into at most limit pieces.
func (l *lane) scatter(buf []byte, limit int) (iov []uct.IOV) {
	for pieces := 1 + l.random.IntN(min(limit, 4)); pieces > 1 && len(buf) > 1; pieces-- {
		n := sizeUpTo(l.random, len(buf)-1)
		iov, buf = append(iov, uct.IOV{Buf: buf[:n], Region: l.region}), buf[n:]
	}
	return append(iov, uct.IOV{Buf: buf, Region: l.region})
}

func (l *lane) at(offset int) uint64 { return l.base + uint64(offset) }

func (l *lane) putShort() (write, error) {
	offset, data := l.change(l.attr.Put.MaxShort)
	staged := l.stage(data)
	defer poison(staged)
	return write{offset: offset}, l.post(len(data), func() error { return l.ep.PutShort(staged, l.key, l.at(offset)) })
}

func (l *lane) putBcopy() (write, error) {
	offset, data := l.change(l.attr.Put.MaxBcopy)
	return write{offset: offset}, l.post(len(data), func() error {
		_, err := l.ep.PutBcopy(len(data), func(dst []byte) int { return copy(dst, data) }, l.key, l.at(offset))
		return err
	})
}

func (l *lane) putZcopy() (w write, err error) {
	offset, data := l.change(l.attr.Put.MaxZcopy)
	w = write{offset: offset, source: l.stage(data)}
	iov := l.scatter(w.source, l.attr.Put.MaxIOV)
	w.op, err = l.begin(len(data), func(c *ucs.Completion) error {
		if len(iov) == 1 {
			return l.ep.PutZcopy(w.source, l.region, l.key, l.at(offset), c)
		}
		return l.ep.PutZcopyV(iov, l.key, l.at(offset), c)
	})
	if err != nil {
		poison(w.source)
	}
	return w, err
}

// atomicOn returns an operation below limit that the interface offers.
func (l *lane) atomicOn(offset int, limit uct.AtomicOp) uct.Atomic {
	for {
		a := randomAtomic(l.random, limit, l.shadow[offset:])
		if a.Size == 4 && l.attr.Atomic32.Has(a.Op) || a.Size == 8 && l.attr.Atomic64.Has(a.Op) {
			return a
		}
	}
}

func (l *lane) postAtomic() (write, error) {
	offset := l.word()
	a := l.atomicOn(offset, uct.AtomicSwap)
	apply(a, l.shadow[offset:])
	return write{offset: offset}, l.post(int(a.Size), func() error {
		if a.Size == 4 {
			return l.ep.AtomicPost32(a.Op, uint32(a.Value), l.key, l.at(offset))
		}
		return l.ep.AtomicPost64(a.Op, a.Value, l.key, l.at(offset))
	})
}

func (l *lane) fetchAtomic(near int) error {
	offset := near &^ 7
	a, at := l.atomicOn(offset, uct.NumAtomicOps), l.at(offset)
	var narrow uint32
	var wide uint64
	err := l.do(int(a.Size), func(c *ucs.Completion) error {
		switch swaps := a.Op == uct.AtomicCompareSwap; {
		case swaps && a.Size == 4:
			return l.ep.CompareSwap32(uint32(a.Compare), uint32(a.Value), l.key, at, &narrow, c)
		case swaps:
			return l.ep.CompareSwap64(a.Compare, a.Value, l.key, at, &wide, c)
		case a.Size == 4:
			return l.ep.AtomicFetch32(a.Op, uint32(a.Value), l.key, at, &narrow, c)
		}
		return l.ep.AtomicFetch64(a.Op, a.Value, l.key, at, &wide, c)
	})
	if want, got := apply(a, l.shadow[offset:]), wide|uint64(narrow); err == nil && got != want {
		l.fault("connection %d: %+v fetched %#x, not %#x", l.Connection, a, got, want)
	}
	return err
}

// get reads up to limit bytes that include the one at near.
func (l *lane) get(near, limit int, try func(buf []byte, at uint64, c *ucs.Completion) error) error {
	offset, n := l.around(near, limit)
	buf := l.lend(l.slot, offset, n)
	defer poison(buf)
	op, err := l.begin(n, func(c *ucs.Completion) error { return try(buf, l.at(offset), c) })
	want := l.shadow[offset:][:n]
	if err == nil && oneIn(l.random, 4) {
		want = bytes.Clone(want)
		err = l.overwrite(offset + n - 1)
	}
	err = cmp.Or(l.wait(op), err)
	if wrong := difference(want, buf); err == nil && wrong != nil {
		l.check(wrong, fmt.Sprint("a get on connection ", l.Connection))
	}
	return err
}

// overwrite changes a byte between two fences, so an unfinished get must miss it.
func (l *lane) overwrite(offset int) error {
	l.shadow[offset]++
	put := func() error { return l.ep.PutShort(l.shadow[offset:][:1], l.key, l.at(offset)) }
	return cmp.Or(l.post(0, l.ep.Fence), l.post(1, put), l.post(0, l.ep.Fence))
}

func (l *lane) getBcopy(near int) error {
	return l.get(near, l.attr.Get.MaxBcopy, func(buf []byte, at uint64, c *ucs.Completion) error {
		return l.ep.GetBcopy(buf, l.key, at, c)
	})
}

func (l *lane) getZcopy(near int) error {
	return l.get(near, l.attr.Get.MaxZcopy, func(buf []byte, at uint64, c *ucs.Completion) error {
		return l.ep.GetZcopyV(l.scatter(buf, l.attr.Get.MaxIOV), l.key, at, c)
	})
}

// Each operation of a batch has a cell of the slot to itself.
const (
	batchCell = 32
	maxBatch  = 8
	minSlot   = maxBatch * batchCell
)

// postBatch posts as much of a mixed batch as there are resources for.
func (l *lane) postBatch() (write, error) {
	start := min(l.word(), l.Slot-minSlot)
	var accepted []uct.BatchOp
	err := l.post(0, func() error {
		ops := l.newBatch(start)
		n, err := l.ep.PostBatch(ops)
		for _, op := range ops[:n] {
			l.took(op)
		}
		accepted = ops[:n]
		if n > 0 && errors.Is(err, ucs.ErrNoResource) {
			return nil
		}
		return err
	})
	err = cmp.Or(l.settle(), err)
	for _, op := range accepted {
		if op.Op == uct.OpGetZcopy && err == nil {
			l.check(difference(l.shadow[op.Offset-l.base:][:len(op.Data)], op.Data), "a get in a batch")
		}
	}
	poison(l.in[start:][:minSlot])
	poison(l.out[start:][:minSlot])
	return write{offset: start}, err
}

func (l *lane) newBatch(start int) (ops []uct.BatchOp) {
	r, number := l.random, l.sent.Load()
	for i := range 1 + r.IntN(maxBatch) {
		offset, n := start+i*batchCell, sizeUpTo(r, batchCell)
		op := uct.BatchOp{
			Op:   pick(r, uct.OpAmShort, uct.OpPutShort, uct.OpPutZcopy, uct.OpGetZcopy, uct.OpAtomicPost),
			Data: l.out[offset:][:n], Region: l.region, Key: l.key, Offset: l.at(offset),
		}
		copy(op.Data, payload(r.Uint64(), n))
		switch op.Op {
		case uct.OpAmShort:
			s := newStamp(l.Connection, number, n)
			op.ID, op.Header, op.Data = stampedID, uint64(s), s.payload()
			number++
		case uct.OpGetZcopy:
			op.Data = l.lend(l.slot, offset, n)
		case uct.OpAtomicPost:
			op.Data, op.Atomic = nil, l.atomicOn(offset, uct.AtomicSwap)
		}
		ops = append(ops, op)
	}
	return ops
}

// took records what an accepted operation of a batch does.
func (l *lane) took(op uct.BatchOp) {
	l.count(len(op.Data) + int(op.Atomic.Size))
	switch shadow := l.shadow[op.Offset-l.base:]; op.Op {
	case uct.OpAmShort:
		l.sent.Add(1)
	case uct.OpPutShort, uct.OpPutZcopy:
		copy(shadow, op.Data)
	case uct.OpAtomicPost:
		apply(op.Atomic, shadow)
	}
}

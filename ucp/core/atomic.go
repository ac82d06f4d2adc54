package core

import (
	"errors"
	"fmt"
	"math"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

type atomicState struct {
	uct.Atomic
	old   uint64
	old32 uint32
	fetch bool // false for a Post

	// What the device lacks is a loop of 64-bit compare-and-swaps, on the word
	// that holds the operand at shift.
	emulated    bool
	shift       uint64
	guess, seen uint64
}

// Atomic applies a to the aligned word at offset. Request.Value returns what the
// word held before.
func (m *Remote) Atomic(a uct.Atomic, offset uint64, r *Request) error {
	return m.atomic(true, a, offset, r)
}

// Post is Atomic without the old value. It may end before it takes effect, as a
// Put does.
func (m *Remote) Post(a uct.Atomic, offset uint64, r *Request) error {
	return m.atomic(a.Op >= uct.AtomicSwap, a, offset, r) // which exist only with a fetch
}

func (m *Remote) atomic(fetch bool, a uct.Atomic, offset uint64, r *Request) error {
	if !exists(a) || !m.admits(r, uct.RemoteAtomic, offset, int(a.Size)) || (m.skew+offset)&uint64(a.Size-1) != 0 {
		return m.rejectAtomic(a, offset, r)
	}
	ep, t := m.ep, m.ep.transport
	if a.Size == 8 && !t.Atomic64.Has(a.Op) || a.Size == 4 && !t.Atomic32.Has(a.Op) {
		return m.emulate(a, offset, r)
	}
	ep.counters.Atomics++
	r.transfer.atomic.fetch, r.transfer.key, r.transfer.offset, r.transfer.comp = fetch, m.key, offset, ucs.Completion{}
	r.transfer.atomic.Atomic, r.transfer.atomic.old, r.transfer.atomic.old32, r.transfer.atomic.emulated = a, 0, 0, false
	switch l := &ep.main; {
	case l.transfers.head != nil || l.postAtomic(r) != nil:
		r.start(ep, kindAtomic, nil)
		l.enqueue(r)
	case r.transfer.comp.Pending() > 0:
		r.start(ep, kindAtomic, nil)
		r.state, r.transfer.lane = begun, l
		r.resumeLater()
	default:
		r.transfer.key = nil
		ep.w.completeWhole(r, nil)
	}
	return nil
}

func exists(a uct.Atomic) bool {
	return a.Op < uct.NumAtomicOps && (a.Size == 8 || a.Size == 4 && a.Value|a.Compare <= math.MaxUint32)
}

func (m *Remote) rejectAtomic(a uct.Atomic, offset uint64, r *Request) error {
	switch {
	case !exists(a):
		return fmt.Errorf("%w: there is no %d-byte operation %v with the values %#x and %#x", ucs.ErrInvalid, a.Size, a.Op, a.Value, a.Compare)
	case !m.admits(r, uct.RemoteAtomic, offset, int(a.Size)):
		return m.reject(r, uct.RemoteAtomic, offset, int(a.Size))
	}
	return fmt.Errorf("%w: offset %d is not aligned to %d bytes in the peer's memory", ucs.ErrInvalid, offset, a.Size)
}

func (l *lane) postAtomic(r *Request) error {
	a, link := &r.transfer.atomic, l.link
	switch {
	case !a.fetch && a.Size == 8:
		return link.AtomicPost64(a.Op, a.Value, r.transfer.key, r.transfer.offset)
	case !a.fetch:
		return link.AtomicPost32(a.Op, uint32(a.Value), r.transfer.key, r.transfer.offset)
	case a.Op == uct.AtomicCompareSwap && a.Size == 8:
		return link.CompareSwap64(a.Compare, a.Value, r.transfer.key, r.transfer.offset, &a.old, &r.transfer.comp)
	case a.Op == uct.AtomicCompareSwap:
		return link.CompareSwap32(uint32(a.Compare), uint32(a.Value), r.transfer.key, r.transfer.offset, &a.old32, &r.transfer.comp)
	case a.Size == 8:
		return link.AtomicFetch64(a.Op, a.Value, r.transfer.key, r.transfer.offset, &a.old, &r.transfer.comp)
	}
	return link.AtomicFetch32(a.Op, uint32(a.Value), r.transfer.key, r.transfer.offset, &a.old32, &r.transfer.comp)
}

// emulate starts an atomic that the device lacks.
func (m *Remote) emulate(a uct.Atomic, offset uint64, r *Request) error {
	ep, inset := m.ep, (m.skew+offset)%wordSize
	if inset > offset || offset-inset+wordSize > m.size {
		return fmt.Errorf("%s has no 32-bit atomics, and the 64-bit word around offset %d is not all shared: %w", ep.transport.Name(), offset, errors.ErrUnsupported)
	}
	ep.counters.Atomics++
	r.start(ep, kindAtomic, nil)
	r.transfer.atomic, r.transfer.key, r.transfer.offset = atomicState{Atomic: a, fetch: true, emulated: true, shift: 8 * inset}, m.key, offset-inset
	ep.main.enqueue(r)
	return nil
}

// swapAgain takes one step of an emulated atomic. The request stays first in its
// lane meanwhile, so that a later flush covers it.
func (l *lane) swapAgain(r *Request) (last bool, err error) {
	a := &r.transfer.atomic
	mask := uint64(math.MaxUint64) >> (64 - 8*a.Size)
	old := a.seen >> a.shift & mask
	if r.state == begun && a.seen == a.guess {
		a.old = old
		return true, nil
	}
	seen := a.seen
	swapped := seen&^(mask<<a.shift) | apply(a.Atomic, old)&mask<<a.shift
	err = l.link.CompareSwap64(seen, swapped, r.transfer.key, r.transfer.offset, &a.seen, &r.transfer.comp)
	if err == nil {
		a.guess = seen
	}
	return false, err
}

func apply(a uct.Atomic, old uint64) uint64 {
	switch {
	case a.Op == uct.AtomicAdd:
		return old + a.Value
	case a.Op == uct.AtomicAnd:
		return old & a.Value
	case a.Op == uct.AtomicOr:
		return old | a.Value
	case a.Op == uct.AtomicXor:
		return old ^ a.Value
	case a.Op == uct.AtomicSwap || old == a.Compare:
		return a.Value
	}
	return old
}

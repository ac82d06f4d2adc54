package ucttest

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// load returns the word of size bytes at the start of b.
func load(b []byte, size uint8) uint64 {
	var word [8]byte
	copy(word[:size], b)
	return binary.LittleEndian.Uint64(word[:])
}

// simulate is the suite's own account of what an atomic does to a word.
func simulate(a uct.Atomic, word []byte) (old uint64) {
	old = load(word, a.Size)
	results := [uct.NumAtomicOps]uint64{old + a.Value, old & a.Value, old | a.Value, old ^ a.Value, a.Value, old}
	if old == a.Compare {
		results[uct.AtomicCompareSwap] = a.Value
	}
	copy(word[:a.Size], binary.LittleEndian.AppendUint64(nil, results[a.Op]))
	return old
}

// fetched receives the result of an atomic of either size.
type fetched struct {
	narrow, guard uint32
	wide          uint64
}

func (f *fetched) value() uint64 { return f.wide | uint64(f.narrow) | uint64(f.guard)<<32 }

// postAtomic calls the method for a, which fetches unless result is nil.
func postAtomic(ep *uct.Endpoint, a uct.Atomic, key *uct.RemoteKey, offset uint64, result *fetched, comp *ucs.Completion) error {
	switch wide := a.Size == 8; {
	case result == nil && wide:
		return ep.AtomicPost64(a.Op, a.Value, key, offset)
	case result == nil:
		return ep.AtomicPost32(a.Op, uint32(a.Value), key, offset)
	case a.Op == uct.AtomicCompareSwap && wide:
		return ep.CompareSwap64(a.Compare, a.Value, key, offset, &result.wide, comp)
	case a.Op == uct.AtomicCompareSwap:
		return ep.CompareSwap32(uint32(a.Compare), uint32(a.Value), key, offset, &result.narrow, comp)
	case wide:
		return ep.AtomicFetch64(a.Op, a.Value, key, offset, &result.wide, comp)
	}
	return ep.AtomicFetch32(a.Op, uint32(a.Value), key, offset, &result.narrow, comp)
}

func (p *Pair) hasAtomic(a uct.Atomic) bool {
	return a.Size == 4 && p.attr.Atomic32.Has(a.Op) || a.Size == 8 && p.attr.Atomic64.Has(a.Op)
}

// everyAtomic returns each operation in each size, offered or not.
func everyAtomic() (all []uct.Atomic) {
	for op := range uct.NumAtomicOps {
		all = append(all, uct.Atomic{Op: op, Size: 4}, uct.Atomic{Op: op, Size: 8})
	}
	return all
}

// Operands differ in every byte, carry across bytes and out of the word, and
// land on both halves of a 64-bit word, whose neighbours must not change.
func testAtomics(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(p.remoteAccess()&uct.RemoteAtomic != 0, "atomics")
		w, at := p.Expose(kind, 4096, uct.RemoteAtomic), 0
		var checks []func()
		for _, a := range slices.DeleteFunc(everyAtomic(), func(a uct.Atomic) bool { return !p.hasAtomic(a) }) {
			for i, operand := range []uint64{0x0123_4567_89ab_cdef, 0xffff_ffff_ffff_ffff, 0x80ff_00ff_7fff_ff01, 0} {
				for _, fetch := range []bool{true, a.Op >= uct.AtomicSwap} {
					at += 16
					a, offset := a, at+i%2*int(a.Size)
					a.Value = operand >> (64 - 8*a.Size)
					// Half of the comparisons miss, by the top bit alone.
					a.Compare = load(w.Want[offset:], a.Size) ^ uint64(i/2)<<(8*a.Size-1)
					old := simulate(a, w.Want[offset:])
					if !fetch {
						p.Post(func() error { return postAtomic(p.Endpoint, a, w.Key, uint64(offset), nil, nil) })
						continue
					}
					result, seen := new(fetched), ^old
					comp := &ucs.Completion{Done: func(error) { seen = result.value() }}
					p.Post(func() error { return postAtomic(p.Endpoint, a, w.Key, uint64(offset), result, comp) })
					checks = append(checks, func() { require.Equal(p.t, old, seen, "what %+v fetched", a) })
				}
			}
		}
		p.Flush()
		for _, check := range checks {
			check()
		}
		w.Check()
	})
}

var addAtTarget = Remote(func(n *Node, id int) uint64 {
	return atomic.AddUint64(mem.Uint64(n.memories[id].Bytes()), 1) - 1
})

// Every fetch-and-add, from any endpoint or the target's CPU, sees another value.
func testContendedAtomics(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(p.attr.Atomic64.Has(uct.AtomicAdd), "atomic add")
		w := p.Expose(kind, 8, uct.RemoteAtomic)
		endpoints := []*uct.Endpoint{p.Endpoint, p.Connect(p.Peer), p.Connect(p.Peer)}
		p.Peer.Detach()
		seen := make([]uint64, s.rounds(3000))
		var comp ucs.Completion
		for i := range seen {
			if i%50 == 49 && p.attr.CPUAtomics {
				seen[i] = addAtTarget(p.Peer, w.id)
				continue
			}
			p.Post(func() error { return endpoints[i%3].AtomicFetch64(uct.AtomicAdd, 1, w.Key, 0, &seen[i], &comp) })
		}
		p.await(&comp)
		slices.Sort(seen)
		for _, got := range seen {
			require.Equal(p.t, simulate(uct.Atomic{Op: uct.AtomicAdd, Size: 8, Value: 1}, w.Want), got)
		}
		w.Check()
	})
}

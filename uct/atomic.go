package uct

import (
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
)

// An AtomicOp is what an atomic operation does to its word.
type AtomicOp uint8

// The atomic operations. Swap and CompareSwap always fetch.
const (
	AtomicAdd AtomicOp = iota
	AtomicAnd
	AtomicOr
	AtomicXor
	AtomicSwap
	AtomicCompareSwap
	NumAtomicOps
)

var atomicNames = [NumAtomicOps]string{"add", "and", "or", "xor", "swap", "cswap"}

func (op AtomicOp) String() string {
	if op >= NumAtomicOps {
		return fmt.Sprintf("op(%d)", uint8(op))
	}
	return atomicNames[op]
}

// An AtomicSet has bit 1<<op set for each AtomicOp in it.
type AtomicSet uint8

// AllAtomics holds every AtomicOp.
const AllAtomics AtomicSet = 1<<NumAtomicOps - 1

// Has reports whether op is in the set.
func (s AtomicSet) Has(op AtomicOp) bool { return s>>op&1 != 0 }

func (s AtomicSet) String() string {
	var names []string
	for op := range NumAtomicOps {
		if s.Has(op) {
			names = append(names, op.String())
		}
	}
	return strings.Join(names, ",")
}

// An Atomic describes one atomic operation of a batch.
type Atomic struct {
	Op AtomicOp
	// Size is 4 or 8 bytes.
	Size uint8
	// Value is the operand; for CompareSwap, the new value.
	Value   uint64
	Compare uint64
}

// Atomics work on a word in the target's byte order, which must be aligned to
// its size. Fetched values are in host order, and valid once comp has ended.

// AtomicPost64 applies add, and, or or xor to a remote 64-bit word.
func (ep *Endpoint) AtomicPost64(op AtomicOp, value uint64, key *RemoteKey, offset uint64) error {
	return ep.fast.AtomicPost64(op, value, key, offset)
}

func (g *general) AtomicPost64(op AtomicOp, value uint64, key *RemoteKey, offset uint64) error {
	return (*Endpoint)(g).atomicPost(Atomic{Op: op, Size: 8, Value: value}, key, offset)
}

// AtomicPost32 applies add, and, or or xor to a remote 32-bit word.
func (ep *Endpoint) AtomicPost32(op AtomicOp, value uint32, key *RemoteKey, offset uint64) error {
	if op.alwaysFetches() {
		return errAlwaysFetches
	}
	return ep.copying.Atomic32(op, value, 0, key, offset, nil, nil)
}

// AtomicFetch64 applies add, and, or, xor or swap to a remote 64-bit word, and
// stores its old value in result.
func (ep *Endpoint) AtomicFetch64(op AtomicOp, value uint64, key *RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	return ep.fast.AtomicFetch64(op, value, key, offset, result, comp)
}

func (g *general) AtomicFetch64(op AtomicOp, value uint64, key *RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	if op == AtomicCompareSwap || result == nil {
		return badFetch(op)
	}
	return g.Atomic64(op, value, 0, key, offset, result, comp)
}

// AtomicFetch32 is AtomicFetch64 for a 32-bit word.
func (ep *Endpoint) AtomicFetch32(op AtomicOp, value uint32, key *RemoteKey, offset uint64, result *uint32, comp *ucs.Completion) error {
	if op == AtomicCompareSwap || result == nil {
		return badFetch(op)
	}
	return ep.copying.Atomic32(op, value, 0, key, offset, result, comp)
}

// CompareSwap64 sets a remote 64-bit word to swap if it equals compare, and
// stores its old value in result either way.
func (ep *Endpoint) CompareSwap64(compare, swap uint64, key *RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	if result == nil {
		return errNoResult
	}
	return ep.copying.Atomic64(AtomicCompareSwap, swap, compare, key, offset, result, comp)
}

// CompareSwap32 is CompareSwap64 for a 32-bit word.
func (ep *Endpoint) CompareSwap32(compare, swap uint32, key *RemoteKey, offset uint64, result *uint32, comp *ucs.Completion) error {
	if result == nil {
		return errNoResult
	}
	return ep.copying.Atomic32(AtomicCompareSwap, swap, compare, key, offset, result, comp)
}

var (
	errFetchCompares = fmt.Errorf("%w: compare-and-swap needs two operands: call CompareSwap32 or CompareSwap64", ucs.ErrInvalid)
	errNoResult      = fmt.Errorf("%w: a fetching atomic needs a result", ucs.ErrInvalid)
	errAlwaysFetches = fmt.Errorf("%w: swap and compare-and-swap always fetch", ucs.ErrInvalid)
)

func badFetch(op AtomicOp) error {
	if op == AtomicCompareSwap {
		return errFetchCompares
	}
	return errNoResult
}

func (op AtomicOp) alwaysFetches() bool { return op == AtomicSwap || op == AtomicCompareSwap }

func (g *general) Atomic32(op AtomicOp, value, compare uint32, key *RemoteKey, offset uint64, result *uint32, comp *ucs.Completion) error {
	return atomicWord((*Endpoint)(g), Atomic{op, 4, uint64(value), uint64(compare)}, key, offset, result, comp)
}

func (g *general) Atomic64(op AtomicOp, value, compare uint64, key *RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	return atomicWord((*Endpoint)(g), Atomic{op, 8, value, compare}, key, offset, result, comp)
}

func atomicWord[W uint32 | uint64](ep *Endpoint, a Atomic, key *RemoteKey, offset uint64, result *W, comp *ucs.Completion) error {
	if result == nil {
		return ep.atomicPost(a, key, offset)
	}
	return ep.atomic(OpAtomicFetch, a, key, offset, mem.BytesOf(result), comp)
}

func (ep *Endpoint) atomicPost(a Atomic, key *RemoteKey, offset uint64) error {
	if a.Op.alwaysFetches() {
		return errAlwaysFetches
	}
	return ep.atomic(OpAtomicPost, a, key, offset, nil, nil)
}

func (ep *Endpoint) atomic(op Op, a Atomic, key *RemoteKey, offset uint64, result []byte, comp *ucs.Completion) error {
	if ep.refusal != nil {
		return ep.refused(ep.refusal)
	}
	if !ep.iface.attributes.supports(a) || !ep.canAtomic(key, offset, int(a.Size)) {
		return ep.badAtomic(op, a, key, offset)
	}
	return ep.accessed(op, offset, int(a.Size), ep.driver.Atomic(a, key, offset, result, comp))
}

func (attr *Attributes) supports(a Atomic) bool {
	return a.Size == 8 && attr.Atomic64.Has(a.Op) ||
		a.Size == 4 && attr.Atomic32.Has(a.Op) && a.Value <= math.MaxUint32
}

func (ep *Endpoint) badAtomic(op Op, a Atomic, key *RemoteKey, offset uint64) error {
	switch {
	case a.Op >= NumAtomicOps || a.Size != 4 && a.Size != 8 || a.Size == 4 && a.Value > math.MaxUint32:
		return fmt.Errorf("%w: there is no %d-byte atomic %v with the value %#x", ucs.ErrInvalid, a.Size, a.Op, a.Value)
	case !ep.iface.attributes.supports(a):
		return fmt.Errorf("%v has no %d-bit atomic %v: %w", ep.iface.domain, 8*a.Size, a.Op, errors.ErrUnsupported)
	}
	if err := ep.checkKey(op, key, RemoteAtomic, offset, int(a.Size)); err != nil {
		return err
	}
	return fmt.Errorf("%w: %v at offset %d is not aligned to %d bytes in the target's memory", ucs.ErrInvalid, op, offset, a.Size)
}

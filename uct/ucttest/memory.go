package ucttest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/uct"
)

// A Kind is where a region's memory comes from.
type Kind int

// The kinds of memory.
const (
	GoSlice   Kind = iota // registered, with guard bytes on both sides
	Allocated             // from Domain.Allocate
)

func (k Kind) String() string { return [...]string{"GoSlice", "Allocated"}[k] }

// forEachKind runs test with a new pair for each kind of memory.
func forEachKind(t *testing.T, s Subject, test func(*Pair, Kind)) {
	for _, kind := range []Kind{GoSlice, Allocated} {
		t.Run(kind.String(), func(t *testing.T) { test(NewPair(t, s), kind) })
	}
}

// pattern returns n bytes that depend only on seed.
func pattern(seed, n int) []byte {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], uint64(seed))
	b := make([]byte, n)
	_, _ = rand.NewChaCha8(key).Read(b) // documented never to fail
	return b
}

func sameBytes(t require.TestingT, want, got []byte, format string, args ...any) {
	if bytes.Equal(want, got) {
		return
	}
	i := 0
	for i < min(len(want), len(got)) && want[i] == got[i] {
		i++
	}
	require.Failf(t, fmt.Sprintf(format, args...), "want %d bytes, got %d; from byte %d want %x, got %x",
		len(want), len(got), i, want[i:min(i+16, len(want))], got[i:min(i+16, len(got))])
}

// guardSize is a multiple of the largest atomic, but not of a cache line.
const guardSize = 72

type memorySpec struct {
	Kind       Kind
	Size, Seed int
	Access     uct.Access
}

// A memory is a region that starts out holding the pattern of its seed.
type memory struct {
	*uct.Region
	spec   memorySpec
	guards [2][]byte
}

var guardPattern = pattern(-1, guardSize)

func (n *Node) newMemory(spec memorySpec) *memory {
	m := &memory{spec: spec}
	var err error
	if spec.Kind == Allocated {
		m.Region, err = n.Domain.Allocate(spec.Size, spec.Access)
		require.NoError(n.T, err)
		sameBytes(n.T, make([]byte, spec.Size), m.Bytes(), "allocated memory")
		copy(m.Bytes(), pattern(spec.Seed, spec.Size))
	} else {
		whole := slices.Concat(guardPattern, pattern(spec.Seed, spec.Size), guardPattern)
		m.guards = [2][]byte{whole[:guardSize], whole[guardSize+spec.Size:]}
		m.Region, err = n.Domain.Register(whole[guardSize:][:spec.Size], spec.Access)
		require.NoError(n.T, err)
	}
	n.memories = append(n.memories, m)
	return m
}

// contents checks the guards and returns the region's bytes.
func (m *memory) contents(t require.TestingT) []byte {
	if m.spec.Kind == GoSlice {
		sameBytes(t, guardPattern, m.guards[0], "the bytes before a region")
		sameBytes(t, guardPattern, m.guards[1], "the bytes after a region")
	}
	return m.Bytes()
}

// local returns a region for this side's buffers.
func (p *Pair) local(kind Kind, size int) *memory {
	return p.newMemory(memorySpec{Kind: kind, Size: size, Seed: len(p.memories) + 1000})
}

// A Window is a region of the peer's.
type Window struct {
	Key    *uct.RemoteKey
	Packed []byte
	// Want is what the region should hold. A test updates it as it writes.
	Want []byte

	pair *Pair
	id   int
}

type exposed struct {
	ID     int
	Packed []byte
}

var expose = Remote(func(n *Node, spec memorySpec) exposed {
	packed, err := n.newMemory(spec).PackKey()
	require.NoError(n.T, err)
	return exposed{len(n.memories) - 1, packed}
})

var readMemory = Remote(func(n *Node, id int) []byte { return n.memories[id].contents(n.T) })

var closeMemory = Remote(func(n *Node, id int) None {
	require.NoError(n.T, n.memories[id].Close())
	return None{}
})

// Expose registers size patterned bytes at the peer.
func (p *Pair) Expose(kind Kind, size int, access uct.Access) *Window {
	p.t.Helper()
	e := expose(p.Peer, memorySpec{Kind: kind, Size: size, Seed: size, Access: access})
	key, err := p.Domain.UnpackKey(e.Packed)
	require.NoError(p.t, err)
	require.Equal(p.t, size, key.Len())
	return &Window{Key: key, Packed: e.Packed, Want: pattern(size, size), pair: p, id: e.ID}
}

// Check compares the region with Want, and checks its guard bytes.
func (w *Window) Check() {
	w.pair.t.Helper()
	sameBytes(w.pair.t, w.Want, readMemory(w.pair.Peer, w.id), "the peer's region")
}

// Close closes the peer's region, and leaves Key open.
func (w *Window) Close() { closeMemory(w.pair.Peer, w.id) }

// remoteAccess returns the kinds of access that the interface has operations for.
func (p *Pair) remoteAccess() (access uct.Access) {
	if p.attr.Put != (uct.Limits{}) {
		access |= uct.RemoteWrite
	}
	if p.attr.Get != (uct.Limits{}) {
		access |= uct.RemoteRead
	}
	if p.attr.Atomic32|p.attr.Atomic64 != 0 {
		access |= uct.RemoteAtomic
	}
	return access
}

// window is Expose with every access, or a window with no key if there is none.
func (p *Pair) window(kind Kind, size int) *Window {
	p.t.Helper()
	if p.remoteAccess() == 0 {
		e := expose(p.Peer, memorySpec{Kind: kind, Size: size, Seed: size})
		return &Window{Want: pattern(size, size), pair: p, id: e.ID}
	}
	return p.Expose(kind, size, p.remoteAccess())
}

// A span is the place of one operation in a region.
type span struct{ at, n int }

func (s span) of(b []byte) []byte { return b[s.at : s.at+s.n] }
func (s span) offset() uint64     { return uint64(s.at) }

// sizes returns lengths from least to limit, crowded around the places where
// transports change method.
func (s Subject) sizes(least, limit int) []int {
	dense, doubled, largest := 300, 64<<10, 1<<20+1
	if s.Slow {
		dense, doubled, largest = 20, 8<<10, 128<<10+1
	}
	limit = min(limit, largest)
	sizes := []int{limit}
	if limit < largest {
		sizes = append(sizes, limit-1)
	}
	for n := range dense {
		sizes = append(sizes, n)
	}
	for n := 32; n <= doubled; n *= 2 {
		sizes = append(sizes, n-1, n, n+1, n+n/2-4)
	}
	sizes = slices.DeleteFunc(sizes, func(n int) bool { return n < least || n > limit })
	slices.Sort(sizes)
	return slices.Compact(sizes)
}

// layOut places sizes at all alignments, with gaps that must stay untouched.
func layOut(sizes []int) (spans []span, total int) {
	for i, n := range sizes {
		total += 1 + i%13
		spans = append(spans, span{total, n})
		total += n
	}
	return spans, total + 16
}

package soak

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"
	"math/rand/v2"

	"github.com/gouct/gouct/uct"
)

const (
	maxSlot     = 1 << 20
	noiseStarts = 1 << 20
)

// noise is the same in every process. Each payload is a piece of it.
var noise = func() []byte {
	b := make([]byte, noiseStarts+maxSlot)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}()

func mix(x uint64) uint64 { return x * 0x9e3779b97f4a7c15 >> 32 }

// payload returns n bytes that depend on key.
func payload(key uint64, n int) []byte { return noise[mix(key)%noiseStarts:][:n] }

// sizeUpTo returns a size from 1 to limit, with each magnitude as likely as the
// next and the limit itself common.
func sizeUpTo(r *rand.Rand, limit int) int {
	return min(1+r.IntN(2<<r.IntN(bits.Len(uint(limit))+1)), limit)
}

func oneIn(r *rand.Rand, n int) bool { return r.IntN(n) == 0 }

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// A stamp names a message, and so decides its payload.
type stamp uint64

const (
	stampSize = uct.AmHeaderSize
	fieldBits = 21
	fieldMask = 1<<fieldBits - 1
)

func newStamp(connection int, number uint64, length int) stamp {
	return stamp(uint64(connection)<<(2*fieldBits) | number&fieldMask<<fieldBits | uint64(length))
}

func (s stamp) connection() int { return int(s >> (2 * fieldBits)) }
func (s stamp) number() uint64  { return uint64(s >> fieldBits & fieldMask) }
func (s stamp) length() int     { return int(s & fieldMask) }
func (s stamp) bytes() []byte   { return binary.LittleEndian.AppendUint64(nil, uint64(s)) }
func (s stamp) payload() []byte { return payload(uint64(s), min(s.length(), maxSlot)) }

func (s stamp) String() string {
	return fmt.Sprintf("message %d of connection %d", s.number(), s.connection())
}

// difference describes the first byte at which got is not want, if there is one.
func difference(want, got []byte) error {
	if len(got) != len(want) {
		return fmt.Errorf("%d bytes, not %d", len(got), len(want))
	}
	if bytes.Equal(want, got) {
		return nil
	}
	i := 0
	for i < len(got)-1 && got[i] == want[i] {
		i++
	}
	end := min(i+8, len(got))
	return fmt.Errorf("at byte %d of %d: %x, not %x", i, len(got), got[i:end], want[i:end])
}

// venom fills each buffer that has been handed back. A late read of the buffer
// then delivers wrong bytes, and a late write shows.
var venom = bytes.Repeat([]byte{0xdb}, maxSlot)

func poison(b []byte) {
	for len(b) > 0 {
		b = b[copy(b, venom):]
	}
}

func stillPoisoned(b []byte) error {
	for ; len(b) > 0; b = b[min(len(b), maxSlot):] {
		n := min(len(b), maxSlot)
		if err := difference(venom[:n], b[:n]); err != nil {
			return err
		}
	}
	return nil
}

// apply does to word what an atomic does, and returns what it held.
func apply(a uct.Atomic, word []byte) (old uint64) {
	var wide [8]byte
	copy(wide[:], word[:a.Size])
	old = binary.LittleEndian.Uint64(wide[:])
	next := a.Value
	switch a.Op {
	case uct.AtomicAdd:
		next += old
	case uct.AtomicAnd:
		next &= old
	case uct.AtomicOr:
		next |= old
	case uct.AtomicXor:
		next ^= old
	case uct.AtomicCompareSwap:
		if old != a.Compare {
			next = old
		}
	}
	binary.LittleEndian.PutUint64(wide[:], next)
	copy(word[:a.Size], wide[:])
	return old
}

// randomAtomic returns an operation below limit for a word that holds the given
// bytes. Half of its compare-swaps succeed.
func randomAtomic(r *rand.Rand, limit uct.AtomicOp, word []byte) uct.Atomic {
	a := uct.Atomic{Op: uct.AtomicOp(r.IntN(int(limit))), Size: pick[uint8](r, 4, 8)}
	mask := ^uint64(0) >> (64 - 8*a.Size)
	a.Value, a.Compare = r.Uint64()&mask, binary.LittleEndian.Uint64(word)&mask^r.Uint64N(2)
	return a
}

package bench

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

// Before a checked round, every slot on both sides is filled with bytes that
// depend on the side, the round and the slot. Each side can therefore work out
// what its peer held, and so what its own slots must hold afterwards, gaps
// included. A byte that is wrong, missing, stale or misplaced shows.

// errCorrupt is what a failed check matches.
var errCorrupt = errors.New("verification failed")

// fill writes the SplitMix64 sequence of seed to b.
func fill(b []byte, seed uint64) {
	next := func() uint64 {
		seed += 0x9e3779b97f4a7c15
		z := (seed ^ seed>>30) * 0xbf58476d1ce4e5b9
		z = (z ^ z>>27) * 0x94d049bb133111eb
		return z ^ z>>31
	}
	for ; len(b) >= 8; b = b[8:] {
		binary.LittleEndian.PutUint64(b, next())
	}
	storeWord(b, next())
}

func (b *buffers) seed(owner role, i int) uint64 {
	return ((b.round*maxSlots+uint64(i))*4 + uint64(owner)) * 2
}

// presetLocal writes what owner's i'th local slot holds when it is posted.
func (b *buffers) presetLocal(dst []byte, owner role, i int) {
	fill(dst, b.seed(owner, i))
	switch test := b.params.Test; {
	case test.op == opAm:
		dst[0] = byte(i + 1)
	case test.op == opPut && test.shape == pingPong:
		pieces := b.cut(dst)
		*lastByte(pieces) = byte(i + 1)
	case test.op == opAdd && test.shape == pingPong:
		dst[0] = 1
	}
}

func lastByte(pieces [][]byte) *byte {
	last := pieces[len(pieces)-1]
	return &last[len(last)-1]
}

// presetExposed writes what owner's i'th exposed slot holds before a round.
func (b *buffers) presetExposed(dst []byte, owner role, i int) {
	fill(dst, b.seed(owner, i)+1)
	if b.params.Test.shape == pingPong && b.params.Test.op.access() != 0 {
		*b.flag(dst) = byte(i)
	}
}

// matches reports whether the i'th compare-and-swap is to find its value.
func (b *buffers) matches(i int) bool { return (b.round+uint64(i))%4 != 0 }

func (b *buffers) prepareChecked(n int) {
	size := b.params.Size()
	for i := range n {
		s := &b.slots[i]
		b.presetLocal(b.local[s.offset:][:b.pitch], b.role, i)
		b.presetExposed(b.exposed[s.offset:][:b.pitch], b.role, i)
		s.word, s.arrived = loadWord(s.local), false
		switch b.params.Test.op {
		case opAm:
			s.word &^= 0xff
		case opCompareSwap:
			b.presetExposed(b.scratch[:size], b.role.peer(), i)
			if !b.matches(i) {
				b.scratch[i%size] ^= 1
			}
			s.compare = loadWord(b.scratch[:size])
		}
	}
}

// check compares the slots of a round of n operations, which has been flushed on
// both sides, with what they must hold. It does nothing in a plain run.
func (b *buffers) check(n uint64) error {
	if !b.params.Verify {
		return nil
	}
	want, theirs := b.scratch[:b.pitch], b.scratch[b.pitch:]
	for i := range int(n) {
		at := i * b.pitch
		b.expectLocal(want, theirs, i)
		if err := b.compare("the initiator's", i, b.local[at:at+b.pitch], want); err != nil {
			return err
		}
		b.expectExposed(want, theirs, i)
		if err := b.compare("the target's", i, b.exposed[at:at+b.pitch], want); err != nil {
			return err
		}
	}
	return nil
}

func (b *buffers) expectLocal(want, theirs []byte, i int) {
	b.presetLocal(want, b.role, i)
	op := b.params.Test.op
	if op != opGet && !op.fetchesWord() || b.role == server {
		return
	}
	b.presetExposed(theirs, b.role.peer(), i)
	for _, piece := range b.cut(want) {
		theirs = theirs[copy(piece, theirs):]
	}
}

func (b *buffers) expectExposed(want, theirs []byte, i int) {
	b.presetExposed(want, b.role, i)
	// A client gets answers in a ping-pong, and acknowledgements of some messages.
	if b.role == client && b.params.Test.shape != pingPong && !b.slots[i].arrived {
		return
	}
	b.presetLocal(theirs, b.role.peer(), i)
	targets := b.cutBy(want, b.targetStride())
	want = want[:b.params.Size()]
	switch op := b.params.Test.op; {
	case op == opAdd || op == opFetchAdd:
		storeWord(want, loadWord(want)+loadWord(theirs))
	case op == opGet || op == opCompareSwap && !b.matches(i):
	default:
		for n, piece := range b.cut(theirs) {
			copy(targets[n], piece)
		}
	}
}

func (b *buffers) compare(whose string, i int, got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%w: after operation %d of round %d, byte %d of %s buffer is %#02x, not %#02x",
		errCorrupt, i+1, b.round, at, whose, got[at], want[at])
}

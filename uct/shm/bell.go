//go:build linux

package shm

import (
	"encoding/binary"
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
)

// A bell is how peers tell an interface which of its parked channels have work,
// so that it polls one word for them all. It has a bit for each channel's slot,
// a summary with a bit for each group of slots, and an eventfd for when the
// interface sleeps. Peers only ever set bits, so one that dies or stops half way
// holds up no other.
type bell struct {
	memory  *mem.Block
	page    []byte
	eventfd int
}

func newBell(memory *mem.Block, eventfd int) bell { return bell{memory, memory.Bytes(), eventfd} }

const (
	groupWords  = 8
	groupSlots  = groupWords * 64
	maxChannels = 64 * groupSlots

	asleepOffset  = 0
	canaryOffset  = wordSize // see crossMemory
	summaryOffset = lineSize
	slotsOffset   = 2 * lineSize
	bellSize      = slotsOffset + maxChannels/8
)

func (b *bell) asleep() *uint64        { return mem.Uint64(b.page[asleepOffset:]) }
func (b *bell) summary() *uint64       { return mem.Uint64(b.page[summaryOffset:]) }
func (b *bell) slots(word int) *uint64 { return mem.Uint64(b.page[slotsOffset+word*wordSize:]) }

var eventfdIncrement = binary.NativeEndian.AppendUint64(nil, 1)

func (b *bell) ring(slot int) {
	atomic.OrUint64(b.slots(slot/64), 1<<(slot%64))
	atomic.OrUint64(b.summary(), 1<<(slot/groupSlots))
	if atomic.LoadUint64(b.asleep()) != 0 {
		_, _ = unix.Write(b.eventfd, eventfdIncrement) // if it is full, it is readable
	}
}

// answer clears the bell, and calls rung with each slot that was set.
func (b *bell) answer(rung func(slot int)) {
	for groups := atomic.SwapUint64(b.summary(), 0); groups != 0; groups &= groups - 1 {
		first := bits.TrailingZeros64(groups) * groupWords
		for word := first; word < first+groupWords; word++ {
			if atomic.LoadUint64(b.slots(word)) == 0 {
				continue
			}
			for set := atomic.SwapUint64(b.slots(word), 0); set != 0; set &= set - 1 {
				rung(word*64 + bits.TrailingZeros64(set))
			}
		}
	}
}

// arm makes the next ring reach the eventfd, and returns false if one has come
// already.
func (b *bell) arm() bool {
	var count [wordSize]byte
	_, _ = unix.Read(b.eventfd, count[:]) // fails if it is clear already
	atomics.StoreFenced(b.asleep(), 1)
	return atomic.LoadUint64(b.summary()) == 0
}

func (b *bell) disarm() { storeRelease(b.asleep(), 0) }

func (b *bell) close() {
	if b.memory != nil {
		unmap(b.memory)
		closeFDs(b.eventfd)
	}
	*b = bell{}
}

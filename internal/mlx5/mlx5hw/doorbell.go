package mlx5hw

import (
	"github.com/gouct/gouct/internal/mem"
)

// A Register is a send doorbell. It belongs to one goroutine at a time.
type Register struct {
	address   uint64 // of the half to write next
	flip      uint64
	maxBlocks uint64 // the most that BlueFlame takes
	keep      []byte
}

// RegisterOffset is where a UAR page's first send doorbell is.
const RegisterOffset = 0x800

// NewRegister returns the doorbell at the start of register, which has two
// BlueFlame halves of the given size, or with size zero takes plain doorbells
// only. It must be aligned to twice that size.
func NewRegister(register []byte, blueFlameSize int) *Register {
	register = register[:max(2*blueFlameSize, 8)]
	return &Register{mem.Addr(register), uint64(blueFlameSize), uint64(blueFlameSize / BlockSize), register}
}

// plainDoorbell is more blocks than any register takes.
const plainDoorbell = 1 << 16

// ring publishes q.head in the doorbell record and writes the register: the
// given blocks from first if they fit, and otherwise first's first 8 bytes.
//
// It is one assembly function, like Post, because write-combining buffers belong to a CPU,
// and the runtime, which never preempts assembly, could otherwise move the
// goroutine in the middle of the write.
//
//go:noescape
func ring(q *SendQueue, first *Block, blocks uint64)

// writeRegister writes to the device after all earlier stores, and flushes.
//
//go:noescape
func writeRegister(register *uint64, value uint64)

// storeWords copies n words, at least one, to write-combining memory in
// ascending order, and flushes.
//
//go:noescape
func storeWords(dst *uint64, src *byte, n uint64)

// WriteDeviceMemory writes head and payload, joined and padded to whole words,
// to the start of the device's own memory, which takes only aligned stores.
func WriteDeviceMemory(dst, head, payload []byte) {
	var word [8]byte
	filled := 0
	for _, part := range [2][]byte{head, payload} {
		for len(part) > 0 {
			if whole := len(part) &^ 7; filled == 0 && whole > 0 {
				storeWords(mem.Uint64(dst[:whole]), &part[0], uint64(whole/8))
				dst, part = dst[whole:], part[whole:]
				continue
			}
			n := copy(word[filled:], part)
			filled, part = filled+n, part[n:]
			if filled == len(word) {
				storeWords(mem.Uint64(dst), &word[0], 1)
				dst, filled = dst[len(word):], 0
				clear(word[:])
			}
		}
	}
	if filled > 0 {
		storeWords(mem.Uint64(dst), &word[0], 1)
	}
}

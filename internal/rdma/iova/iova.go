// Package iova chooses the I/O virtual address of a registration: the address by
// which a device, and so a peer, names its first byte.
//
// A device's own 32-bit keys are handed out nearly in order, and are reused. So
// the address is what makes a remote key hard to guess, and what keeps the holder
// of a closed key out of the next registration that gets the same number.
package iova

import (
	"crypto/rand"
	"encoding/binary"
)

// keptBits are the low bits that an address shares with its memory. Linux demands
// those of a page, and maps huge pages as such only if theirs agree too.
const keptBits = 21

// Random returns an address for size bytes of memory at addr, with 42 random bits.
// The range stays below 2^63, so that no sum in a driver overflows.
func Random(addr, size uint64) uint64 {
	const limit, kept = 1 << 63, 1<<keptBits - 1
	for {
		var b [8]byte
		_, _ = rand.Read(b[:]) // documented never to fail
		start := binary.LittleEndian.Uint64(b[:])%limit&^kept | addr&kept
		if size <= limit-start {
			return start
		}
	}
}

package main

import "encoding/binary"

const blockSize = 16 << 10

// lookupCall takes a JSON list of block IDs, and returns a directory.
const lookupCall = 1

// A directory says where blocks are now. They may be evicted at any time after.
type directory struct {
	// Slabs are the descriptors of the memories that hold them.
	Slabs  [][]byte
	Places []place
}

// A place is where one block is.
type place struct{ Slab, Offset int }

// compute stands in for the model that produces a block.
func compute(block []byte, id uint64) {
	for at := 0; at < len(block); at += 8 {
		binary.LittleEndian.PutUint64(block[at:], id<<20|uint64(at))
	}
}

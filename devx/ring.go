package devx

import (
	"encoding/binary"
	"math/bits"

	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
)

// Ring is a queue in memory that the device reads or writes.
type Ring struct {
	// Buf holds Entries entries, a power of two, of Stride bytes each.
	Buf     []byte
	Entries int
	Stride  int
	// Record is the queue's big-endian doorbell record: 4 bytes for a work
	// queue, and for a CQ 8, the consumer index and then the arming word.
	Record []byte
	// Start is the device's counter for the first entry, and what the record
	// holds at first. A card starts at 0; a model may start near the wrap.
	Start uint32
}

func newRing(buf []byte, entries, stride int, record []byte, start uint32) Ring {
	r := Ring{Buf: buf[: entries*stride : entries*stride], Entries: entries, Stride: stride, Record: record, Start: start}
	r.rewind()
	return r
}

// rewind sets the record of a ring, if there is one, to that of an empty queue.
func (r *Ring) rewind() {
	if r.Entries > 0 {
		binary.BigEndian.PutUint32(r.Record, r.Start)
	}
}

// ringEntries rounds a queue's requested length up to a power of two.
func ringEntries(what string, n, limit int) (int, error) {
	if n < 1 || n > limit {
		return 0, invalid("%d %s; this device takes 1 to %d", n, what, limit)
	}
	return mlx5mem.CeilPow2(n), nil
}

// recvStride returns the size of a receive WQE with so many buffers, after a
// header. 0 buffers means 1.
func (c *Caps) recvStride(header, buffers int) (int, error) {
	const dataSegment = 16
	if most := (c.MaxRecvWQE - header) / dataSegment; buffers < 0 || buffers > most {
		return 0, invalid("%d buffers in one receive; this device takes up to %d", buffers, most)
	}
	return mlx5mem.RecvStride(header, buffers), nil
}

// log2 rounds down, and gives 0 for 0.
func log2(n int) uint32 { return uint32(bits.Len(uint(n)|1) - 1) }

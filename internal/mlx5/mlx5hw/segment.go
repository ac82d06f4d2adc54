package mlx5hw

import (
	"encoding/binary"
	"math/bits"
	"unsafe"
)

// The sizes in which WQEs are measured.
const (
	SegmentSize = 16
	BlockSize   = 64
	// MaxSegments is the most that the 6-bit size of a WQE can count.
	MaxSegments = 63
	// InlineHeaderSize is the length word in front of inline data.
	InlineHeaderSize = 4
)

const (
	segmentsPerBlock = BlockSize / SegmentSize
	inlineFlag       = 1 << 31
	// endKey, with length zero, ends a scatter list that is shorter than its slot.
	endKey = 0x100
)

// A Segment is 16 bytes of a WQE, as two words in the host's little-endian order.
type Segment [2]uint64

// A Block is the unit of a send queue.
type Block [segmentsPerBlock]Segment

// Data is a piece of registered memory.
type Data struct {
	Addr   uint64
	Length uint32
	Key    uint32
}

// SetRemote makes s a remote address segment.
func (s *Segment) SetRemote(addr uint64, key uint32) {
	s[0] = bits.ReverseBytes64(addr)
	s[1] = uint64(bits.ReverseBytes32(key))
}

// SetSwappedRemote is SetRemote for a key whose bytes are reversed already.
func (s *Segment) SetSwappedRemote(addr uint64, swappedKey uint32) {
	s[0], s[1] = bits.ReverseBytes64(addr), uint64(swappedKey)
}

// SetData makes s a data pointer segment. length must not be zero, which the
// device reads as 2 GiB.
func (s *Segment) SetData(addr uint64, length, key uint32) {
	halves := (*[2]uint32)(unsafe.Pointer(s))
	halves[0], halves[1] = bits.ReverseBytes32(length), bits.ReverseBytes32(key)
	s[1] = bits.ReverseBytes64(addr)
}

// SetSwappedData is SetData for a key whose bytes are reversed already.
func (s *Segment) SetSwappedData(addr uint64, length, swappedKey uint32) {
	halves := (*[2]uint32)(unsafe.Pointer(s))
	halves[0], halves[1] = bits.ReverseBytes32(length), swappedKey
	s[1] = bits.ReverseBytes64(addr)
}

// SetOperands makes s two 64-bit atomic operands.
func (s *Segment) SetOperands(first, second uint64) {
	s[0] = bits.ReverseBytes64(first)
	s[1] = bits.ReverseBytes64(second)
}

// SetInline starts an inline segment of length bytes, the first four of which
// are lead, little-endian.
func (s *Segment) SetInline(length int, lead uint32) {
	halves := (*[2]uint32)(unsafe.Pointer(s))
	halves[0], halves[1] = bits.ReverseBytes32(uint32(length)|inlineFlag), lead
}

// SetInlineLength is SetInline for bytes that are all copied in afterwards.
func (s *Segment) SetInlineLength(length int) {
	s[0] = uint64(bits.ReverseBytes32(uint32(length) | inlineFlag))
}

func (s *Segment) data() Data {
	first := bits.ReverseBytes64(s[0])
	return Data{Addr: bits.ReverseBytes64(s[1]), Length: uint32(first >> 32), Key: uint32(first)}
}

func (s *Segment) bytes() *[SegmentSize]byte { return (*[SegmentSize]byte)(unsafe.Pointer(s)) }

// link is where a shared queue's slot names the next, big-endian.
func (s *Segment) link() *uint16 { return (*uint16)(unsafe.Add(unsafe.Pointer(s), 2)) }

func (s *Segment) setBytes(b []byte) {
	s[0], s[1] = binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint64(b[8:])
}

// Fill copies data to an offset from the block's start, where there must be room. It
// calls nothing, so that its caller spills no registers.
func (b *Block) Fill(offset int, data []byte) {
	dst, src, n := unsafe.Add(unsafe.Pointer(b), offset), unsafe.Pointer(unsafe.SliceData(data)), len(data)
	if n >= 8 {
		for ; n > 8; n -= 8 {
			*(*[8]byte)(unsafe.Add(dst, n-8)) = *(*[8]byte)(unsafe.Add(src, n-8))
		}
		*(*[8]byte)(dst) = *(*[8]byte)(src)
		return
	}
	for i, c := range data {
		*(*byte)(unsafe.Add(dst, i)) = c
	}
}

// At returns the byte at an offset from the block's start, unchecked.
func (b *Block) At(offset int) *byte { return (*byte)(unsafe.Add(unsafe.Pointer(b), offset)) }

// segmentsOf views queue memory as segments.
func segmentsOf(buf []byte) []Segment {
	return unsafe.Slice((*Segment)(unsafe.Pointer(unsafe.SliceData(buf))), len(buf)/SegmentSize)
}

// blockAt returns block i of buf, unchecked.
func blockAt(buf []byte, i uint64) *Block {
	return (*Block)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(buf)), i*BlockSize))
}

// segmentAt returns the segment at a byte offset of buf, unchecked.
func segmentAt(buf []byte, offset uint64) *Segment {
	return (*Segment)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(buf)), offset))
}

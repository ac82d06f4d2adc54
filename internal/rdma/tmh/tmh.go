// Package tmh is the headers that a tag matching device parses at the start of a
// message: verbs' ibv_tmh and ibv_rvh, big-endian.
package tmh

import "encoding/binary"

// An Op is the first byte of every message to a tag matching queue.
type Op uint8

// The kinds of message. One of NoTag has no further header.
const (
	NoTag Op = iota
	Rendezvous
	Fin
	Eager
)

// The sizes of the headers.
const (
	HeaderSize = 16
	SourceSize = 16
	// MaxRendezvous limits a rendezvous message: both headers and the user's.
	MaxRendezvous = 64
)

// A Header is op:1 reserved:3 context:4 tag:8.
type Header struct {
	Op      Op
	Context uint32
	Tag     uint64
}

// Append appends the header to b.
func (h Header) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, uint64(h.Op)<<56|uint64(h.Context)), h.Tag)
}

// ParseHeader reads the header at the start of b, which must hold one.
func ParseHeader(b []byte) Header {
	return Header{Op(b[0]), binary.BigEndian.Uint32(b[4:]), binary.BigEndian.Uint64(b[8:])}
}

// A Source follows the Header of a rendezvous, and tells the receiver what to
// read: address:8 key:4 length:4.
type Source struct {
	Addr        uint64
	Key, Length uint32
}

// Append appends the source to b.
func (s Source) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, s.Addr), uint64(s.Key)<<32|uint64(s.Length))
}

// ParseSource reads the source at the start of b, which must hold one.
func ParseSource(b []byte) Source {
	return Source{binary.BigEndian.Uint64(b), binary.BigEndian.Uint32(b[8:]), binary.BigEndian.Uint32(b[12:])}
}

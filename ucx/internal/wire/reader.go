// Package wire encodes and decodes what UCX processes send each other. UCX has
// no specification, so each format names the source file that defines it, under
// UCX's src folder. Integers are little-endian and unpadded unless a comment says
// otherwise.
package wire

import (
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/ucs"
)

var le = binary.LittleEndian

// A Reader takes fields from the front of a peer's bytes. Past the end it yields
// zeros, so a parser checks Short once, after its last field.
type Reader struct {
	Rest  []byte
	Short bool
}

// Bytes returns the next n bytes, without copying them, or nil.
func (r *Reader) Bytes(n int) []byte {
	if n < 0 || n > len(r.Rest) {
		r.Rest, r.Short = nil, true
		return nil
	}
	b := r.Rest[:n:n]
	r.Rest = r.Rest[n:]
	return b
}

// Tail removes the last n bytes, and returns a Reader of them.
func (r *Reader) Tail(n int) Reader {
	front := r.Bytes(len(r.Rest) - n)
	tail := Reader{Rest: r.Rest, Short: r.Short}
	r.Rest = front
	return tail
}

var zeros [8]byte

func (r *Reader) word(n int) []byte {
	if b := r.Bytes(n); b != nil {
		return b
	}
	return zeros[:n]
}

func (r *Reader) Uint8() uint8   { return r.word(1)[0] }
func (r *Reader) Uint16() uint16 { return le.Uint16(r.word(2)) }
func (r *Reader) Uint32() uint32 { return le.Uint32(r.word(4)) }
func (r *Reader) Uint64() uint64 { return le.Uint64(r.word(8)) }

// Malformed returns an error that matches ucs.ErrProtocol.
func Malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ucs.ErrProtocol, fmt.Sprintf(format, args...))
}

func flagIf(set bool, flag uint8) uint8 {
	if set {
		return flag
	}
	return 0
}

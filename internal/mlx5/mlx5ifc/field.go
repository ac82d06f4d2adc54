// Package mlx5ifc holds the layouts of mlx5 firmware commands, as typed views
// of byte slices:
//
//	in := make(mlx5ifc.CreateQPIn, mlx5ifc.CreateQPInSize)
//	in.QPC().PrimaryAddressPath().RLID().Set(7)
//
// Names are those of Linux's mlx5_ifc.h. Each NAME.layout file lists what some
// package uses, and command gen turns it into NAME_gen.go with the offsets in
// the BTF of mlx5_core and mlx5_ib.
package mlx5ifc

import (
	"encoding/binary"
	"fmt"
)

// Field is up to 32 bits within one big-endian word. Offsets count from the
// most significant bit of the first byte.
type Field struct {
	b           []byte
	offset, len uint
}

func (f Field) locate() (word []byte, shift uint, mask uint32) {
	return f.b[f.offset/32*4:], 32 - f.offset%32 - f.len, 1<<f.len - 1
}

// Get returns the field's value.
func (f Field) Get() uint32 {
	word, shift, mask := f.locate()
	return binary.BigEndian.Uint32(word) >> shift & mask
}

// Set stores v. It panics if v does not fit: a truncated size or number would
// name something else, so callers check their input first.
func (f Field) Set(v uint32) {
	word, shift, mask := f.locate()
	if v > mask {
		panic(fmt.Sprintf("mlx5ifc: %#x does not fit the %d-bit field at bit %#x", v, f.len, f.offset))
	}
	binary.BigEndian.PutUint32(word, binary.BigEndian.Uint32(word)&^(mask<<shift)|v<<shift)
}

// Flag is a single bit.
type Flag struct {
	b      []byte
	offset uint
}

// Get reports whether the bit is set.
func (f Flag) Get() bool { return f.b[f.offset/8]&(0x80>>(f.offset%8)) != 0 }

// Set sets or clears the bit.
func (f Flag) Set(on bool) {
	f.b[f.offset/8] &^= 0x80 >> (f.offset % 8)
	if on {
		f.b[f.offset/8] |= 0x80 >> (f.offset % 8)
	}
}

// Field64 is two whole words.
type Field64 struct {
	b      []byte
	offset uint
}

// Get returns the field's value.
func (f Field64) Get() uint64 { return binary.BigEndian.Uint64(f.b[f.offset/8:]) }

// Set stores v.
func (f Field64) Set(v uint64) { binary.BigEndian.PutUint64(f.b[f.offset/8:], v) }

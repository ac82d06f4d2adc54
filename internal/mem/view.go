// Package mem is where gouct looks at memory as hardware does: by address,
// outside the Go heap, or shared with a device or another process.
package mem

import (
	"math"
	"unsafe"
)

// Addr returns the address of b's first byte. It stays valid only if b is
// pinned or mapped: stacks move.
func Addr(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

// At returns the n bytes at an address that the caller knows to be pinned or
// mapped.
func At(addr uint64, n int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), n)
}

// Within is b[offset:][:n] without the checks, for mapped memory.
//
//go:nocheckptr
func Within(b []byte, offset uint64, n int) []byte {
	return (*[math.MaxInt >> 17]byte)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(b)), offset))[:n:n]
}

// Uint32 views the first four bytes of b as a word, for atomic access. The
// caller aligns b.
func Uint32(b []byte) *uint32 { return (*uint32)(unsafe.Pointer((*[4]byte)(b))) }

// Uint64 views the first eight bytes of b as a word, for atomic access. The
// caller aligns b.
func Uint64(b []byte) *uint64 { return (*uint64)(unsafe.Pointer((*[8]byte)(b))) }

// BytesOf views a word as its bytes, in host order.
func BytesOf[W uint32 | uint64](word *W) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(word)), unsafe.Sizeof(*word))
}

// Package abi has the structures that Linux's RDMA interfaces exchange with
// user space, from include/uapi/rdma. Fields keep their C names, or give them
// in a btf tag; test/verbs checks every offset and size against a running
// kernel.
package abi

import "unsafe"

// Bytes views a structure, which must hold no pointers, as its bytes.
func Bytes[T any](v *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v))
}

// View views the start of b, which the caller aligns, as a structure that
// holds no pointers. It panics if b is too short.
func View[T any](b []byte) *T {
	var v *T
	return (*T)(unsafe.Pointer(unsafe.SliceData(b[:unsafe.Sizeof(*v):len(b)])))
}

// Size returns the size of a structure in bytes.
func Size[T any]() int {
	var v *T
	return int(unsafe.Sizeof(*v))
}

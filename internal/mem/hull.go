package mem

import "unsafe"

// Hull is At for a range that holds several buffers, from the start of the lowest to the end of
// the highest. What lies between them need not be mapped or belong to the caller, so the result
// serves only to register them all at once, and keeps only the lowest alive.
//
//go:nocheckptr
func Hull(start, end uint64) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&start)), end-start)
}

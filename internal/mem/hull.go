package mem

import "unsafe"

// Hull returns the least range that holds both a and b, either of which may be empty. What
// lies between them need not be mapped or belong to the caller, so the result serves only
// to register both at once, and keeps only the lower of them alive.
//
//go:nocheckptr
func Hull(a, b []byte) []byte {
	if len(a) == 0 || len(b) != 0 && Addr(b) < Addr(a) {
		a, b = b, a
	}
	if len(b) == 0 {
		return a
	}
	return unsafe.Slice(unsafe.SliceData(a), max(uint64(len(a)), Addr(b)-Addr(a)+uint64(len(b))))
}

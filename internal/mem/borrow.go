//go:build !go1.27

package mem

import "unsafe"

// The compiler moves whatever enters an interface call to the heap. These
// functions hide an argument from that analysis, so that a caller's stack
// buffer or closure stays on its stack. The result may be passed down the
// stack, but never stored in the heap, sent to another goroutine or used after
// the call that lent it returns.
//
// They are exempt from pointer checks, whose calls could move the stack while
// the address is only an integer.
//
// How they do it depends on the compiler, so the build constraint names the
// newest release that they were checked on. Before raising it, run this
// package's tests and the conformance suite on the new release.

type sliceWords struct {
	data     uintptr
	len, cap int
}

// Borrow returns s, hidden from escape analysis.
//
//go:nocheckptr
func Borrow[E any](s []E) []E {
	return *(*[]E)(unsafe.Pointer(&sliceWords{uintptr(unsafe.Pointer(unsafe.SliceData(s))), len(s), len(s)}))
}

// BorrowBytes is Borrow for bytes, in registers and within the inliner's budget. Escape
// analysis loses the address where it becomes a uint64.
//
//go:nocheckptr
func BorrowBytes(b []byte) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(uintptr(unsafe.Pointer(nil))+uintptr(uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))))), len(b))
}

// BorrowFunc returns f, hidden from escape analysis.
//
//go:nocheckptr
func BorrowFunc(f func([]byte) int) (lent func([]byte) int) {
	*(*uintptr)(unsafe.Pointer(&lent)) = *(*uintptr)(unsafe.Pointer(&f))
	return
}

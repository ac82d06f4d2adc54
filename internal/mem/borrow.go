package mem

import "unsafe"

// The compiler moves whatever enters an interface call to the heap. These
// functions hide an argument from that analysis, so that a caller's stack
// buffer or closure stays on its stack. The result may be passed down the
// stack, but never stored in the heap, sent to another goroutine or used after
// the call that lent it returns.

type sliceWords [3]uintptr

// Borrow returns s, hidden from escape analysis.
func Borrow[E any](s []E) (lent []E) {
	*(*sliceWords)(unsafe.Pointer(&lent)) = *(*sliceWords)(unsafe.Pointer(&s))
	return
}

// BorrowBytes is Borrow for bytes. Not being generic, it is cheap enough to
// leave its callers within the inliner's budget.
func BorrowBytes(b []byte) (lent []byte) {
	*(*sliceWords)(unsafe.Pointer(&lent)) = *(*sliceWords)(unsafe.Pointer(&b))
	return
}

// BorrowFunc returns f, hidden from escape analysis.
func BorrowFunc(f func([]byte) int) (lent func([]byte) int) {
	*(*uintptr)(unsafe.Pointer(&lent)) = *(*uintptr)(unsafe.Pointer(&f))
	return
}

//go:build go1.27

package mem

// On a Go release that borrow.go has not been checked on, nothing is hidden. A
// caller's stack buffers then move to the heap, which is slower but safe.

// Borrow returns s.
func Borrow[E any](s []E) []E { return s }

// BorrowBytes returns b.
func BorrowBytes(b []byte) []byte { return b }

// BorrowFunc returns f.
func BorrowFunc(f func([]byte) int) func([]byte) int { return f }

package mem

import "runtime"

// IsGo reports whether b, which is not empty, is memory of Go's own rather than a mapping.
// The runtime's only way to tell is that it refuses to attach a cleanup to any other.
func IsGo(b []byte) (is bool) {
	defer func() { _ = recover() }()
	runtime.AddCleanup(&b[0], func(struct{}) {}, struct{}{}).Stop()
	return true
}

package mem

import "unsafe"

// MinString is the length from which Copy uses a string move, where there is one. By
// then that has paid for its start.
const MinString = 4 << 10

// MaxShort is the most that CopyShort copies.
const MaxShort = 128

// CopyShort is copy for buffers that do not overlap. It makes no call, so its caller
// spills no register.
func CopyShort(dst *[MaxShort]byte, src []byte) {
	to, from, n, at := unsafe.Pointer(dst), unsafe.Pointer(unsafe.SliceData(src)), uint(len(src)), uint(0)
	for n = min(n, MaxShort); at+16 <= n; at += 16 {
		*(*[16]byte)(unsafe.Add(to, at)) = *(*[16]byte)(unsafe.Add(from, at))
	}
	if n&8 != 0 {
		*(*[8]byte)(unsafe.Add(to, at)) = *(*[8]byte)(unsafe.Add(from, at))
		at += 8
	}
	for ; at < n; at++ {
		*(*byte)(unsafe.Add(to, at)) = *(*byte)(unsafe.Add(from, at))
	}
}

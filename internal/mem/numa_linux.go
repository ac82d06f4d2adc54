package mem

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// NodeOf returns the NUMA node of b's first page, if the kernel tells it.
func NodeOf(b []byte) (node int, known bool) {
	const nodeOfAddress = 1 | 2 // MPOL_F_NODE | MPOL_F_ADDR
	var answer int32
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&answer)), 0, 0, uintptr(unsafe.Pointer(unsafe.SliceData(b))), nodeOfAddress, 0)
	return int(answer), errno == 0
}

package mem

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// writable has the kernel atomically add zero to the word that holds *p. That changes
// nothing even while others write to the word, and fails where a store would fault.
func writable(p *byte) bool {
	const (
		futexWakeOpPrivate = 5 | 128
		addZero            = 1 << 28 // FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)
	)
	var unused uint32
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&unused)), futexWakeOpPrivate, 0, 0, uintptr(wordOf(p)), addZero)
	return errno != unix.EFAULT
}

//go:nocheckptr
func wordOf(p *byte) unsafe.Pointer { return unsafe.Pointer(uintptr(unsafe.Pointer(p)) &^ 3) }

package wait

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func yieldThread() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// napThread sleeps for as short a time as the kernel will, without telling Go's scheduler.
func napThread() {
	shortest := unix.Timespec{Nsec: 1}
	unix.RawSyscallNoError(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&shortest)), 0, 0)
}

package mlx5sim

import (
	"os"

	"golang.org/x/sys/unix"
)

// populate faults in n bytes of this process, and reports whether they are all
// mapped with the permission. It never raises a signal.
func populate(addr, n uint64, write bool) bool {
	advice := unix.MADV_POPULATE_READ
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	within := addr % uint64(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(addr-within), uintptr(n+within), uintptr(advice))
	return errno == 0
}

// canPopulate reports whether populate works. It fails for all memory before
// Linux 5.14, and succeeds for all under an emulator that ignores advice.
func canPopulate() bool { return populate(0, 0, false) && !populate(0, 1, false) }

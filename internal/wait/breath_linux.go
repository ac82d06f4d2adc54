package wait

import (
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Go looks for ready sockets when a goroutine parks and no other can run. Waiting for a
// descriptor that has just been made ready brings that about, and never puts the thread to sleep.

// readyFile is that descriptor, or nil if the process had none to spare.
var readyFile = sync.OnceValue(func() syscall.RawConn {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil
	}
	raw, _ := os.NewFile(uintptr(fd), "gouct wait").SyscallConn() // fails only for a nil file
	return raw
})

var (
	one    = [8]byte{1}
	raised bool // the descriptor's read lock guards it
)

// breathe lets goroutines run whose sockets are ready, and reports whether it could.
func breathe() bool { return readyFile() != nil && readyFile().Read(raiseAndWait) == nil }

func raiseAndWait(fd uintptr) (done bool) {
	if raised {
		raised = false
		return true
	}
	_, err := unix.Write(int(fd), one[:]) // the count cannot overflow in any process's life
	raised = err == nil
	return !raised
}

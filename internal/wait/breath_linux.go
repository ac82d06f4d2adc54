package wait

import (
	"encoding/binary"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Go looks for ready sockets when a goroutine parks and no other can run. Waiting for a
// descriptor that has just been made ready brings that about, and never puts the thread to sleep.

// beacon is that descriptor. It is closed once it has gone unused for maxPause.
var beacon struct {
	sync.Mutex
	file   *os.File // or nil
	raw    syscall.RawConn
	closer *time.Timer
	raised bool
}

// breathe lets goroutines run whose sockets are ready, and reports whether it could.
func breathe() bool {
	beacon.Lock()
	defer beacon.Unlock()
	if beacon.file == nil {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if err != nil {
			return false
		}
		beacon.file, beacon.closer = os.NewFile(uintptr(fd), "gouct beacon"), time.AfterFunc(maxPause, closeBeacon)
		beacon.raw, _ = beacon.file.SyscallConn() // fails only for a nil file
	}
	beacon.closer.Reset(maxPause)
	beacon.raised = false
	return beacon.raw.Read(raiseBeacon) == nil && beacon.raised
}

var one = binary.NativeEndian.AppendUint64(nil, 1)

// raiseBeacon is called before the wait, and again after it.
func raiseBeacon(fd uintptr) (done bool) {
	if beacon.raised {
		return true
	}
	_, err := unix.Write(int(fd), one)
	beacon.raised = err == nil
	return !beacon.raised
}

func closeBeacon() {
	beacon.Lock()
	defer beacon.Unlock()
	if beacon.file != nil {
		_ = beacon.file.Close() // it holds no data
		beacon.file = nil
	}
}

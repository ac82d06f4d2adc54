package fabric

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
)

func memoryCapacity() uint64 { return mem.Capacity() }

// lockableMemory returns how many bytes the kernel lets this process register.
func lockableMemory() uint64 {
	var sets [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return math.MaxUint64
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return 0
	}
	return limit.Cur
}

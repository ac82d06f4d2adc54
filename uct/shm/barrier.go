//go:build linux

package shm

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A sender stores a frame and then loads the receiver's parked flag, while a
// receiver stores that flag and then looks for a frame. One must see the other,
// which takes a full barrier on both sides, and that would halve the message
// rate. So a sender in a long run drops its barrier and says so, and a receiver
// that parks then imposes one on it with membarrier(2).

// Commands of membarrier(2).
const (
	membarrierQuery                   = 0
	membarrierGlobalExpedited         = 1 << 1
	membarrierRegisterGlobalExpedited = 1 << 2
)

func membarrier(command uintptr) (result uintptr, ok bool) {
	result, _, errno := unix.Syscall(unix.SYS_MEMBARRIER, command, 0, 0)
	return result, errno == 0
}

// canImposeBarrier reports whether imposeBarrier works.
var canImposeBarrier = sync.OnceValue(func() bool {
	commands, ok := membarrier(membarrierQuery)
	return ok && commands&membarrierGlobalExpedited != 0
})

// imposeBarrier runs a full barrier in every process that takesBarriers.
func imposeBarrier() bool {
	_, ok := membarrier(membarrierGlobalExpedited)
	return ok
}

var (
	registering sync.Once
	registered  atomic.Bool
)

// takesBarriers reports whether imposeBarrier reaches this process. The first call
// starts arranging that, which takes the kernel some milliseconds.
func takesBarriers() bool {
	registering.Do(func() {
		go func() {
			_, ok := membarrier(membarrierRegisterGlobalExpedited)
			registered.Store(ok)
		}()
	})
	return registered.Load()
}

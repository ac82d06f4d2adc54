//go:build linux

package shm

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A sender stores a frame and then loads the receiver's parked word, while a receiver
// stores that word and then looks for a frame. One of them sees the other only if
// both pass a full barrier in between. A barrier after each frame makes the sender
// wait for its cache line, so a sender in a long run leaves it out, and says so. A
// receiver that then wants to park has the kernel force a barrier on the sender.

// The commands of membarrier(2).
const (
	membarrierQuery                   = 0
	membarrierGlobalExpedited         = 1 << 1
	membarrierRegisterGlobalExpedited = 1 << 2
)

func membarrier(command uintptr) bool {
	_, _, errno := unix.Syscall(unix.SYS_MEMBARRIER, command, 0, 0)
	return errno == 0
}

// forceBarriers runs a barrier on each processor that is running a process which has
// enrolled, and reports whether it did.
func forceBarriers() bool { return membarrier(membarrierGlobalExpedited) }

var canForceBarriers = sync.OnceValue(func() bool {
	commands, _, errno := unix.Syscall(unix.SYS_MEMBARRIER, membarrierQuery, 0, 0)
	return errno == 0 && commands&membarrierGlobalExpedited != 0
})

// enrolled says that others can force barriers on this process.
// Until then, and where the call is forbidden, each frame has its own.
var enrolled atomic.Bool

// enrollInBarriers does not wait, since the kernel takes some milliseconds.
var enrollInBarriers = sync.OnceFunc(func() {
	go func() { enrolled.Store(membarrier(membarrierRegisterGlobalExpedited)) }()
})

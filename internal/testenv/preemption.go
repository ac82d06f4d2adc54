package testenv

import (
	"runtime"
	"sync/atomic"
)

// AwaitPreemption computes until Go has preempted a goroutine. It makes no system call and
// sets no timer, either of which would wake the thread that does that.
func AwaitPreemption() {
	procs := int32(runtime.GOMAXPROCS(0))
	var started atomic.Int32
	compute := func() {
		started.Add(1)
		for started.Load() <= procs {
		}
	}
	for range procs {
		go compute()
	}
	compute()
}

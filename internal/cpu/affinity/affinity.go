// Package affinity keeps a process on some of the machine's CPUs.
package affinity

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// Pin moves every thread of the process to cpus, and sizes Go's scheduler to fit.
func Pin(cpus []int) error {
	var want, got unix.CPUSet
	for _, cpu := range cpus {
		want.Set(cpu)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// The kernel drops the CPUs that it does not allow, and fails only if none is left.
	_ = unix.SchedSetaffinity(0, &want)
	if err := unix.SchedGetaffinity(0, &got); err != nil {
		return os.NewSyscallError("sched_getaffinity", err)
	}
	for _, cpu := range cpus {
		if !got.IsSet(cpu) {
			return fmt.Errorf("CPU %d does not exist, or this process may not use it", cpu)
		}
	}
	// A thread that has not been moved yet may start another.
	for moved := true; moved; {
		var err error
		moved, err = moveThreads(&want)
		if err != nil {
			return err
		}
	}
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), want.Count()))
	return nil
}

func moveThreads(want *unix.CPUSet) (moved bool, err error) {
	threads, err := os.ReadDir("/proc/self/task")
	if err != nil {
		return false, err
	}
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		var got unix.CPUSet
		if unix.SchedGetaffinity(id, &got) != nil || got == *want {
			continue
		}
		if err := unix.SchedSetaffinity(id, want); err != nil && !errors.Is(err, unix.ESRCH) {
			return false, os.NewSyscallError("sched_setaffinity", err)
		}
		moved = true
	}
	return moved, nil
}

package wait

import (
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gouct/gouct/internal/cpu/clock"
)

// Go's monitor thread preempts goroutines. In an idle program it sleeps until the next timer is
// due, or until a system call is made through the scheduler, as the read of a net.Conn is.
// Rings and raw system calls would leave it asleep for up to a minute, whatever work they bring.

// alarm is a timer that does nothing but limit that sleep.
var alarm struct {
	timer *time.Timer
	due   atomic.Int64 // by package clock, and no later than the timer
}

func init() {
	alarm.timer = time.AfterFunc(time.Hour, func() {})
	alarm.timer.Stop()
}

// Woken follows a sleep in the netpoller, and makes sure that the monitor is awake within maxPause.
//
// Waking it every time would cost a lightly loaded server a tenth or more of its CPU time. A
// program with one processor does so all the same: with the monitor asleep, the kernel places
// its one thread differently, and short requests run at half of a socket's rate.
func Woken() {
	at := clock.Now()
	if at < time.Duration(alarm.due.Load()) {
		return
	}
	if runtime.GOMAXPROCS(0) > 1 {
		alarm.timer.Reset(maxPause)
		alarm.due.Store(int64(at + maxPause))
	}
	_, _, _ = syscall.Syscall(syscall.SYS_GETPID, 0, 0, 0)
}

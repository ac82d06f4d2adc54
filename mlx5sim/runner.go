package mlx5sim

import (
	"runtime"
	"time"
)

// In process a doorbell is a store to plain memory, which wakes nobody. So the
// runner polls: flat out while there is work and for spinTime after, then with
// naps that grow with the time it has been idle.
const (
	spinTime   = 100 * time.Microsecond
	napDivisor = 8
	maxNap     = 50 * time.Millisecond
	busySweep  = 32 // quiet queue pairs looked at in each pass
	yieldEvery = 16 // passes, when all of them find work
)

// runner is the goroutine that runs a fabric which is not stepped.
type runner struct {
	wake       chan struct{}
	stop, done chan struct{}
}

// open counts a user of the fabric, with its lock held.
func (f *Fabric) open() {
	f.opened++
	if f.opened == 1 && !f.stepped {
		f.runner = &runner{make(chan struct{}, 1), make(chan struct{}), make(chan struct{})}
		go f.runner.run(f)
	}
}

// closeAndUnlock undoes open, and waits for the runner if it was the last user.
func (f *Fabric) closeAndUnlock() {
	r := f.runner
	f.opened--
	if f.opened > 0 || r == nil {
		f.unlock()
		return
	}
	f.runner = nil
	f.unlock()
	close(r.stop)
	<-r.done
}

// nudge ends the runner's nap, since work is likely.
func (f *Fabric) nudge() {
	if f.runner != nil {
		select {
		case f.runner.wake <- struct{}{}:
		default:
		}
	}
}

func (r *runner) run(f *Fabric) {
	defer close(r.done)
	timer := time.NewTimer(0)
	defer timer.Stop()
	for lastWork := time.Now(); ; {
		if r.spin(f) {
			lastWork = time.Now()
		}
		timer.Reset(min(maxNap, spinTime+time.Since(lastWork)/napDivisor))
		select {
		case <-r.stop:
			return
		case <-r.wake:
			lastWork = time.Now()
		case <-timer.C:
		}
	}
}

// spin makes passes until they have found nothing for spinTime, and reports
// whether any found something. It starts and ends with a look at every queue
// pair.
func (r *runner) spin(f *Fabric) bool {
	if !r.pass(f, true) {
		return false
	}
	var idleSince time.Time
	for n := 1; ; n++ {
		worked := r.pass(f, false)
		switch {
		case worked:
			idleSince = time.Time{}
		case idleSince.IsZero():
			idleSince = time.Now()
		case time.Since(idleSince) > spinTime:
			if !r.pass(f, true) {
				return true
			}
			idleSince = time.Time{}
		}
		if !worked || n%yieldEvery == 0 {
			runtime.Gosched()
		}
	}
}

func (r *runner) pass(f *Fabric, everyQP bool) bool {
	for f.waiters.Load() > 0 {
		runtime.Gosched()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if everyQP {
		return f.runPass(len(f.watched))
	}
	return f.runPass(busySweep)
}

package uct

import "sync"

// sharing is the state of a worker that goroutines use under a lock.
type sharing struct {
	lock      sync.Locker // nil unless the worker is shared
	onStopped func()
	unlocking bool // the lock's holder is in Unlocking
	told      bool // onStopped has been called since the last teardown
}

// Share is for a worker that several goroutines use under a lock. It keeps them from
// waiting for a device's firmware, which takes milliseconds to create or destroy an endpoint.
//
// From then on, endpoints must be created, connected and closed inside Unlocking. One that
// fails is torn down only there too, and until then its operations do not end and its
// OnFailure is not called. onStopped says that this is due. It is called under the lock,
// and must have another goroutine call Unlocking soon.
func (w *Worker) Share(lock sync.Locker, onStopped func()) {
	w.sharing = sharing{lock: lock, onStopped: onStopped}
}

// Unlocking runs call on a shared worker, and then tears down the endpoints that have
// stopped. The caller holds the lock, which is released whenever the firmware is at work,
// so that other goroutines can use the other endpoints. call must not make progress, and
// only one goroutine at a time may be in Unlocking.
func (w *Worker) Unlocking(call func()) {
	if w.inside || w.sharing.lock == nil {
		call()
		return
	}
	w.sharing.unlocking = true
	defer func() { w.sharing.unlocking = false }()
	call()
	w.closeError = w.settle() // for the next Close to return
}

// mayTearDown reports whether stopped endpoints are to be torn down now. If not, it sees
// to it that they will be.
func (w *Worker) mayTearDown() bool {
	s := &w.sharing
	if s.lock == nil || s.unlocking || w.closed {
		s.told = false
		return true
	}
	if !s.told && w.stopped.Len()+w.abandoned.Len() > 0 {
		s.told = true
		s.onStopped()
	}
	return false
}

// runCommand runs a slow command of a driver's, which touches nothing of the worker's.
func (w *Worker) runCommand(command func()) {
	if s, inside := &w.sharing, w.inside; s.unlocking {
		s.unlocking, w.inside = false, false
		s.lock.Unlock()
		defer func() {
			s.lock.Lock()
			s.unlocking, w.inside = true, inside
		}()
	}
	command()
}

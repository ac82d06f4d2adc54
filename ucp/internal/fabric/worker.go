package fabric

import (
	"cmp"
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
)

// A worker is a core.Worker under a lock that its links share.
//
// Whoever holds the lock may make progress, but only one goroutine, the leader, sleeps
// on the device. The first to wait becomes the leader, so a lone connection is woken
// straight from the netpoller. Later ones are followers, which the leader wakes. When a
// leader leaves followers behind, or nobody has used the worker for a moment, a
// goroutine of the worker's own, the attendant, leads.
type worker struct {
	device    *device
	maxCopy   int          // the most that one operation takes from an unregistered buffer
	maxOps    int          // in a round: two of them and their flushes fit a send queue
	seats     atomic.Int32 // links and lanes
	followers atomic.Int32 // and summons

	admin sync.Mutex // see administer
	mu    sync.Mutex
	core  *core.Worker
	iface *uct.Interface
	// staysArmed says that all which follows a post raises an event on the device.
	staysArmed   bool
	sharedTarget bool // as in uct.Attributes
	led          bool
	armed        bool // the leader sleeps, and has not been woken
	used         bool // by a link, since the attendant last looked
	closed       bool
	vacated      sync.Cond
	attendant    *time.Timer // runs whenever there is no leader
}

const (
	// unattendedTime is how long a peer may have to wait for credit or, on the datagram
	// transports, for an acknowledgement, after this side's last call.
	unattendedTime = 2 * time.Millisecond
	// settlePolls bounds the work that one call does for other links.
	settlePolls = 4
	maxOps      = maxSendQueue / 2
)

func newWorker(d *device, c *core.Worker, iface *uct.Interface) *worker {
	a := iface.Attributes()
	w := &worker{device: d, core: c, iface: iface, staysArmed: !a.ConnectToInterface, sharedTarget: a.SharedTarget}
	w.maxCopy = min(a.Put.MaxBcopy, a.Get.MaxBcopy)
	w.maxOps = min(cmp.Or(a.SendQueue, 2*maxOps)/2-1, maxOps)
	w.vacated.L = &w.mu
	c.Share(&w.mu, func() { go w.administer(func() {}) })
	w.mu.Lock()
	defer w.mu.Unlock()
	w.attendant = time.AfterFunc(unattendedTime, w.attend)
	return w
}

// unlock ends a use of the worker that may have posted something, which a sleeping
// leader must not miss.
func (w *worker) unlock() {
	w.used = true
	if w.armed && (!w.staysArmed || !w.settle()) {
		w.armed = false
		w.core.Wake()
	}
	w.mu.Unlock()
}

// administer creates, connects or closes an endpoint, and tears down those that have failed.
// The lock is held for that, but not while the device's firmware is at work.
func (w *worker) administer(call func()) {
	w.admin.Lock()
	defer w.admin.Unlock()
	w.mu.Lock()
	defer w.unlock()
	w.core.Unlocking(call)
}

// settle makes progress, and reports whether none is left to make.
func (w *worker) settle() bool {
	for range settlePolls {
		if w.core.Progress() == 0 {
			return true
		}
	}
	return false
}

// poll makes progress once, unless somebody else has the worker.
func (w *worker) poll() {
	if !w.mu.TryLock() {
		return
	}
	if w.core.Progress() > 0 {
		w.unlock()
		return
	}
	w.used = true
	w.mu.Unlock()
}

// A waiter is where one goroutine at a time waits for news from a worker.
type waiter struct {
	worker    *worker
	news      chan struct{}
	sleeping  atomic.Bool // on the device, as the leader
	following atomic.Bool
}

func (w *worker) newWaiter() *waiter { return &waiter{worker: w, news: make(chan struct{}, 1)} }

// notify ends the current wait, or else the next. Any goroutine may call it.
func (t *waiter) notify() {
	t.stopFollowing()
	select {
	case t.news <- struct{}{}:
	default:
	}
	if t.sleeping.Load() {
		t.worker.core.Wake()
	}
}

func (t *waiter) stopFollowing() {
	if t.following.Load() && t.following.Swap(false) {
		t.worker.followers.Add(-1)
	}
}

// forget drops the news so far, for a caller that is about to look for itself.
func (t *waiter) forget() {
	select {
	case <-t.news:
	default:
	}
}

// wait sees to it that the worker makes progress until there is news.
func (t *waiter) wait() {
	w := t.worker
	w.mu.Lock()
	if !w.led {
		w.lead(&t.sleeping, func() bool { return len(t.news) > 0 })
		w.mu.Unlock()
		return
	}
	w.followers.Add(1)
	t.following.Store(true)
	w.mu.Unlock()
	<-t.news
	t.stopFollowing()
}

// lead makes progress until done holds. The lock is held, but not throughout. Whoever
// makes done true while sleeping is set must wake the worker.
func (w *worker) lead(sleeping *atomic.Bool, done func() bool) {
	w.led = true
	for !done() {
		if w.core.Progress() > 0 || !w.core.Arm() {
			if !done() {
				w.mu.Unlock()
				runtime.Gosched() // to the followers that have news
				w.mu.Lock()
			}
			continue
		}
		sleeping.Store(true)
		if !done() {
			w.sleep()
		}
		sleeping.Store(false)
	}
	w.led = false
	switch {
	case w.closed:
		w.vacated.Signal()
	case w.followers.Load() > 0:
		go w.attend()
	default:
		w.attendant.Reset(unattendedTime)
	}
}

func (w *worker) sleep() {
	w.armed = true
	w.mu.Unlock()
	_ = w.core.Sleep(context.Background()) // fails only once closed, and close waits for us
	w.mu.Lock()
	w.armed = false
}

// attend leads for as long as no link looks after the worker.
func (w *worker) attend() {
	w.mu.Lock()
	defer w.mu.Unlock()
	needless := func() bool { return w.closed || w.used && w.followers.Load() == 0 }
	if !w.led && !w.closed {
		w.lead(new(atomic.Bool), needless)
		w.used = false
	}
}

// summon has somebody lead until dismiss, for a goroutine that sleeps elsewhere. It takes
// no lock.
func (w *worker) summon() {
	if w.followers.Add(1) == 1 {
		go w.attend()
	}
}

func (w *worker) dismiss() { w.followers.Add(-1) }

// leave gives up a seat, and the use of the device that came with it.
func (w *worker) leave() {
	w.seats.Add(-1)
	w.device.release()
}

// close closes a worker that has no links.
func (w *worker) close() error {
	w.admin.Lock()
	defer w.admin.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	w.attendant.Stop()
	for w.led {
		w.core.Wake()
		w.vacated.Wait()
	}
	return w.core.Close()
}

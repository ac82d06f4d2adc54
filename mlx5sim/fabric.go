package mlx5sim

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// FabricConfig describes a [Fabric]. The zero value runs by itself.
type FabricConfig struct {
	// Stepped makes the adapters work only inside [Fabric.Step] and
	// [Fabric.Settle], on a clock of their own, so that a run repeats exactly.
	// The exception is the command that fails a queue pair, which flushes it at
	// once. Without Stepped, a goroutine runs the adapters while any is open.
	Stepped bool
	// Seed seeds the random choices of [Faults].
	Seed uint64
}

// Fabric is a set of adapters, whose ports reach each other if they have the same
// link layer and network. It needs no closing, and is safe for concurrent use.
type Fabric struct {
	stepped bool
	start   time.Time
	subnet  uint32 // tells the addresses of different fabrics apart

	waiters atomic.Int32 // for mu, which the runner would otherwise retake at once
	mu      sync.Mutex   // guards the rest, and all that the adapters hold

	adapters   []*Adapter
	ports      []*port // by LID, from 1
	runner     *runner
	opened     int // contexts and PCI functions
	random     *rand.Rand
	violations []error

	clock   time.Duration // when stepped
	pass    uint64
	delayed bool  // something in this pass waits only for a later one
	watched []*qp // may be given work without a word to the device
	cursor  int   // of the sweep through watched
	active  []*qp // have work, or had some lately

	// Scratch space, since one request is carried out at a time.
	request       request
	local, remote iovec
	packet        request // of a message to a multi-packet queue
	packetData    iovec
	recvEntry     [maxRecvEntry]byte
	reply         [8]byte
}

// StepTime is how far each [Fabric.Step] moves a stepped fabric's clock, which
// times retries.
const StepTime = 10 * time.Microsecond

// maxViolations bounds the memory of a run that goes on after going wrong.
const maxViolations = 64

// NewFabric returns a fabric with no adapters.
func NewFabric(cfg FabricConfig) *Fabric {
	return &Fabric{
		stepped: cfg.Stepped,
		start:   time.Now(),
		subnet:  rand.Uint32(),
		random:  rand.New(rand.NewPCG(cfg.Seed, 0)),
	}
}

func (f *Fabric) lock() {
	if !f.mu.TryLock() {
		f.waiters.Add(1)
		f.mu.Lock()
		f.waiters.Add(-1)
	}
}

func (f *Fabric) unlock() { f.mu.Unlock() }

// Step has every adapter look at its doorbells once and do all that it can. It
// reports whether anything happened, or waits only for more steps to pass.
func (f *Fabric) Step() bool {
	f.lock()
	defer f.unlock()
	f.clock += StepTime
	return f.runPass(len(f.watched))
}

// Settle steps until nothing more happens. What remains waits for software, for
// a change of [Faults], or for a timeout.
func (f *Fabric) Settle() {
	for f.Step() {
	}
}

// Advance moves a stepped fabric's clock, so that retries run out.
func (f *Fabric) Advance(d time.Duration) {
	f.lock()
	defer f.unlock()
	f.clock += d
}

// Violations returns what software has done that is undefined on a card, such
// as overrunning a queue or changing an entry after its doorbell, or nil.
func (f *Fabric) Violations() error {
	f.lock()
	defer f.unlock()
	return errors.Join(f.violations...)
}

func (a *Adapter) violate(format string, args ...any) {
	err := fmt.Errorf("mlx5sim: adapter %d: "+format, append([]any{a.lid}, args...)...)
	a.logf("VIOLATION %v", err)
	if f := a.fabric; len(f.violations) < maxViolations {
		f.violations = append(f.violations, err)
	}
}

func (f *Fabric) now() time.Duration {
	if f.stepped {
		return f.clock
	}
	return time.Since(f.start)
}

// dawdle decides at random whether something is left behind by what follows it,
// and until which pass.
func (f *Fabric) dawdle() (due uint64, late bool) {
	const passes = 8
	return f.pass + passes, f.random.IntN(2) == 0
}

// isDue reports whether the pass named by [Adapter.due] has come.
func (f *Fabric) isDue(pass uint64) bool {
	if pass > f.pass {
		f.delayed = true
	}
	return pass <= f.pass
}

// runPass serves the active queue pairs, after looking at up to sweep of the
// others. Quiet queue pairs thus cost a busy one next to nothing.
func (f *Fabric) runPass(sweep int) (worked bool) {
	f.pass++
	f.delayed = false
	for range min(sweep, len(f.watched)) {
		f.cursor++
		if f.cursor >= len(f.watched) {
			f.cursor = 0
		}
		if q := f.watched[f.cursor]; !q.active && q.hasNews() {
			q.activate()
		}
	}
	worked = f.serveActive()
	for _, a := range f.adapters {
		for _, c := range a.watchedCQs {
			worked = c.serve() || worked
		}
		worked = a.host.serve() || worked
	}
	return worked || f.delayed
}

// lingerPasses is how long a queue pair stays active after its last work.
const lingerPasses = 256

func (f *Fabric) serveActive() (worked bool) {
	kept := 0
	for i := 0; i < len(f.active); i++ { // serving one may activate another
		q := f.active[i]
		if q.serve() {
			worked, q.lastWork = true, f.pass
		}
		q.active = q.busy() || f.pass-q.lastWork < lingerPasses
		if q.active {
			f.active[kept] = q
			kept++
		}
	}
	clear(f.active[kept:])
	f.active = f.active[:kept]
	return worked
}

func (q *qp) activate() {
	if f := q.adapter.fabric; !q.active {
		q.active, q.lastWork = true, f.pass
		f.active = append(f.active, q)
	}
}

func (f *Fabric) watch(q *qp) {
	q.watchIndex = len(f.watched)
	f.watched = append(f.watched, q)
}

func (f *Fabric) forget(q *qp) {
	last := len(f.watched) - 1
	f.watched[q.watchIndex] = f.watched[last]
	f.watched[q.watchIndex].watchIndex = q.watchIndex
	f.watched = slices.Delete(f.watched, last, last+1)
	if q.active {
		f.active = remove(f.active, q)
	}
}

func remove[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(x T) bool { return x == item })
}

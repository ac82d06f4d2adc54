package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/uct"
)

// A Job is some spans and their outcome. It may be run again, and then allocates nothing.
type Job struct {
	// Write says that the spans are written to the peer, and not read.
	Write bool
	// Patience is how long a job that is to stop waits for the peer to confirm that none
	// of its writes can still land.
	Patience time.Duration
	// RegisterFrom is the size from which buffers that are in no Memory are registered for
	// the run, and not copied. Zero means 1 MiB.
	RegisterFrom int

	spanList
	atomic    *uct.Atomic // makes it an operation on the word of its one span
	operation uct.Atomic
	old       uint64
	loans     []*Memory // registered for this run only
	near      int       // the NUMA node of its memory, or -1

	spinner wait.Spinner
	poll    func() bool // bound once
	worker  atomic.Pointer[worker]
	ended   chan struct{}
	nudged  chan struct{}

	// The lock of the Rails guards the rest.
	remaining []extent // not under way, last first
	queued    bool
	rounds    int   // under way, or waiting for their lane's fence
	setbacks  int   // rounds that have failed since one succeeded
	stopped   error // the result of what is not under way
	running   bool
}

// A place is an offset in one of a job's spans, and an extent what lies between two.
type (
	place  struct{ span, offset int }
	extent struct{ from, to place }
)

// A Diversion is the result of a span that the rails cannot carry, and the link must.
// Part of it may have been done, but none of that is under way any more.
type Diversion struct{ Reason error }

func (d *Diversion) Error() string { return d.Reason.Error() }
func (d *Diversion) Unwrap() error { return d.Reason }

// A Limit ends a job early. A context is one. One whose Done is nil must call Nudge when
// it ends.
type Limit interface {
	Err() error
	Done() <-chan struct{}
}

const (
	// A small job fits one round, and overtakes the others.
	smallSpans = 4
	// drainTime is how long a job that is to stop waits for its rounds, before it drops
	// their lanes.
	drainTime = 20 * time.Millisecond
)

// Swap exchanges the spans of two jobs.
func (j *Job) Swap(other *Job) { j.spanList, other.spanList = other.spanList, j.spanList }

func (j *Job) small() bool { return j.size < minSocketJob && len(j.spans) <= smallSpans }

// Run does a job. When it returns, the writes are visible at the peer and nothing touches
// the local buffers. What is not done when the limit ends has the limit's error. It
// reports whether all spans are done.
func (rs *Rails) Run(j *Job, lim Limit) bool {
	j.prepare(rs)
	defer j.endLoans()
	rs.mu.Lock()
	j.remaining = append(j.remaining[:0], extent{to: place{span: len(j.spans)}})
	j.running, j.stopped, j.setbacks = true, nil, 0
	rs.running++
	rs.want(j)
	rs.enqueue(j)
	rs.watch()
	rs.mu.Unlock()
	rs.kickFor(j)

	if j.small() && j.spinner.Spin(j.poll) {
		<-j.ended
	} else {
		rs.await(j, lim)
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.running--
	j.worker.Store(nil)
	return !j.failed()
}

// await sleeps until the job has ended, and has the workers of all lanes attended meanwhile.
func (rs *Rails) await(j *Job, lim Limit) {
	rs.setSleeping(j, true)
	defer rs.setSleeping(j, false)
	for lim.Err() == nil {
		select {
		case <-j.ended:
			return
		case <-j.nudged:
		case <-lim.Done():
		}
	}
	rs.interrupt(j, lim.Err())
}

func (rs *Rails) setSleeping(j *Job, sleeping bool) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if sleeping {
		rs.sleepers[j] = struct{}{}
	} else {
		delete(rs.sleepers, j)
	}
	for _, r := range rs.rails {
		for _, l := range r.lanes {
			if l.isUp() {
				l.attend(len(rs.sleepers) > 0)
			}
		}
	}
}

// Nudge has the jobs look at their limits.
func (rs *Rails) Nudge() {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for j := range rs.sleepers {
		select {
		case j.nudged <- struct{}{}:
		default:
		}
	}
}

func (j *Job) prepare(rs *Rails) {
	if j.ended == nil {
		j.ended, j.nudged, j.poll = make(chan struct{}, 1), make(chan struct{}, 1), j.pollOnce
	}
	j.spinner.Off = rs.transport.node.config.NoSpin
	j.forgetResults()
	j.near = -1
	if j.loose >= cmp.Or(j.RegisterFrom, bulk) {
		j.lend()
	}
	if j.size >= minSocketJob && j.groups[0].memory != nil && rs.OneSided() {
		if node, known := j.groups[0].memory.node(); known {
			j.near = node
		}
	}
}

func (j *Job) pollOnce() bool {
	if w := j.worker.Load(); w != nil && len(j.ended) == 0 {
		w.poll()
	}
	return len(j.ended) > 0
}

// distanceTo is 1 if the rail's device is known to be on another node than the job's memory.
func (j *Job) distanceTo(r *rail) int {
	if j.near >= 0 && r.device.HasNUMANode && r.device.NUMANode != j.near {
		return 1
	}
	return 0
}

// interrupt returns when a job that is to stop has ended. It takes the lock itself.
func (rs *Rails) interrupt(j *Job, reason error) {
	ends := func(within time.Duration, after func()) bool {
		rs.mu.Lock()
		after()
		rs.mu.Unlock()
		timeout := time.NewTimer(within)
		defer timeout.Stop()
		select {
		case <-j.ended:
			return true
		case <-timeout.C:
			return false
		}
	}
	if ends(drainTime, func() { rs.withdraw(j, reason) }) || ends(max(j.Patience, drainTime), func() { rs.dropLanesOf(j) }) {
		return
	}
	var unfenced []*lane
	for !ends(drainTime, func() { unfenced = append(unfenced, rs.orphanRoundsOf(j)...) }) {
	}
	// Not through the outbox, since these must come before whatever the caller sends next.
	for _, l := range unfenced {
		rs.peer.Tell(signal{signalHeader: signalHeader{Kind: fenceLane, Lane: l.id}}.encode())
	}
}

// The rest of this file needs the lock.

// enqueue lets the lanes at what a job has left, unless none of them would take it.
func (rs *Rails) enqueue(j *Job) {
	switch {
	case j.stopped != nil:
		j.stop(j.stopped)
	case rs.err != nil:
		j.stop(rs.err)
	case j.queued:
	case slices.ContainsFunc(rs.rails, func(r *rail) bool { return r.carries(j) }):
		j.queued = true
		rs.queue.Push(j)
	default:
		j.stop(rs.noRail())
	}
}

// withdraw posts no more of a job. An atomic that is under way is left to end alone.
func (rs *Rails) withdraw(j *Job, reason error) {
	if !j.running {
		return
	}
	for range rs.queue.Len() {
		if other := rs.queue.Pop(); other != j {
			rs.queue.Push(other)
		}
	}
	j.queued = false
	if j.atomic != nil {
		for _, l := range rs.lanes {
			for _, r := range l.rounds {
				r.disown(j, reason)
			}
		}
	}
	j.stop(reason)
}

func (rs *Rails) dropLanesOf(j *Job) {
	for _, l := range rs.lanes {
		if slices.ContainsFunc(l.rounds, func(r *round) bool { return r.job == j }) {
			l.drop()
		}
	}
}

// orphanRoundsOf lets a job end although the peer has not confirmed that its writes
// cannot land. Later writes wait for that, so that they are not overwritten. It returns
// the lanes of those writes.
func (rs *Rails) orphanRoundsOf(j *Job) (lanes []*lane) {
	result := fmt.Errorf("%w, but the peer has not answered, and may still write this span", j.stopped)
	for _, l := range rs.lanes {
		for _, r := range l.unfenced {
			if !r.disown(j, result) || slices.Contains(lanes, l) {
				continue
			}
			lanes = append(lanes, l)
			if !l.orphaned {
				l.orphaned = true
				rs.unfenced++
			}
		}
	}
	j.endIfIdle()
	return lanes
}

// stop gives a result to all that is not under way, now or later. The job is not queued.
func (j *Job) stop(result error) {
	var diversion *Diversion
	if j.stopped == nil || errors.As(j.stopped, &diversion) {
		j.stopped = result
	}
	for _, e := range j.remaining {
		j.fail(e, j.stopped)
	}
	j.remaining = j.remaining[:0]
	j.endIfIdle()
}

func (j *Job) fail(e extent, result error) {
	for i := e.from.span; i < e.to.span || i == e.to.span && e.to.offset > 0; i++ {
		j.failSpan(i, result)
	}
}

func (j *Job) endIfIdle() {
	if j.running && j.rounds == 0 && len(j.remaining) == 0 {
		j.running = false
		j.ended <- struct{}{}
	}
}

//go:build linux

package shm

import (
	"slices"
	"sync/atomic"
	"time"
)

// What a ring costs is the cache lines that move between cores. This file moves
// fewer of them, and earlier. It changes when frames are read, never which.
//
// A reader that polls the next frame has the least latency, but takes the line
// from the writer after every frame. So a writer in full flow publishes a
// milestone every few dozen frames, and a last one when it stops. A reader that
// finds frames waiting then polls only that, and fetches whole batches at once.

const (
	// lastMilestone is set in the milestone that ends a flow.
	lastMilestone = 1
	// milestoneFrames and maxBatch bound the distance between two milestones.
	milestoneFrames = 32
	maxBatch        = 32 << 10
	// streamPatience is how long a reader waits for a milestone that may not come.
	streamPatience = 3 * time.Microsecond
	// minStreak is how many polls in a row find a frame before a reader takes more
	// than one at a time.
	minStreak = 3

	// minAnswers in one step show a conversation. Its frames get a cache line each, so
	// that the writer does not take back the line that the reader is still reading.
	minAnswers = 4

	// pace runs every stepFrames frames or maxStep bytes, but for large frames every
	// wideStepFrames of them.
	stepFrames     = 16
	wideStepFrames = 4
	maxStep        = 1 << 10
	// A writer prefetches stepsAhead steps of small frames, or wideAhead bytes of
	// wide ones. Beyond maxClaimedFrame the processor's own prefetcher does as well.
	stepsAhead      = 2
	wideAhead       = 4 << 10
	maxClaimedFrame = 4 << 10
)

// An outflow is the writer's part.
type outflow struct {
	milestone *uint64
	flowing   bool
	heard     uint64 // iface.frames at the last step
	announced uint64 // the last milestone
	claimed   uint64 // the position up to which lines have been prefetched
	polledAt  uint64 // the position at the last Progress
}

// pace runs before a frame of the given size, and again a step later.
func (c *channel) pace(size uint64) {
	w, out, i := &c.tx, &c.out, c.iface
	step := min(stepFrames*size, max(maxStep, min(wideStepFrames*size, wideAhead)))
	w.limit = min(w.limit, w.offset+max(step, size)+1)
	answers := i.frames - out.heard
	out.heard, w.shape = i.frames, packed
	if !out.flowing {
		if answers >= minAnswers {
			w.shape = lined
		}
		if answers > 0 {
			return
		}
		out.flowing, i.flowing = true, append(i.flowing, c)
	}
	if w.position()-out.announced+step/2 >= min(milestoneFrames*size, maxBatch) {
		c.announce(0)
	}
	if size <= maxClaimedFrame {
		c.claimAhead(size, step)
	}
}

func (c *channel) announce(last uint64) {
	c.out.announced = c.tx.position()
	storeRelease(c.out.milestone, c.out.announced|last)
}

// claimAhead prefetches the next lines to write. The reader has them from the last
// lap, and stores would wait for each in turn.
func (c *channel) claimAhead(size, step uint64) {
	// The reader's prefetcher takes the nearest lines back again and again.
	w := &c.tx
	from, to := w.offset, w.offset+stepsAhead*step
	if size >= minWide {
		to = w.offset + step + wideAhead
		if claimed := c.out.claimed - w.lap; claimed < to {
			from = max(from, claimed)
		}
	}
	if to = min(to, w.freeUntil()); from < to {
		c.out.claimed = w.lap + to
		prefetchToWrite(w.data[from:to])
	}
}

// endIdleFlows ends the flows that have sent nothing since the last Progress.
func (i *iface) endIdleFlows() {
	for n := len(i.flowing) - 1; n >= 0; n-- {
		c := i.flowing[n]
		if at := c.tx.position(); at != c.out.polledAt {
			c.out.polledAt = at
		} else {
			c.endFlow()
			i.flowing = slices.Delete(i.flowing, n, n+1)
		}
	}
}

func (c *channel) endFlow() {
	c.out.flowing = false
	c.announce(lastMilestone)
}

// An inflow is the reader's part.
type inflow struct {
	streak   int     // polls in a row that found a frame
	answers  *writer // where they go, if anywhere
	answerAt uint64  // its offset at the last frame

	milestone *uint64       // the writer's
	deadline  time.Duration // for the next milestone, or zero
	// The position, and iface.frames, when the last batch began.
	batchStart, framesBefore uint64
}

func (c *channel) batchDue() bool { return c.in.streak >= minStreak && !c.rx.inBatch() }

// nextBatch starts a batch of the frames before the writer's milestone, or if it is
// in no flow, of whatever is there. It returns false while a milestone is due.
func (c *channel) nextBatch() bool {
	in, r := &c.in, &c.rx
	milestone, at := atomic.LoadUint64(in.milestone), r.position()
	backlog := milestone&^lastMilestone - at
	announced := backlog-1 < ringSize
	if !announced && milestone&lastMilestone == 0 && milestone != 0 {
		now := sinceStart()
		if in.deadline == 0 {
			in.deadline = now + streamPatience
		}
		if now < in.deadline {
			return false
		}
		in.streak = 0
	}
	stride := min(max((at-in.batchStart)/max(c.iface.frames-in.framesBefore, 1), cacheLine), maxMessage)
	size := min(2*milestoneFrames*stride, maxBatch)
	if announced {
		// Otherwise each frame is fetched only once the one before has given its length.
		size = min(size, backlog, ringSize-r.offset)
		prefetch(r.data[r.offset:r.offset+size], stride)
	}
	r.batchEnd, in.batchStart, in.framesBefore, in.deadline = r.offset+size, at, c.iface.frames, 0
	return true
}

// answered reports whether something has been sent back since the last call.
func (in *inflow) answered() bool {
	at := in.answerAt
	in.answerAt = in.answers.offset
	return at != in.answerAt
}

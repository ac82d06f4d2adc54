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
	heard     uint   // iface.batches at the last step
	announced uint64 // the last milestone
	claimed   uint64 // the position up to which lines have been prefetched
	polledAt  uint64 // the position at the last Progress
}

// pace runs before a frame of the given size, and again a step later.
func (c *channel) pace(size uint64) {
	w, out, i := &c.tx, &c.out, c.iface
	step := min(stepFrames*size, max(maxStep, min(wideStepFrames*size, wideAhead)))
	w.limit = min(w.limit, w.offset+max(step, size))
	answered := i.batches != out.heard
	out.heard = i.batches
	if !out.flowing {
		if answered {
			return
		}
		out.flowing, i.flowing = true, append(i.flowing, c)
	}
	if at := w.position(); at-out.announced+step/2 >= min(milestoneFrames*size, maxBatch) {
		out.announced = at
		storeRelease(out.milestone, at)
	}
	if size <= maxClaimedFrame {
		c.claimAhead(size, step)
	}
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
	i.flowing = slices.DeleteFunc(i.flowing, func(c *channel) bool {
		if at := c.tx.position(); at != c.out.polledAt {
			c.out.polledAt = at
			return false
		}
		c.endFlow()
		return true
	})
}

func (c *channel) endFlow() {
	c.out.flowing = false
	storeRelease(c.out.milestone, c.tx.position()|lastMilestone)
}

// An inflow is the reader's part.
type inflow struct {
	milestone *uint64 // the writer's
	streaming bool
	streak    int           // polls in a row that found a frame
	turn      uint          // iface.turn at the last of them
	stride    uint64        // the mean size of the last batch's frames
	deadline  time.Duration // for the next milestone, or zero
	answerAt  uint64        // the answering writer's offset at the last frame
}

// receiveSingle takes one frame and returns at once, so that an answer can leave.
func (c *channel) receiveSingle() int {
	in := &c.in
	// If the last frame was answered, get the line for this one's answer on its way.
	if ep := c.endpoint; ep != nil && ep.tx.offset != in.answerAt {
		in.answerAt = ep.tx.offset
		prefetchToWrite(ep.tx.data[in.answerAt:][:2*cacheLine])
	}
	if in.turn++; in.turn != c.iface.turn {
		in.turn, in.streak = c.iface.turn, 0
	}
	if in.streak < minStreak {
		n := c.receive(1, ringSize)
		in.streak += n
		return n
	}
	if milestone := atomic.LoadUint64(in.milestone); milestone&lastMilestone == 0 && milestone != 0 {
		in.streaming, in.deadline = true, 0
		return c.receiveStream()
	}
	n := c.receive(burst, ringSize)
	if n == 0 {
		in.streak = 0
	}
	return n
}

// receiveStream takes the frames before the writer's milestone. Waiting for one
// counts as work, so that a loop which runs until there is none misses no frame.
func (c *channel) receiveStream() int {
	in, r := &c.in, &c.rx
	milestone, start := atomic.LoadUint64(in.milestone), r.position()
	if backlog := milestone&^lastMilestone - start; backlog-1 < ringSize {
		// Otherwise each frame is fetched only once the one before has given its length.
		stride := max(in.stride, cacheLine)
		prefetch(r.data[r.offset:min(r.offset+min(backlog, 2*milestoneFrames*stride), ringSize)], stride)
		if n := c.receive(burst, backlog); n > 0 {
			in.stride, in.deadline = (r.position()-start)/uint64(n), 0
			return n
		}
	} else if milestone&lastMilestone == 0 {
		now := sinceStart()
		if in.deadline == 0 {
			in.deadline = now + streamPatience
		}
		if now < in.deadline {
			return 1
		}
	}
	in.streaming, in.streak = false, 0
	return c.receive(burst, ringSize)
}

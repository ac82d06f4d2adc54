//go:build linux

package shm

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/cpu/clock"
	"github.com/gouct/gouct/internal/cpu/prefetch"
)

// What a ring costs is the cache lines that move between cores. A reader that polls the
// next header has the least latency, but takes that line from the writer again and
// again. So a writer in a burst announces its position every few dozen frames, and a
// reader that keeps up polls only the announcement, and fetches whole batches at once.
//
// The writer ends its burst by announcing that too: at a Progress with nothing new to
// send, at a flush, before it sleeps, or when its frames turn out to be answered one
// by one. All this changes when frames are read, never which.

const (
	// burstOpen is set in an announcement that another will follow.
	burstOpen = 1
	// maxStride ends a step at a page, as the processor's own prefetcher does.
	maxStride = 4 << 10
)

// A sentBurst is the writer's part.
type sentBurst struct {
	announcement *uint64
	open         bool
	announced    uint64 // the position in the last announcement
	polledAt     uint64 // the position at the last Progress
	heard        uint64 // iface.frames at the last step
	claimed      uint64 // the position up to which lines have been prefetched
}

// step runs before a frame of the given size, and again some frames later.
func (c *channel) step(size uint64, claim bool) {
	w, b, i := &c.tx, &c.sent, c.iface
	stride := min(stepFrames*size, max(maxStride, size))
	w.limit = w.position + min(stride+1, w.free())
	answers := i.frames - b.heard
	b.heard = i.frames
	switch {
	case answers > 1 && 2*answers*size > stride:
		// In a conversation each frame has a line to itself, or the writer would take
		// back the one that the reader is still reading.
		w.padding = cacheLine - 1
		c.endBurst()
		return
	case b.open:
	case answers > 0: // as in a conversation of long frames, where each is a step
		w.padding = cacheLine - 1
		return
	default:
		b.open, w.padding = true, frameAlign-1
		i.bursting = append(i.bursting, c)
	}
	if w.position-b.announced+stride/2 >= min(2*stepFrames*size, roomStep) {
		c.announce(burstOpen)
	}
	if claim {
		c.claimAhead(size, 2*stride)
	}
}

// claimAhead prefetches the next n bytes to write. The reader has their lines from the
// last lap, and stores would wait for each in turn.
func (c *channel) claimAhead(size, n uint64) {
	w := &c.tx
	// The reader's prefetcher takes the nearest lines back, so short frames claim them again.
	from, to := uint64(0), min(n, w.free(), ringSize-w.offset())
	if claimed := c.sent.claimed - w.position; size > maxShort && claimed <= to {
		from = claimed
	}
	if from < to {
		c.sent.claimed = w.position + to
		prefetch.ToWrite(w.data[w.offset():][from:to])
	}
}

func (c *channel) announce(open uint64) {
	c.sent.announced = c.tx.position
	storeRelease(c.sent.announcement, c.tx.position|open)
}

func (c *channel) endBurst() {
	if c.sent.open {
		c.sent.open = false
		c.announce(0)
		c.iface.bursting = slices.DeleteFunc(c.iface.bursting, func(other *channel) bool { return other == c })
	}
}

// endBursts ends those that have not grown since the last call, or all.
func (i *iface) endBursts(all bool) {
	kept := i.bursting[:0]
	for _, c := range i.bursting {
		if all || c.tx.position == c.sent.polledAt {
			c.sent.open = false
			c.announce(0)
		} else {
			c.sent.polledAt = c.tx.position
			kept = append(kept, c)
		}
	}
	clear(i.bursting[len(kept):])
	i.bursting = kept
}

// A receivedBurst is the reader's part.
type receivedBurst struct {
	announcement *uint64
	// streak counts the polls in a row that found a frame.
	streak uint
	// awaiting says that the reader leaves the frames alone until the next announcement,
	// or until due, which is zero before the wait has begun.
	awaiting bool
	due      time.Duration
	// heard is the last announcement that it saw while it took frames singly.
	heard   uint64
	heardAt time.Duration

	batchEnd  uint64 // the position up to which frames are taken in one go
	frameSize uint64 // of the last frame
}

// behind reports whether the next poll may find many frames. Two polls in a row find one
// even in a conversation, when the answer comes while the second waits for its line.
func (b *receivedBurst) behind() bool { return b.streak > 2 || b.awaiting }

// listen follows a frame that was taken singly. A reader that does that in a fast burst
// slows the writer so much that it never falls behind, and so would never start a batch.
func (b *receivedBurst) listen() {
	if announcement := atomic.LoadUint64(b.announcement); announcement != b.heard {
		b.hear(announcement, clock.Now())
	}
}

func (b *receivedBurst) hear(announcement uint64, now time.Duration) {
	b.awaiting = announcement&burstOpen != 0 && now-b.heardAt < fastBurst
	b.heard, b.heardAt = announcement, now
}

// outOfPatience starts the wait for an announcement, or reports whether it is over.
func (b *receivedBurst) outOfPatience() bool {
	now := clock.Now()
	if b.due == 0 {
		b.due = now + burstPatience
	}
	return now >= b.due
}

// inBatch reports whether the frame at the cursor belongs to the last batch.
func (c *channel) inBatch() bool { return int64(c.rx.position-c.received.batchEnd) < 0 }

// nextBatch starts a batch of what has been announced, or with no burst open of whatever
// is there. It returns false if the writer is about to announce more.
func (c *channel) nextBatch() bool {
	b, r := &c.received, &c.rx
	announcement := atomic.LoadUint64(b.announcement)
	backlog, open := announcement&^burstOpen-r.position, announcement&burstOpen != 0
	if backlog == 0 || backlog > ringSize { // all that was announced has been read
		if open && b.awaiting && !b.outOfPatience() {
			return false
		}
		b.awaiting, b.due = false, 0
		if !open {
			b.batchEnd = r.position + roomStep
		}
		return true
	}
	// Otherwise each frame is fetched only once the one before has given its size.
	size := min(backlog, roomStep)
	prefetch.ToRead(r.data[r.offset():][:min(size, ringSize-r.offset())], max(b.frameSize, cacheLine))
	b.batchEnd, b.awaiting, b.due = r.position+size, open && size > b.frameSize, 0
	return true
}

package xdp

import (
	"sync"
	"time"
)

// In copy mode a frame costs the kernel a hundred times what a message costs us.
// So a packet that closely follows the last waits for more messages to join it,
// and its system call for more frames.

const (
	// burstGap is how soon after the last system call a packet is part of a burst.
	burstGap = time.Microsecond
	// maxHold is for a worker that posts and then turns to other things.
	maxHold = time.Millisecond
	// maxUnstarted is how many frames of a burst share a system call.
	maxUnstarted = 16
)

// A hold is what a link keeps back. Its timer sends that if the worker does not.
type hold struct {
	mu        sync.Mutex
	route     *route // of packet, or nil if there is none
	qpn       uint32
	packet    []byte
	unstarted int
	timer     *time.Timer
	timing    bool
}

var origin = time.Now()

// Hold implements ud.Holder.
func (r *route) Hold(qpn uint32, packet []byte) bool {
	l, h := r.link, &r.link.hold
	if !r.resolved || !l.holding && (l.started == 0 || time.Since(origin)-l.started > burstGap) {
		return r.Send(qpn, packet)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	queued := h.queue(l.out)
	if !queued || h.unstarted >= maxUnstarted {
		l.queued, h.unstarted = true, 0
	}
	if !queued {
		return false
	}
	l.holding, h.route, h.qpn, h.packet = true, r, qpn, append(h.packet[:0], packet...)
	if !h.timing {
		h.timing = true
		if h.timer == nil {
			h.timer = time.AfterFunc(maxHold, l.onHoldTimer)
		} else {
			h.timer.Reset(maxHold)
		}
	}
	return true
}

// Extend implements ud.Holder.
func (r *route) Extend(more []byte) bool {
	if !r.link.holding {
		return false
	}
	h := &r.link.hold
	h.mu.Lock()
	held := h.route == r
	if held {
		h.packet = append(h.packet, more...)
	}
	h.mu.Unlock()
	return held
}

// queue turns the held packet, if any, into a frame. It returns false if there
// is no room.
func (h *hold) queue(out *queue) bool {
	if h.route != nil && out.send(&h.route.template, h.qpn, h.packet) {
		h.route = nil
		h.unstarted++
	}
	return h.route == nil
}

// letGo ends the hold, and leaves the frames for Ring. If the interface is too
// far behind to take the last, the protocol sends that again.
func (l *link) letGo() {
	h := &l.hold
	h.mu.Lock()
	h.queue(l.out)
	l.queued = l.queued || h.unstarted > 0
	l.holding, h.route, h.unstarted = false, nil, 0
	h.mu.Unlock()
}

func (l *link) onHoldTimer() {
	h := &l.hold
	h.mu.Lock()
	defer h.mu.Unlock()
	h.timing = false
	h.queue(l.out)
	if h.unstarted > 0 {
		h.unstarted = 0
		_, _ = l.out.start() // the worker's next packet meets the same failure
	}
}

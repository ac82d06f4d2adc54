package xdp

import (
	"time"

	"github.com/gouct/gouct/uct/internal/hold"
)

// In copy mode a frame costs the kernel a hundred times what a message costs us.
// So a packet that closely follows the last waits for more messages to join it,
// and its system call for more frames.

const (
	// burstGap is how soon after the last system call a packet is part of a burst.
	burstGap = time.Microsecond
	// maxUnstarted is how many frames of a burst share a system call.
	maxUnstarted = 16
)

// held is what a link keeps back.
type held struct {
	hold.Backstop
	route     *route // of packet, or nil if there is none
	qpn       uint32
	packet    []byte
	unstarted int
}

// Hold implements udproto.Holder.
func (r *route) Hold(qpn uint32, packet []byte) bool {
	l, h := r.link, &r.link.held
	if !r.resolved || !l.holding && !l.burst.Continues(burstGap) {
		return r.Send(qpn, packet)
	}
	h.Lock()
	defer h.Unlock()
	queued := h.queue(l.out)
	if !queued || h.unstarted >= maxUnstarted {
		l.queued, h.unstarted = true, 0
	}
	if !queued {
		return false
	}
	l.holding, h.route, h.qpn, h.packet = true, r, qpn, append(h.packet[:0], packet...)
	if h.Send == nil {
		h.Send = l.sendHeld
	}
	h.Set(hold.Longest)
	return true
}

// Extend implements udproto.Holder.
func (r *route) Extend(more []byte) bool {
	if !r.link.holding {
		return false
	}
	h := &r.link.held
	h.Lock()
	joins := h.route == r
	if joins {
		h.packet = append(h.packet, more...)
	}
	h.Unlock()
	return joins
}

// queue turns the held packet, if any, into a frame. It returns false if there
// is no room.
func (h *held) queue(out *queue) bool {
	if h.route != nil && out.send(&h.route.template, h.qpn, h.packet) {
		h.route = nil
		h.unstarted++
	}
	return h.route == nil
}

// letGo ends the hold, and leaves the frames for Ring. If the interface is too
// far behind to take the last, the protocol sends that again.
func (l *link) letGo() {
	h := &l.held
	h.Lock()
	h.queue(l.out)
	l.queued = l.queued || h.unstarted > 0
	l.holding, h.route, h.unstarted = false, nil, 0
	h.Unlock()
}

func (l *link) sendHeld() {
	h := &l.held
	h.queue(l.out)
	if h.unstarted > 0 {
		h.unstarted = 0
		_, _ = l.out.start() // the worker's next packet meets the same failure
	}
}

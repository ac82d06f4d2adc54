package ucp

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/ucp/internal/wire"
)

// All channels share one link, so a receiver may have to buffer one's data to reach
// another's. Credit bounds that. The sender is charged for what it sends, and may go on
// until its charges reach the limit that the receiver has granted.
//
// On TCP, a frame that reaches a process after its exit makes its kernel drop what it has
// written and not yet delivered. So there credit is never sent on its own unless the
// sender has asked, and is waiting. Each asking stalls the sender for a round trip, and
// the window is sized to make that a small part of the time.

const (
	defaultWindow = 1 << 20
	minWindow     = 4 << 10
	maxWindow     = 128 << 20
	// maxFixedWindow is the most that Config.Window may be.
	maxFixedWindow = 1 << 30
	// messageCharge is added to the length of each message, for its records.
	messageCharge = 256
	// A window is sized for its sender to be stalled for 1/stallShare of the time.
	stallShare = 32
)

// keepsBusy returns how many bytes under way keep a link of 100 Gb/s busy.
func keepsBusy(roundTrip time.Duration) int {
	const bytesPerNanosecond = 12
	return int(min(max(roundTrip*bytesPerNanosecond, defaultWindow), maxWindow))
}

// A credit is the sender's side of a channel. The outbound lock guards it.
type credit struct {
	charged, limit uint64
	asked          bool
	offered        uint64 // the last limit that was sent for the other direction
}

func (c *credit) left() int { return int(min(c.limit-c.charged, maxFixedWindow)) }

// A window is the receiver's side of a channel. The inbound lock guards it.
type window struct {
	size             int
	taken            lockedCount // the charges for what is buffered or on its way, which Counters reads
	charged, granted uint64
	offer            atomic.Uint64 // granted, for the outbound side to send
	asked            bool

	grantedAt time.Time // in answer to the last asking
	roundTrip time.Duration
	stall     time.Duration // from then until data came again; negative until it has
}

func (w *window) init(size int) { w.size, w.granted = size, uint64(size) }

func (w *window) held() int { return int(w.taken.load()) }

func (w *window) hold(charge int) { w.taken.add(charge) }

// charge accounts for data that the peer has sent on its credit.
func (w *window) charge(n int) error {
	if uint64(n) > w.granted-w.charged {
		return wire.Violation("more than its credit")
	}
	w.charged += uint64(n)
	w.hold(n)
	w.noteData()
	return nil
}

func (w *window) noteData() {
	if w.stall < 0 {
		w.stall = max(time.Since(w.grantedAt), 0)
	}
}

// refund accounts for data that is no longer held, and grants credit if enough is due.
func (s *session) refund(channel wire.Channel, n int) {
	w := &s.in.windows[channel]
	if n > 0 {
		w.hold(-n)
	}
	limit := w.charged + uint64(max(w.size-w.held(), 0))
	switch {
	case w.asked && w.held() <= w.size/2:
		w.asked, w.grantedAt, w.stall = false, time.Now(), -1
		s.in.flushDue = true
	case limit >= w.granted+uint64(w.size/4):
		s.in.flushDue = s.in.flushDue || !s.traits.ResetLosesData
	default:
		return
	}
	w.granted = max(w.granted, limit)
	w.offer.Store(w.granted)
	s.out.creditDue.Store(true)
}

// onAsk notes that the peer has run out of credit, and fits the window to the round trip.
func (s *session) onAsk(channel wire.Channel) {
	w := &s.in.windows[channel]
	switch {
	case s.config.Window != 0 || s.traits.SameHost:
	case w.held() > w.size/2:
		w.size = max(w.size/2, defaultWindow) // the receiver is what holds it up
	case w.stall > 0:
		// The shortest stall is the round trip. Longer ones include somebody's pause.
		w.roundTrip = min(cmp.Or(w.roundTrip, w.stall), w.stall)
		sending := max(time.Since(w.grantedAt)-w.stall, 1)
		wanted := float64(w.size) * stallShare * float64(w.roundTrip) / float64(sending)
		w.size = max(int(min(wanted, maxWindow)), keepsBusy(w.roundTrip))
	}
	w.asked, w.stall = true, 0
	s.refund(channel, 0)
}

// appendCredits appends a Credit for each window that has moved on. It needs the outbound lock.
func (s *session) appendCredits(b []byte) []byte {
	s.out.creditDue.Store(false)
	for channel := range wire.NumChannels {
		if offer := s.newCredit(channel); offer != 0 {
			var header [wire.MaxHeader]byte
			f := wire.Frame{Type: wire.Credit, Code: uint16(channel), Key: offer}
			b = append(b, f.Encode(&header)...)
		}
	}
	return b
}

// newCredit returns a limit that the caller must send to the peer, or zero if the peer has the
// latest. It needs the outbound lock.
func (s *session) newCredit(channel wire.Channel) uint64 {
	c, offer := &s.out.credits[channel], s.in.windows[channel].offer.Load()
	if offer == c.offered {
		return 0
	}
	c.offered = offer
	return offer
}

func (s *session) onCredit(f *wire.Frame) error {
	if wire.Channel(f.Code) >= wire.NumChannels {
		return wire.Violation("credit for channel %d", f.Code)
	}
	s.raiseCredit(wire.Channel(f.Code), f.Key)
	return nil
}

func (s *session) raiseCredit(channel wire.Channel, limit uint64) {
	s.out.Lock()
	c := &s.out.credits[channel]
	c.limit, c.asked = max(c.limit, limit), false
	s.out.Unlock()
	if writer := &s.stream.writer; channel == wire.StreamChannel && writer.limit != nil {
		s.finish(writer)
	}
}

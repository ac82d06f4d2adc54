package core

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
)

// An eager ring lets a busy RC peer put its short messages straight into memory
// that the receiver polls, which spares the receiving device a queue entry and a
// completion. All else still goes as active messages. Each ring message says how
// many of those came before it, which keeps the two paths in one order.
//
// A put wakes nobody, so a receiver closes its rings before it sleeps.
//
// A message ends at the end of its slot, with a trailer of
//
//	checksum:32 before:16 length:8 id:2 lap:6
//
// The checksum is there because a device may place a put's bytes in any order.
const (
	ringSlots = 32
	slotSize  = 256
	maxRings  = 16
	// firstRingAt is how many messages earn a ring. Each closing doubles it.
	firstRingAt = 512
	// maxQuietPolls is how long a ring may stay empty and keep its place.
	maxQuietPolls = 1 << 16
	// closingPoll is how often a sleeping worker looks in a ring whose sender has
	// not yet said that it has stopped.
	closingPoll = 2 * time.Millisecond
)

var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

// lapOf is never zero, which is what a new ring holds.
func lapOf(position uint64) uint32 { return uint32(position/ringSlots%63) + 1 }

func slotEnd(position uint64) uint64 { return (position%ringSlots + 1) * slotSize }

func checksum(token uint64, fields uint32, body []byte) uint64 {
	return uint64(crc32.Update(uint32(token)^fields, castagnoli(), body))
}

// A ringPair is an endpoint's two, either of which may be nil.
type ringPair struct {
	in       *ringReader
	out      *ringWriter
	closedAt uint64 // how many messages had come when the last incoming ring closed
	closings uint8
	coming   bool // the memory of an incoming ring is being registered
}

// A ringWriter is the sender's end.
type ringWriter struct {
	key            *uct.RemoteKey
	written, limit uint64 // positions
	before         uint16
	unfenced       bool
	stopping       bool
	slot           [slotSize]byte
}

// send is lane.send while there is a ring.
func (r *ringWriter) send(l *lane, id uct.AmID, data []byte, words []uint64) error {
	size := (len(words)+1)*wordSize + len(data)
	if id <= idStream && size <= min(slotSize, l.ep.transport.Put.MaxShort) && r.written < r.limit && !r.stopping {
		return r.put(l, id, r.slot[:pack(r.slot[:], words, data)])
	}
	return r.bypass(l, id, func() error { return l.sendAm(id, data, words) })
}

// bypass has send post an active message, in its place among the ring's.
func (r *ringWriter) bypass(l *lane, id uct.AmID, send func() error) error {
	if r.unfenced {
		if err := l.link.Fence(); err != nil {
			return err
		}
		r.unfenced = false
	}
	err := send()
	if err == nil && id != idData {
		r.before++
	}
	return err
}

func (r *ringWriter) put(l *lane, id uct.AmID, body []byte) error {
	fields := uint32(r.before)<<16 | uint32(len(body))<<8 | uint32(id)<<6 | lapOf(r.written)
	message := binary.LittleEndian.AppendUint64(body, checksum(l.ep.peerToken, fields, body)<<32|uint64(fields))
	err := l.link.PutShort(message, r.key, slotEnd(r.written)-uint64(len(message)))
	if err == nil {
		r.written++
		r.unfenced = true
	}
	return err
}

// obeyRing acts on the control messages of rings.
func (ep *Endpoint) obeyRing(c control) {
	out, in := ep.rings.out, ep.rings.in
	switch {
	case c.kind == ctlRingOffer && out == nil:
		if key, err := ep.transport.domain.UnpackKey(c.blob); err == nil {
			ep.rings.out = &ringWriter{key: key, limit: ringSlots}
			ep.tell(control{kind: ctlRingStart})
		} else {
			ep.tell(control{kind: ctlRingStopped})
		}
	case c.kind == ctlRingRoom && out != nil:
		out.limit += ringSlots / 2
	case c.kind == ctlRingStop && out != nil && !out.stopping:
		out.stopping = true
		ep.tell(control{kind: ctlRingStopped})
	case c.kind == ctlRingRoom || c.kind == ctlRingStop: // they crossed the end of the ring
	case c.kind == ctlRingStart && in != nil && !in.started:
		in.started = true
	case c.kind == ctlRingStopped && in != nil:
		ep.closeRingIn()
	default:
		ep.violate("news of no ring")
	}
}

// ringControlSent keeps the count of active messages in step with the peer's.
func (ep *Endpoint) ringControlSent(kind controlKind) {
	switch kind {
	case ctlRingStart:
		ep.main.ring = ep.rings.out
		ep.reroute()
	case ctlRingStopped:
		ep.closeRingOut()
	}
}

func (ep *Endpoint) closeRingOut() {
	if ep.rings.out != nil {
		closeKey(ep.rings.out.key)
		ep.rings.out, ep.main.ring = nil, nil
		ep.reroute()
	}
}

// A ringReader is the receiver's end.
type ringReader struct {
	ep                *Endpoint
	region            *uct.Region
	read              uint64
	before            uint16
	started, stopping bool
	quiet             int
	slot              [slotSize]byte
}

// considerRing offers a ring to a peer that has earned one.
func (ep *Endpoint) considerRing() {
	w, t := ep.w, ep.transport
	if ep.phase != open || !t.reliableConnected() || w.config.NoEagerRings || ep.rings.in != nil || ep.rings.coming || ep.main.link.OffloadsTags() ||
		ep.counters.Received.Count+ep.stream.packets < ep.rings.closedAt+firstRingAt<<ep.rings.closings || len(w.rings) == maxRings {
		return
	}
	var region *uct.Region
	ep.rings.coming = true
	w.runErrand(func() { region, _ = t.domain.Allocate(ringSlots*slotSize, uct.RemoteWrite) }, func() { ep.offerRing(region) })
}

// offerRing takes the memory for a ring, or nil if there is none to be had.
func (ep *Endpoint) offerRing(region *uct.Region) {
	w := ep.w
	ep.rings.coming = false
	if region == nil || ep.phase != open || len(w.rings) == maxRings {
		w.freeRing(region)
		ep.postponeRing()
		return
	}
	ep.rings.in = &ringReader{ep: ep, region: region}
	ep.reroute()
	w.rings, w.chores = append(w.rings, ep.rings.in), true
	key, _ := region.PackKey() // fails only once the region is closed
	ep.tell(control{kind: ctlRingOffer, blob: key})
}

func (ep *Endpoint) postponeRing() {
	ep.rings.closedAt, ep.rings.closings = ep.counters.Received.Count+ep.stream.packets, min(ep.rings.closings+1, 10)
}

func (w *Worker) freeRing(region *uct.Region) {
	if region != nil {
		w.runErrand(func() { _ = region.Close() }, func() {}) // what will not close stays with the domain
	}
}

func (ep *Endpoint) closeRingIn() {
	if r := ep.rings.in; r != nil {
		ep.w.freeRing(r.region)
		ep.w.rings = slices.DeleteFunc(ep.w.rings, func(other *ringReader) bool { return other == r })
		ep.rings.in = nil
		ep.reroute()
		ep.postponeRing()
	}
}

// precede delivers the ring messages that were sent before an active message.
func (r *ringReader) precede() {
	if r.started {
		for r.deliver() {
		}
		r.before++
	}
}

// deliver delivers the ring's next message, if it is there and it is its turn.
func (r *ringReader) deliver() bool {
	ep := r.ep
	if ep.rings.in != r {
		return false
	}
	slot := r.region.Bytes()[:slotEnd(r.read)-wordSize]
	trailer := atomic.LoadUint64(mem.Uint64(r.region.Bytes()[len(slot):]))
	fields, id, length := uint32(trailer), uct.AmID(trailer>>6&3), min(int(trailer>>8&0xff), slotSize-wordSize)
	if fields&63 != lapOf(r.read) || uint16(fields>>16) != r.before || id > idStream {
		return false
	}
	body := r.slot[:copy(r.slot[:], slot[len(slot)-length:])]
	if checksum(ep.token, fields, body) != trailer>>32 {
		return false
	}
	r.quiet = 0
	r.read++
	if r.read%(ringSlots/2) == 0 && !r.stopping {
		ep.tell(control{kind: ctlRingRoom})
	}
	ep.counters.ByRing++
	ep.handle(id, body)
	return true
}

func (r *ringReader) stop() {
	if !r.stopping {
		r.stopping = true
		r.ep.tell(control{kind: ctlRingStop})
	}
}

func (w *Worker) pollRings() (events int) {
	// A handler may close any ring; one that is skipped for it waits a poll.
	for i := 0; i < len(w.rings); i++ {
		r := w.rings[i]
		for n := 0; n < ringSlots && r.started && r.deliver(); n++ {
			events++
		}
		r.quiet++
		if r.quiet == maxQuietPolls {
			r.stop()
		}
	}
	return events
}

// stopRings readies the worker to sleep. Each sender's answer will wake it, and
// until then a timer does.
func (w *Worker) stopRings() {
	for _, r := range w.rings {
		r.stop()
	}
	if w.ringTimer == nil {
		w.ringTimer = w.uct.NewTimer(func() {})
	}
	w.ringTimer.Reset(closingPoll)
}

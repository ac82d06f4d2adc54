// Package wheel keeps many alarms, and sets or stops each in constant time.
package wheel

import (
	"math/bits"
	"time"
)

// Tick is the resolution of a Wheel.
const Tick = time.Millisecond

const wheelSlots = 4096

// A Wheel keeps any number of alarms, and sets or stops each in constant time.
// It has no clock: times are durations since an origin of the caller's choice.
// The zero value is empty.
type Wheel struct {
	cursor   int64 // no alarm waits at an earlier tick
	occupied [wheelSlots / 64]uint64
	slots    [wheelSlots]*Alarm
}

// An Alarm is an entry of a Wheel. It must not be copied while it is set.
type Alarm struct {
	// Ring is called when the alarm is due. It may set and stop alarms.
	Ring func()

	next *Alarm
	link **Alarm // what points here, while the alarm is set
	due  int64
	slot uint16
}

// IsSet reports whether the alarm is waiting to ring.
func (a *Alarm) IsSet() bool { return a.link != nil }

// Set makes a ring once, at the first tick that is not before at, and returns
// the time of that tick.
func (w *Wheel) Set(a *Alarm, at time.Duration) time.Duration {
	w.Stop(a)
	a.due = int64((at + Tick - 1) / Tick)
	w.insert(a)
	return time.Duration(a.due) * Tick
}

// insert parks an alarm that is more than one turn away in the furthest slot.
func (w *Wheel) insert(a *Alarm) {
	a.slot = uint16(min(max(a.due, w.cursor), w.cursor+wheelSlots-1) % wheelSlots)
	a.link = &w.slots[a.slot]
	a.next = *a.link
	if a.next != nil {
		a.next.link = &a.next
	}
	*a.link = a
	w.occupied[a.slot/64] |= 1 << (a.slot % 64)
}

// Stop keeps a from ringing, if it is set.
func (w *Wheel) Stop(a *Alarm) {
	if a.link == nil {
		return
	}
	*a.link = a.next
	if a.next != nil {
		a.next.link = a.link
	}
	a.next, a.link = nil, nil
	if w.slots[a.slot] == nil {
		w.occupied[a.slot/64] &^= 1 << (a.slot % 64)
	}
}

// Next returns when to call Expire next, or false if no alarm is set. For a
// distant alarm that may be early.
func (w *Wheel) Next() (time.Duration, bool) {
	tick, ok := w.nextTick()
	return time.Duration(tick) * Tick, ok
}

func (w *Wheel) nextTick() (int64, bool) {
	for tick := w.cursor; tick < w.cursor+wheelSlots; tick += 64 - tick%64 {
		if word := w.occupied[tick%wheelSlots/64] >> (tick % 64); word != 0 {
			return tick + int64(bits.TrailingZeros64(word)), true
		}
	}
	return 0, false
}

// Expire rings up to limit of the alarms that are due at now, and returns how
// many.
func (w *Wheel) Expire(now time.Duration, limit int) (rung int) {
	last := int64(now / Tick)
	for rung < limit {
		tick, ok := w.nextTick()
		if !ok || tick > last {
			w.cursor = max(w.cursor, last)
			break
		}
		w.cursor = tick
		a := w.slots[tick%wheelSlots]
		w.Stop(a)
		if a.due > tick {
			w.insert(a)
			continue
		}
		rung++
		a.Ring()
	}
	return rung
}

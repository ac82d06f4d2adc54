//go:build linux

package shm

import (
	"os"
	"slices"
	"sync/atomic"
)

const (
	// alwaysPolled is how many channels stay active however idle they are.
	alwaysPolled = 2
	// parkAfter is how many polls of channels come between two looks for idle ones.
	parkAfter = 8192
	// maxEvents and maxDiscards bound the system calls of one Progress.
	maxEvents   = 64
	maxDiscards = 256
)

func (i *iface) Progress() (events int) {
	if i.armed || atomic.LoadUint64(i.summary) != 0 || i.board.news.Load() {
		events = i.attend()
	}
	// Callbacks may add channels, but remove none.
	for _, c := range i.active {
		if c.hasWork() {
			events += c.progress()
		}
	}
	if len(i.active) > alwaysPolled {
		if i.polls += uint(len(i.active)); i.polls >= parkAfter {
			i.parkIdle()
		}
	}
	return events
}

// attend answers the bell and the switchboard.
func (i *iface) attend() (events int) {
	if i.armed {
		i.armed = false
		i.bell.disarm()
	}
	for ; events < maxEvents && i.board.news.Load(); events++ {
		e, ok := i.board.next()
		if !ok {
			break
		}
		i.handle(e)
	}
	i.bell.answer(func(slot int) {
		if c := i.channelAt(slot); c != nil {
			i.activate(c)
		}
	})
	return events
}

func (i *iface) Arm() bool {
	if i.board.news.Load() || slices.ContainsFunc(i.active, (*channel).needsPolling) {
		return false
	}
	for _, c := range i.active {
		c.used = false
	}
	if i.parkIdle(); len(i.active) > 0 {
		return false
	}
	i.armed = true
	return i.bell.arm()
}

func (c *channel) needsPolling() bool { return !c.broken && c.hasWork() }

// parkIdle parks the active channels that have not been used since its last call.
func (i *iface) parkIdle() {
	i.polls = 0
	barrier := false
	for _, c := range i.active {
		barrier = !c.used && c.askForBell() || barrier
	}
	safe := !barrier || !canImposeBarrier() || imposeBarrier()
	i.active = slices.DeleteFunc(i.active, func(c *channel) bool {
		if !c.used && (!safe || c.needsPolling()) {
			atomic.StoreUint64(c.own(parked), 0)
			return false
		}
		c.active, c.used = c.used, false
		return !c.active
	})
}

func (i *iface) activate(c *channel) {
	if !c.active {
		c.active, c.used = true, true
		atomic.StoreUint64(c.own(parked), 0)
		i.active = append(i.active, c)
	}
}

func (i *iface) channelAt(slot int) *channel {
	if slot < len(i.channels) {
		return i.channels[slot]
	}
	return nil
}

func (i *iface) enroll(c *channel) {
	for c.connection.slot >= len(i.channels) {
		i.channels = append(i.channels, nil)
	}
	i.channels[c.connection.slot] = c
}

func (i *iface) withdraw(c *channel) {
	i.channels[c.connection.slot] = nil
	if c.active {
		i.active = slices.DeleteFunc(i.active, func(other *channel) bool { return other == c })
	}
}

// tidy gives back the memory of quiet rings and of closed regions. It also finds
// any channel whose ring of the bell a faulty third party has wiped out.
func (i *iface) tidy() {
	discards, pageSize := 0, uint64(os.Getpagesize())
	for _, c := range i.channels {
		if c == nil {
			continue
		}
		if !c.active && atomic.LoadUint64(c.own(parked))&^wantsRoom != wantsFrames {
			i.activate(c)
		}
		if discards < maxDiscards && c.discardIfQuiet(pageSize) {
			discards++
		}
	}
	i.unmapClosedRegions()
	if len(i.peers) > 0 {
		i.scheduleTidy()
	}
}

func (i *iface) scheduleTidy() {
	if i.tidyInterval > 0 {
		i.tidyTimer.Reset(i.tidyInterval)
	}
}

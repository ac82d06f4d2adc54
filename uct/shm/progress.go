//go:build linux

package shm

import (
	"os"
	"slices"
	"sync/atomic"
)

const (
	// alwaysPolled is how many channels stay active however idle they are: the two of
	// one pair of endpoints.
	alwaysPolled = 2
	// maxEvents and maxDiscards bound the system calls of one Progress.
	maxEvents   = 64
	maxDiscards = 256
)

func (i *iface) Progress() (events int) {
	if atomic.LoadUint64(i.summary) != 0 || i.armed || len(i.connecting) > 0 || i.board.news.Load() {
		events = i.attend()
	}
	// Callbacks may add channels, but remove none.
	for _, c := range i.active {
		if c.busy {
			events += c.progress()
		} else if c.received.behind() {
			events += c.poll()
		} else if h, ok := c.rx.peek(); ok {
			c.claimForAnswer()
			events += c.receive(h)
			c.received.listen()
		} else {
			c.received.streak = 0
		}
	}
	if len(i.bursting) > 0 {
		i.endBursts(false)
	}
	if len(i.active) > alwaysPolled {
		i.polls++
		if i.polls >= longRun {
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
	if len(i.connecting) > 0 {
		i.helpConnect()
	}
	for events < maxEvents && i.board.news.Load() {
		e, ok := i.board.next()
		if !ok {
			break
		}
		events++
		i.handle(e)
		if e.note.Kind == noteWelcome {
			break // so that a flush which waited for it ends before any goodbye
		}
	}
	i.bell.answer(func(slot int) {
		if c := i.channelAt(slot); c != nil {
			i.activate(c)
		}
	})
	return events
}

// helpConnect does the switchboard's work while an endpoint is connecting, since its
// goroutine may get no processor until the worker has stopped polling.
func (i *iface) helpConnect() {
	for last := len(i.connecting) - 1; last >= 0; last-- {
		if ep := i.connecting[last]; !ep.broken && (!ep.ready || ep.paired && !ep.called) {
			i.board.serveReady()
			return
		}
		i.connecting = slices.Delete(i.connecting, last, last+1)
	}
}

func (i *iface) Arm() bool {
	i.endBursts(true)
	if i.board.news.Load() || slices.ContainsFunc(i.active, (*channel).hasWork) {
		return false
	}
	for _, c := range i.active {
		c.used = false
	}
	i.parkIdle()
	if len(i.active) > 0 {
		return false
	}
	i.armed = true
	return i.bell.arm()
}

// parkIdle parks the active channels that have not been used since its last call.
func (i *iface) parkIdle() {
	i.polls = 0
	unfenced := false
	for _, c := range i.active {
		if !c.used && c.askForBell() {
			unfenced = true
		}
	}
	seesAll := !unfenced || forceBarriers()
	i.active = slices.DeleteFunc(i.active, func(c *channel) bool {
		if !c.used && (!seesAll || c.hasWork()) {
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

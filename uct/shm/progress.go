//go:build linux

package shm

import (
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/cpu/cycles"
)

const (
	// alwaysPolled is how many channels stay active however idle they are.
	alwaysPolled = 2
	// parkAfter is how many polls of channels come between two looks for idle ones.
	parkAfter = 8192
	// eagerPolls is how many calls to Progress after a Connect look at the sockets.
	eagerPolls = 256
	// maxEvents and maxDiscards bound the system calls of one Progress.
	maxEvents   = 64
	maxDiscards = 256
)

func (i *iface) Progress() (events int) {
	if atomic.LoadUint64(i.summary) != 0 || i.armed || i.eager > 0 || i.board.news.Load() {
		events = i.attend()
	}
	// Callbacks may add channels, but remove none.
	for _, c := range i.active {
		if c.busy {
			events += c.progress()
		} else if h := c.rx.peek(); h != 0 {
			if c.in.answered() {
				claimLines(c.in.answers.word())
			}
			events += c.receive(h)
		} else {
			c.in.streak = 0
		}
	}
	if len(i.flowing) > 0 {
		i.endIdleFlows()
	} else if events == 0 {
		// Reading the counter is a shorter pause than the processor's own. A loop that
		// polls a line without one takes half as long again to see it change.
		cycles.Now()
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
	if i.eager > 0 {
		i.awaitHandshake()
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

// awaitHandshake does the switchboard's work just after a Connect, since its goroutine
// may get no processor until the worker has stopped spinning.
func (i *iface) awaitHandshake() {
	ep := i.dialing
	if i.eager--; i.eager == 0 || ep.broken || ep.ready && (ep.inbound != nil || !ep.paired) {
		i.dialing, i.eager = nil, 0
		return
	}
	i.board.serveReady()
}

func (i *iface) Arm() bool {
	for _, c := range i.flowing {
		c.endFlow()
	}
	i.flowing = slices.Delete(i.flowing, 0, len(i.flowing))
	if i.board.news.Load() || slices.ContainsFunc(i.active, (*channel).hasWork) {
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

// A sender stores a frame and then loads the receiver's parked flag, while a
// receiver stores that flag and then looks for a frame. One sees the other only
// if both put a full barrier between, which would halve the message rate. So a
// sender in a long run drops its barrier, and says so. Its last frame may then
// still be on its way out of the core when the receiver parks, so the receiver
// looks again once such a store must have landed.
const (
	// settleTime is many times what a store takes.
	settleTime = 2 * time.Microsecond
	// lastSettleTime is for a last look, from a timer, in case it took longer.
	lastSettleTime = 5 * time.Millisecond
)

// parkIdle parks the active channels that have not been used since its last call.
func (i *iface) parkIdle() {
	i.polls = 0
	unsettled := false
	for _, c := range i.active {
		if !c.used && c.askForBell() {
			if unsettled = true; !slices.Contains(i.settling, c) {
				i.settling = append(i.settling, c)
			}
		}
	}
	if unsettled {
		settled := sinceStart() + settleTime
		i.settleTimer.Reset(lastSettleTime)
		spinUntil(settled)
	}
	i.active = slices.DeleteFunc(i.active, func(c *channel) bool {
		if !c.used && c.hasWork() {
			atomic.StoreUint64(c.own(parked), 0)
			return false
		}
		c.active, c.used = c.used, false
		return !c.active
	})
}

func (i *iface) settle() {
	for _, c := range i.settling {
		if i.channels[c.connection.slot] == c && c.hasWork() {
			i.activate(c)
		}
	}
	i.settling = slices.Delete(i.settling, 0, len(i.settling))
}

var processStart = time.Now()

func sinceStart() time.Duration { return time.Since(processStart) }

func spinUntil(t time.Duration) {
	for sinceStart() < t {
		continue
	}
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
	if c.out.flowing {
		i.flowing = slices.DeleteFunc(i.flowing, func(other *channel) bool { return other == c })
	}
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

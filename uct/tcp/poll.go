package tcp

import (
	"slices"
	"time"

	"github.com/gouct/gouct/internal/cpu/clock"
	"github.com/gouct/gouct/internal/netio/liveness"
)

// Asking which socket is readable costs a system call before the read, and a socket
// in the event set costs its sender a wake-up. So an interface with only one stream
// simply reads it, and once the worker has polled for a while without sleeping, that
// stream leaves the set.

// A roster holds the streams that have sockets.
type roster struct {
	events    eventSet
	streams   []*stream // by slot
	freeSlots []int
	open      int

	only       *stream       // if there is just one
	aside      bool          // it has left the event set
	watched    bool          // the worker's sleep watches events
	awakeSince time.Duration // the first read since the last Arm, or zero
}

func (i *iface) poll() (events int) {
	if s := i.only; s != nil && !s.wantsRoom {
		return i.read(s)
	}
	for _, e := range i.events.poll() {
		slot, readable, writable := decodeEvent(e)
		s := i.streams[slot]
		if s == nil {
			continue
		}
		if readable {
			events += i.read(s)
		}
		if writable && !s.ended {
			events += s.roomCame()
		}
	}
	return events
}

func (i *iface) read(s *stream) int {
	events := s.receive()
	mayLeave := s == i.only && !i.aside && !s.wantsRoom
	if events == 0 || s.ended || !i.watched && !mayLeave {
		return events
	}
	if now := clock.Now(); i.awakeSince == 0 {
		i.awakeSince = now
	} else if now-i.awakeSince > holdTime {
		// While the set is watched, each packet wakes a thread of the Go runtime.
		_ = i.watch(false) // a failure leaves it watched, which is only slower
		if mayLeave {
			i.aside = i.events.remove(s.sock) == nil
		}
	}
	return events
}

// rejoin returns the only stream to the event set, if it has left.
func (i *iface) rejoin() {
	i.awakeSince = 0
	if !i.aside {
		return
	}
	i.aside = false
	if err := i.events.add(i.only.sock, i.only.slot); err != nil {
		i.only.fail(err)
	}
}

func (i *iface) watch(on bool) (err error) {
	switch {
	case on == i.watched:
	case on:
		err = i.host.Watch(i.events.fd)
	default:
		err = i.host.Unwatch(i.events.fd)
	}
	if err == nil {
		i.watched = on
	}
	return err
}

func (s *stream) setWantsRoom(wants bool) {
	if wants == s.wantsRoom {
		return
	}
	i := s.iface
	i.rejoin()
	if !s.ended {
		s.wantsRoom = wants
		if err := i.events.change(s.sock, s.slot, wants); err != nil {
			s.fail(err)
		}
	}
}

func (i *iface) adopt(s *stream) error {
	i.rejoin()
	if len(i.freeSlots) == 0 {
		i.freeSlots, i.streams = append(i.freeSlots, len(i.streams)), append(i.streams, nil)
	}
	last := len(i.freeSlots) - 1
	if err := i.events.add(s.out.sock, i.freeSlots[last]); err != nil {
		return err
	}
	s.sock, s.slot, i.freeSlots = s.out.sock, i.freeSlots[last], i.freeSlots[:last]
	liveness.Prepare(int(s.sock), i.board.keepalive.probeInterval())
	s.answering = true // so that its first frame is a lone one
	i.streams[s.slot] = s
	i.open++
	i.findOnly()
	if i.open == 1 && i.board.keepalive.interval > 0 {
		i.peerCheck.Reset(i.board.keepalive.interval)
	}
	s.attend()
	return nil
}

// forget undoes adopt.
func (i *iface) forget(s *stream) error {
	sock := s.sock
	if sock == noSocket {
		return nil
	}
	s.sock, i.streams[s.slot], i.freeSlots = noSocket, nil, append(i.freeSlots, s.slot)
	i.open--
	i.findOnly()
	if i.aside {
		i.aside = false
		return nil
	}
	return i.events.remove(sock)
}

func (i *iface) findOnly() {
	i.only = nil
	if i.open == 1 {
		i.only = i.streams[slices.IndexFunc(i.streams, func(s *stream) bool { return s != nil })]
	}
}

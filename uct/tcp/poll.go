package tcp

// Asking which socket is readable costs a system call before the read, and a socket
// in the event set costs its sender a wake-up. So a stream that has had all the
// traffic for a while becomes the favourite: it leaves the set and is simply read.

const (
	// awakeReads is how many reads without a sleep show that the worker is polling.
	awakeReads = 32
	// othersEvery is how many polls of an idle favourite come before one of the rest.
	// A busy one gets twice as many.
	othersEvery = 8
)

// A roster holds the streams that have sockets.
type roster struct {
	events    eventSet
	streams   []*stream // by slot
	freeSlots []int
	open      int

	watched bool // the worker's sleep watches events
	awake   int  // reads since the last Arm

	latest   *stream // that was read
	streak   int     // of its reads, since the last Arm
	favoured bool    // latest is the favourite
	unasked  int     // polls since events was asked
}

func (i *iface) poll() (events int) {
	if s := i.latest; i.favoured || i.open == 1 && s != nil && !s.wantsRoom {
		events = i.read(s)
		if i.unasked++; i.open <= 1 || i.unasked < othersEvery<<min(events, 1) {
			return events
		}
	}
	i.unasked = 0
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
	if events == 0 || s.ended {
		return events
	}
	if s != i.latest {
		i.disfavour()
		i.latest = s
	}
	if i.streak++; i.streak > awakeReads && !i.favoured && !s.wantsRoom {
		i.favoured = i.events.remove(s.sock) == nil
	}
	// While the set is watched, each packet wakes a thread of the Go runtime.
	if i.awake++; i.awake > awakeReads {
		_ = i.watch(false) // a failure leaves it watched, which is only slower
	}
	return events
}

// disfavour returns the favourite, if any, to the event set.
func (i *iface) disfavour() {
	if i.streak = 0; !i.favoured {
		return
	}
	s := i.latest
	err := i.events.add(s.sock, s.slot)
	if i.favoured = false; err != nil {
		s.fail(err)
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
	if i.disfavour(); !s.ended {
		s.wantsRoom = wants
		if err := i.events.change(s.sock, s.slot, wants); err != nil {
			s.fail(err)
		}
	}
}

func (i *iface) adopt(s *stream) error {
	if len(i.freeSlots) == 0 {
		i.freeSlots, i.streams = append(i.freeSlots, len(i.streams)), append(i.streams, nil)
	}
	last := len(i.freeSlots) - 1
	if err := i.events.add(s.out.sock, i.freeSlots[last]); err != nil {
		return err
	}
	s.sock, s.slot, i.freeSlots = s.out.sock, i.freeSlots[last], i.freeSlots[:last]
	s.answering = true // so that its first frame is a lone one
	if i.streams[s.slot] = s; i.open == 0 {
		i.latest = s
	}
	if i.open++; i.open == 1 && i.board.keepalive.interval > 0 {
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
	if i.open--; s == i.latest {
		favoured := i.favoured
		if i.latest, i.favoured = nil, false; favoured {
			return nil
		}
	}
	return i.events.remove(sock)
}

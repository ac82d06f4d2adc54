package tcp

import (
	"sync"
	"sync/atomic"
)

// An arrival is the end of a handshake: for an endpoint's stream, or for the
// outbox of a connection to the interface.
type arrival struct {
	stream *stream
	out    *outbox
	err    error
}

// arrivals passes them from any goroutine to the worker.
type arrivals struct {
	any  atomic.Bool
	wake func()
	mu   sync.Mutex
	list []arrival
}

func (a *arrivals) add(next arrival) {
	a.mu.Lock()
	a.list = append(a.list, next)
	a.any.Store(true)
	a.mu.Unlock()
	a.wake()
}

func (a *arrivals) take() []arrival {
	a.mu.Lock()
	defer a.mu.Unlock()
	list := a.list
	a.list = nil
	a.any.Store(false)
	return list
}

// awakeReads is how many reads without a sleep show that the worker is polling.
const awakeReads = 32

func (i *iface) Progress() (events int) {
	i.progressing = true
	if i.parsing != nil {
		i.parse()
		events++
	}
	if i.arrivals.any.Load() {
		events += i.welcome()
	}
	if i.open > 0 {
		n := i.poll()
		if events += n; n > 0 && i.watched {
			i.countAwake()
		}
	}
	events += i.serviceActive(false)
	i.progressing = false
	return events
}

func (i *iface) poll() (events int) {
	if s := i.streams[i.lastSlot]; i.open == 1 && s != nil && !s.wantsRoom {
		return s.receive() // asking first would only add a system call
	}
	for _, e := range i.events.poll() {
		slot, readable, writable := decodeEvent(e)
		s := i.streams[slot]
		if s == nil {
			continue
		}
		if i.lastSlot = slot; readable {
			events += s.receive()
		}
		if writable && !s.ended {
			events += s.roomCame()
		}
	}
	return events
}

// countAwake hides the event set from a worker that has stopped sleeping, since
// while it is watched each packet wakes a thread of the Go runtime.
func (i *iface) countAwake() {
	if i.awake++; i.awake > awakeReads {
		_ = i.watch(false) // a failure leaves it watched, which is only slower
	}
}

func (i *iface) serviceActive(sleeping bool) (events int) {
	for range i.active.Len() {
		s := i.active.Pop()
		s.listed = false
		events += s.service(sleeping)
	}
	return events
}

func (i *iface) Arm() bool {
	i.awake = 0
	i.serviceActive(true)
	if err := i.watch(true); err != nil {
		return false // the worker polls instead
	}
	return i.active.Len() == 0 && i.parsing == nil && !i.arrivals.any.Load()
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

// welcome starts to poll the sockets whose handshakes have ended.
func (i *iface) welcome() int {
	list := i.arrivals.take()
	for _, a := range list {
		s := a.stream
		if s == nil {
			s = i.newStream(nil, a.out)
		}
		if a.err == nil && !s.ended {
			a.err = i.adopt(s)
		}
		if a.err != nil {
			s.fail(a.err)
		}
	}
	return len(list)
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
	i.streams[s.slot] = s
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
	i.open--
	return i.events.remove(sock)
}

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
		events += i.poll()
	}
	events += i.serviceActive(false)
	i.progressing = false
	return events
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
	i.rejoin()
	i.serviceActive(true)
	if err := i.watch(true); err != nil {
		return false // the worker polls instead
	}
	return i.active.Len() == 0 && i.parsing == nil && !i.arrivals.any.Load()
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

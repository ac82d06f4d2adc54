package udproto

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/netio/poller"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// A directory finds sessions by their peer's incarnation. It is all that a
// worker shares with its sentry. Only the worker writes, so it reads unlocked.
type directory struct {
	mu       sync.Mutex
	sessions map[uint64]*session
	closed   bool
}

func (d *directory) add(s *session) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.sessions[s.peer.incarnation] = s
}

func (d *directory) establish(s *session, remote token) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s.remote = remote
}

func (d *directory) remove(s *session) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.sessions, s.peer.incarnation)
}

func (d *directory) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
}

// report answers a hello as the worker's sessions stand.
func (d *directory) report(h *hello) status {
	d.mu.Lock()
	defer d.mu.Unlock()
	answer := h.answer(conditionAlive)
	switch s := d.sessions[h.from.incarnation]; {
	case h.token == 0:
	case s == nil || s.local != h.token:
		answer.condition = conditionForgotten
	case s.remote == h.sender:
		answer.ack, answer.kind = s.expected.Load(), kindStatus|flagAcks
	}
	if d.closed {
		answer.condition = conditionClosed
	}
	return answer
}

// A sentry answers hellos on a link of its own, so that peers can tell a busy
// worker from a dead one, and learn what it had received before it got busy.
// Peers turn to it only when the worker does not answer, so it mostly sleeps,
// and the worker's data path needs no lock.
type sentry struct {
	link        Link
	directory   *directory
	incarnation uint64
	clock       clock
	routes      map[ibpath.Address]Route
	routesSince time.Duration
	packet      [statusSize]byte

	poller   *poller.Poller // nil in a simulation
	stopping atomic.Bool
	running  sync.WaitGroup
}

const (
	maxSentryRoutes = 256
	// sentryRouteLife bounds how long a changed route goes unnoticed.
	sentryRouteLife = 2 * time.Second
)

type pollerWaiter struct{ *poller.Poller }

func (w pollerWaiter) Watch(fd int) error   { return w.Add(fd) }
func (w pollerWaiter) Unwatch(fd int) error { return w.Remove(fd) }

func openSentry(backend Backend) (*sentry, error) {
	p, err := poller.New()
	if err != nil {
		return nil, err
	}
	link, err := backend.OpenLink(RoleSentry, pollerWaiter{p})
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	s := newSentry(link)
	s.poller = p
	return s, nil
}

func newSentry(link Link) *sentry { return &sentry{link: link, routes: map[ibpath.Address]Route{}} }

// start runs the sentry until close, or until its link fails. In that case the
// worker's link, which is on the same device, reports the failure.
func (s *sentry) start() {
	s.running.Go(func() {
		for !s.stopping.Load() {
			n, err := s.serve()
			if err == nil && n == 0 && s.link.Arm() {
				err = s.poller.Sleep()
			}
			if err != nil {
				return
			}
		}
	})
}

// serve answers the hellos that have arrived, and returns how many packets had.
func (s *sentry) serve() (int, error) {
	packets, err := s.link.Receive()
	for _, packet := range packets {
		h, ok := parseHello(packet)
		if !ok {
			continue
		}
		answer := h.answer(conditionStale)
		if h.target == s.incarnation {
			answer = s.directory.report(&h)
		}
		if route := s.routeTo(h.from.port); route != nil && route.Send(h.from.qpn, answer.encode(&s.packet)) {
			s.link.Ring()
		}
	}
	return len(packets), err
}

func (s *sentry) routeTo(port ibpath.Address) Route {
	if now := s.clock.now(); len(s.routes) == maxSentryRoutes || now-s.routesSince > sentryRouteLife {
		s.closeRoutes()
		s.routesSince = now
	}
	route := s.routes[port]
	if route == nil {
		var err error
		route, err = s.link.Route(port)
		if err != nil {
			return nil
		}
		s.routes[port] = route
	}
	return route
}

func (s *sentry) closeRoutes() {
	for _, route := range s.routes {
		route.Close()
	}
	clear(s.routes)
}

func (s *sentry) close() error {
	if s.poller != nil {
		s.stopping.Store(true)
		s.poller.Wake()
		s.running.Wait()
	}
	s.closeRoutes()
	err := s.link.Close()
	if s.poller != nil {
		err = errors.Join(err, s.poller.Close())
	}
	return err
}

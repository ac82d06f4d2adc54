//go:build linux

package shm

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/netio/accept"
	"github.com/gouct/gouct/internal/netio/local"
	"github.com/gouct/gouct/internal/netio/poller"
	"github.com/gouct/gouct/ucs"
)

// A connection is the socket and the segment of one channel.
type connection struct {
	fd      int
	side    side
	segment segment    // nil until an accepted socket has said hello
	memory  *mem.Block // of segment
	slot    int

	greeted bool        // a hello or a welcome has come
	asking  atomic.Bool // a request awaits its answer
}

func (c *connection) release() {
	closeFDs(c.fd)
	unmap(c.memory)
}

// An event is a note for the worker, or with err the end of a connection.
type event struct {
	connection *connection
	note       note
	fds        []int
	bell       bell // the sender's, of a hello or a welcome
	err        error
}

// openBell turns the first two descriptors into the sender's bell.
func (e *event) openBell() error {
	page, err := mapForeign(e.fds[0], bellSize, true)
	if err != nil {
		return err
	}
	closeFDs(e.fds[0])
	e.bell, e.fds = newBell(page, e.fds[1]), e.fds[2:]
	return nil
}

func (e *event) release() {
	closeFDs(e.fds...)
	e.bell.close()
}

// A switchboard is the goroutine that serves an interface's sockets, so that
// Progress need not, and so that peers can connect and map memory
// while the worker is busy.
type switchboard struct {
	domain *domain
	bell   *bell
	wake   func()

	epoll     int
	poller    *poller.Poller
	listeners []int
	path      string // of the socket in the Directory
	closing   atomic.Bool
	stopped   sync.WaitGroup

	news atomic.Bool // there are events

	mu        sync.Mutex
	watched   map[int]*connection
	strangers []*connection          // accepted, and yet to say hello
	callers   map[uint64]*connection // for each open endpoint, the one that has dialed it, or nil
	events    []*event
	freeSlots []int
	slots     int // handed out so far
}

var errTooManyChannels = fmt.Errorf("shm: %w", &ucs.LimitError{What: "the number of an interface's connections", Need: maxChannels + 1, Limit: maxChannels})

// start listens as self. If it fails, the switchboard still needs close.
func (s *switchboard) start(self name) (err error) {
	s.watched, s.callers = map[int]*connection{}, map[uint64]*connection{}
	s.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	s.poller, err = poller.New()
	if err != nil {
		return err
	}
	if err := errors.Join(s.poller.Add(s.epoll), s.addListener(local.Listen(self.abstract()))); err != nil {
		return err
	}
	if dir := s.domain.config.Directory; dir != "" {
		s.path, err = filepath.Abs(filepath.Join(dir, self.file()))
		if err != nil {
			return err
		}
		if err := s.addListener(local.Listen(s.path)); err != nil {
			return fmt.Errorf("shm's Directory %q must exist, be writable and have a path of up to 67 bytes: %w", dir, err)
		}
	}
	s.stopped.Go(s.run)
	return nil
}

func (s *switchboard) addListener(fd int, err error) error {
	if err != nil {
		return err
	}
	s.listeners = append(s.listeners, fd)
	return s.poll(fd)
}

func (s *switchboard) poll(fd int) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(s.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}))
}

func (s *switchboard) watch(c *connection) error {
	err := s.poll(c.fd)
	if err == nil {
		s.watched[c.fd] = c
	}
	return err
}

func (s *switchboard) unwatch(c *connection) {
	if s.watched[c.fd] == c {
		delete(s.watched, c.fd)
		_ = unix.EpollCtl(s.epoll, unix.EPOLL_CTL_DEL, c.fd, nil) // it was added
	}
}

func (s *switchboard) run() {
	for s.poller.Sleep() == nil && !s.closing.Load() {
		if !s.serveReady() {
			time.Sleep(accept.Pause) // until descriptors are free
		}
	}
}

// serveReady serves the sockets that have something now. The worker may call it too.
func (s *switchboard) serveReady() bool {
	var ready [64]unix.EpollEvent
	n, _ := unix.EpollWait(s.epoll, ready[:], 0) // if it is interrupted, Sleep returns again
	return n <= 0 || s.serve(ready[:n])
}

func (s *switchboard) serve(ready []unix.EpollEvent) (ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ok = true
	for _, e := range ready {
		if c := s.watched[int(e.Fd)]; c != nil {
			s.read(c)
		} else if slices.Contains(s.listeners, int(e.Fd)) {
			ok = s.accept(int(e.Fd)) && ok
		}
	}
	return ok
}

// accept takes what is waiting, and returns false if the system refuses.
func (s *switchboard) accept(listener int) bool {
	for range maxChannels {
		fd, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if err != nil {
			return errors.Is(err, unix.EAGAIN)
		}
		c := &connection{fd: fd, side: acceptor}
		if peer, err := local.Credentials(fd); err != nil || !s.domain.config.AnyUser && !local.IsSameUser(peer) || s.watch(c) != nil {
			c.release()
			continue
		}
		s.strangers = append(s.strangers, c)
		s.read(c)
		if len(s.strangers) > accept.MaxStrangers { // a dialer says hello at once, so the oldest is a stray
			s.turnAway(s.strangers[0], farewellResources)
		}
	}
	return true
}

// read handles one note. Whatever else waits makes the socket ready again.
func (s *switchboard) read(c *connection) {
	n, fds, err := receiveNote(c.fd)
	if errors.Is(err, unix.EAGAIN) {
		return
	}
	if err == nil {
		e := &event{connection: c, note: n, fds: fds}
		err = s.handle(e)
		if err == nil {
			return
		}
		e.release()
	}
	switch {
	case c.segment != nil:
		s.end(c, err)
	case errors.Is(err, ucs.ErrStale):
		s.turnAway(c, farewellNoEndpoint)
	case errors.Is(err, ucs.ErrProtocol):
		s.turnAway(c, farewellProtocol)
	default:
		s.turnAway(c, farewellResources)
	}
}

func (s *switchboard) handle(e *event) error {
	c, kind := e.connection, e.note.Kind
	switch {
	case kind == noteGoodbye:
		return farewellErrors[e.note.Reason]
	case c.side == acceptor && !c.greeted && kind == noteHello:
		return s.greet(e)
	case c.side == acceptor && c.greeted && kind == noteRequest:
		if err := s.domain.grant(c.fd, e.note.Key); errors.Is(err, unix.EAGAIN) {
			return violation("requests without reading the answers")
		}
	case c.side == acceptor && c.greeted && kind == noteKnock:
		s.bell.ring(c.slot)
	case c.side == dialer && !c.greeted && kind == noteWelcome:
		if err := e.openBell(); err != nil {
			return err
		}
		c.greeted = true
		s.post(e)
	case c.side == dialer && c.greeted && (kind == noteGrant || kind == noteDenial) && c.asking.Swap(false):
		s.post(e)
	default:
		return violation("a note of kind %d out of turn", kind)
	}
	return nil
}

// greet answers a hello, once it has all that the worker needs to read the ring.
func (s *switchboard) greet(hello *event) (err error) {
	c, endpoint := hello.connection, hello.note.Endpoint
	if caller, open := s.callers[endpoint]; endpoint != 0 && (!open || caller != nil) {
		return ucs.ErrStale
	}
	if err := hello.openBell(); err != nil {
		return err
	}
	memory, err := mapForeign(hello.fds[0], segmentSize, true)
	if err != nil {
		return err
	}
	c.slot, err = s.takeSlot()
	if err != nil {
		unmap(memory)
		return err
	}
	closeFDs(hello.fds...)
	hello.fds = nil
	c.memory, c.segment, c.greeted = memory, memory.Bytes(), true
	if endpoint != 0 {
		s.callers[endpoint] = c
	}
	s.strangers = slices.DeleteFunc(s.strangers, func(other *connection) bool { return other == c })
	s.domain.admit(c)
	welcome := note{
		Kind: noteWelcome, Slot: uint16(c.slot),
		LedgerAt: mem.Addr(s.domain.ledger.Bytes()), BellAt: mem.Addr(s.bell.page),
	}
	err = sendNote(c.fd, welcome, s.bell.memory.FD(), s.bell.eventfd, s.domain.ledger.FD())
	s.post(hello) // even if the dialer has gone: it may have left messages
	if err != nil {
		s.end(c, err)
	}
	return nil
}

func (s *switchboard) takeSlot() (slot int, err error) {
	if last := len(s.freeSlots) - 1; last >= 0 {
		slot, s.freeSlots = s.freeSlots[last], s.freeSlots[:last]
		return slot, nil
	}
	if s.slots == maxChannels {
		return 0, errTooManyChannels
	}
	s.slots++
	return s.slots - 1, nil
}

func (s *switchboard) turnAway(c *connection, why farewell) {
	s.strangers = slices.DeleteFunc(s.strangers, func(other *connection) bool { return other == c })
	s.unwatch(c)
	_ = sendNote(c.fd, note{Kind: noteGoodbye, Reason: why}) // it may have gone
	c.release()
}

// end tells the worker that a connection is over.
func (s *switchboard) end(c *connection, err error) {
	if errors.Is(err, io.EOF) {
		err = errPeerDied
	}
	s.unwatch(c)
	if c.side == dialer {
		// The worker must first hear of what the same peer sent the other way.
		for _, listener := range s.listeners {
			s.accept(listener)
		}
		for _, stranger := range slices.Clone(s.strangers) {
			s.read(stranger)
		}
	}
	s.post(&event{connection: c, err: err})
}

func (s *switchboard) post(e *event) {
	s.events = append(s.events, e)
	s.news.Store(true)
	s.wake()
}

// The rest is for the worker.

// next returns the oldest event, if there is one.
func (s *switchboard) next() (e *event, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ok = len(s.events) > 0
	if ok {
		e, s.events = s.events[0], s.events[1:]
	} else {
		s.events = nil
		s.news.Store(false)
	}
	return e, ok
}

// expect lets one peer dial an endpoint.
func (s *switchboard) expect(endpoint uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.callers[endpoint] = nil
}

// revoke undoes expect. A caller that has been welcomed but that the worker has not
// adopted yet loses its access now, since the worker may not run for a long time.
func (s *switchboard) revoke(endpoint uint64, adopted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.callers[endpoint]; c != nil && !adopted {
		atomics.StoreFenced(c.segment.word(acceptor, gone), 1)
		_ = sendNote(c.fd, note{Kind: noteGoodbye, Reason: farewellNoEndpoint}) // it may have gone
	}
	delete(s.callers, endpoint)
}

// call takes over a dialed connection, and says hello with its segment.
func (s *switchboard) call(c *connection, hello note, segmentFD int) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.slot, err = s.takeSlot()
	if err != nil {
		return err
	}
	hello.Kind, hello.Slot = noteHello, uint16(c.slot)
	err = sendNote(c.fd, hello, s.bell.memory.FD(), s.bell.eventfd, segmentFD)
	if err != nil {
		err = fmt.Errorf("%w: %w", ucs.ErrUnreachable, err)
	} else {
		err = s.watch(c)
	}
	if err != nil {
		s.freeSlots = append(s.freeSlots, c.slot)
	}
	return err
}

// hangUp ends a connection that has a segment. The goodbye counts even if a child
// process holds a copy of the socket.
func (s *switchboard) hangUp(c *connection, why farewell) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unwatch(c)
	s.freeSlots = append(s.freeSlots, c.slot)
	_ = sendNote(c.fd, note{Kind: noteGoodbye, Reason: why}) // it may have gone
	if c.side == acceptor {
		s.domain.dismiss(c)
	} else {
		c.release()
	}
}

// close comes after the worker has hung up on all connections that it knows.
func (s *switchboard) close() (err error) {
	if s.poller != nil {
		s.closing.Store(true)
		s.poller.Wake()
		s.stopped.Wait()
		err = s.poller.Close()
	}
	if len(s.listeners) > 1 {
		_ = os.Remove(s.path) // the directory may have gone first
	}
	for _, fd := range s.listeners {
		_ = unix.Shutdown(fd, unix.SHUT_RDWR) // in case a child process holds a copy
		closeFDs(fd)
	}
	for len(s.strangers) > 0 {
		s.turnAway(s.strangers[0], farewellClosed)
	}
	for _, e := range s.events {
		e.release()
		if e.err == nil && e.note.Kind == noteHello {
			s.hangUp(e.connection, farewellClosed)
		}
	}
	closeFDs(s.epoll)
	return err
}

// abandon makes the worker's next Progress end a connection.
func (s *switchboard) abandon(c *connection, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.end(c, err)
}

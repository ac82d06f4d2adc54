package poller

import (
	"errors"

	"golang.org/x/sys/unix"
)

// A Notifier watches many descriptors on one goroutine, each for one event at a time.
type Notifier struct {
	epoll
	notify func(fd int)
	done   chan struct{}
}

// NewNotifier returns a Notifier that calls notify for each event. A call may still come for a
// descriptor that has just been removed.
func NewNotifier(notify func(fd int)) (*Notifier, error) {
	e, err := newEpoll()
	if err != nil {
		return nil, err
	}
	n := &Notifier{e, notify, make(chan struct{})}
	go func() {
		defer close(n.done)
		_ = n.conn.Read(n.deliver) // until the file is closed
	}()
	return n, nil
}

func (n *Notifier) deliver(uintptr) (done bool) {
	var events [64]unix.EpollEvent
	for {
		count, err := unix.EpollWait(n.fd, events[:], 0)
		for _, event := range events[:max(count, 0)] {
			n.notify(int(event.Fd))
		}
		if count < len(events) && !errors.Is(err, unix.EINTR) {
			return false
		}
	}
}

// Add watches a new descriptor for the first of some epoll events.
func (n *Notifier) Add(fd int, events uint32) error {
	return n.control(unix.EPOLL_CTL_ADD, fd, events|unix.EPOLLONESHOT)
}

// Rearm is Add for a descriptor that has been added before.
func (n *Notifier) Rearm(fd int, events uint32) error {
	return n.control(unix.EPOLL_CTL_MOD, fd, events|unix.EPOLLONESHOT)
}

// Close returns after the last call of notify.
func (n *Notifier) Close() error {
	err := n.file.Close()
	<-n.done
	return err
}

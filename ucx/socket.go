package ucx

import (
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/poller"
	"github.com/gouct/gouct/internal/netio/rawio"
)

// The peer's kernel answers these probes, so a process that is only paused survives.
var keepalive = net.KeepAliveConfig{Enable: true, Idle: 10 * time.Second, Interval: 2 * time.Second, Count: 5}

// takeSocket closes conn, and returns the socket that it had.
func takeSocket(conn net.Conn) (rawio.Socket, error) {
	defer func() { _ = conn.Close() }()
	if err := conn.(*net.TCPConn).SetKeepAliveConfig(keepalive); err != nil {
		return -1, err
	}
	return rawio.Take(conn)
}

// A watcher wakes the goroutines of links whose sockets are ready. A socket is
// watched for one event at a time, and only while nobody polls it.
type watcher struct {
	notifier *poller.Notifier

	mu    sync.Mutex
	links map[rawio.Socket]*link
}

func newWatcher() (w *watcher, err error) {
	w = &watcher{links: map[rawio.Socket]*link{}}
	w.notifier, err = poller.NewNotifier(w.wake)
	if err != nil {
		return nil, err
	}
	return w, nil
}

func (w *watcher) wake(fd int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l := w.links[rawio.Socket(fd)]; l != nil {
		l.watched.Store(0)
		l.wake.raise()
	}
}

func (w *watcher) add(l *link) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	err := w.notifier.Add(int(l.socket), 0)
	if err == nil {
		w.links[l.socket] = l
	}
	return err
}

// watch wakes the link once, when its socket can be read or written.
func (w *watcher) watch(l *link, read, write bool) {
	var events uint32
	if read {
		events |= unix.EPOLLIN
	}
	if write {
		events |= unix.EPOLLOUT
	}
	if events&^l.watched.Load() == 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.links[l.socket] == l {
		events |= l.watched.Or(events)
		if err := w.notifier.Rearm(int(l.socket), events); err != nil {
			l.fail(err)
		}
	}
}

// remove closes the link's socket.
func (w *watcher) remove(l *link) {
	w.mu.Lock()
	delete(w.links, l.socket)
	w.mu.Unlock()
	// Neither call can fail in a way that leaves anything to do. The first is for
	// a child process that holds the socket between its fork and its exec.
	_ = w.notifier.Remove(int(l.socket))
	_ = unix.Close(int(l.socket))
}

func (w *watcher) close() error { return w.notifier.Close() }

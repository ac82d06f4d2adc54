package ucx

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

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
	fd    int
	file  *os.File // the same epoll instance, in the netpoller
	ended chan struct{}

	mu    sync.Mutex
	links map[rawio.Socket]*link
}

func newWatcher() (*watcher, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(os.NewSyscallError("fcntl", err), unix.Close(fd))
	}
	w := &watcher{fd: fd, file: os.NewFile(uintptr(fd), "epoll"), ended: make(chan struct{}), links: map[rawio.Socket]*link{}}
	raw, err := w.file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, w.file.Close())
	}
	go func() {
		defer close(w.ended)
		_ = raw.Read(w.deliver) // until the file is closed
	}()
	return w, nil
}

func (w *watcher) deliver(uintptr) (stop bool) {
	var events [64]unix.EpollEvent
	for {
		n, err := unix.EpollWait(w.fd, events[:], 0)
		w.mu.Lock()
		for _, event := range events[:max(n, 0)] {
			if l := w.links[rawio.Socket(event.Fd)]; l != nil {
				l.watched.Store(0)
				l.wake.raise()
			}
		}
		w.mu.Unlock()
		if n < len(events) && !errors.Is(err, unix.EINTR) {
			return false
		}
	}
}

func (w *watcher) control(op int, s rawio.Socket, events uint32) error {
	event := unix.EpollEvent{Events: events | unix.EPOLLONESHOT, Fd: int32(s)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(w.fd, op, int(s), &event))
}

func (w *watcher) add(l *link) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	err := w.control(unix.EPOLL_CTL_ADD, l.socket, 0)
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
		if err := w.control(unix.EPOLL_CTL_MOD, l.socket, events); err != nil {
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
	_ = w.control(unix.EPOLL_CTL_DEL, l.socket, 0)
	_ = unix.Close(int(l.socket))
}

func (w *watcher) close() error {
	err := w.file.Close()
	<-w.ended
	return err
}

package fabric

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A lookout watches the sockets of a device's links on one goroutine. One for each link
// would take a quarter of the memory of a quiet connection.
type lookout struct {
	epoll int
	file  *os.File // the same, for the netpoller
	done  chan struct{}

	mu     sync.Mutex
	alarms map[int]func() // by descriptor
}

func newLookout() (*lookout, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(epoll, true); err != nil {
		return nil, errors.Join(os.NewSyscallError("fcntl", err), unix.Close(epoll))
	}
	o := &lookout{epoll: epoll, file: os.NewFile(uintptr(epoll), "epoll"), done: make(chan struct{}), alarms: map[int]func(){}}
	conn, err := o.file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, o.file.Close())
	}
	go func() {
		defer close(o.done)
		_ = conn.Read(o.soundAlarms) // until the file is closed
	}()
	return o, nil
}

func (o *lookout) soundAlarms(uintptr) (done bool) {
	var events [16]unix.EpollEvent
	for {
		n, err := unix.EpollWait(o.epoll, events[:], 0)
		if n <= 0 && !errors.Is(err, unix.EINTR) {
			return false
		}
		for _, e := range events[:max(n, 0)] {
			o.mu.Lock()
			alarm := o.alarms[int(e.Fd)]
			o.mu.Unlock()
			if alarm != nil {
				alarm()
			}
		}
	}
}

// add has alarm called once fd is readable or has ended. The alarm may be a false one.
func (o *lookout) add(fd int, alarm func()) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	err := unix.EpollCtl(o.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT, Fd: int32(fd)})
	if err == nil {
		o.alarms[fd] = alarm
	}
	return err
}

// remove comes before fd is closed.
func (o *lookout) remove(fd int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.alarms, fd)
	_ = unix.EpollCtl(o.epoll, unix.EPOLL_CTL_DEL, fd, nil) // fails only if add has
}

func (o *lookout) close() error {
	err := o.file.Close()
	<-o.done
	return err
}

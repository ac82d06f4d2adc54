package poller

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// An epoll is an epoll instance that is itself watched by the netpoller.
type epoll struct {
	fd   int
	file *os.File
	conn syscall.RawConn
}

func newEpoll() (epoll, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return epoll{}, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return epoll{}, errors.Join(os.NewSyscallError("fcntl", err), unix.Close(fd))
	}
	file := os.NewFile(uintptr(fd), "epoll")
	conn, err := file.SyscallConn()
	if err != nil {
		return epoll{}, errors.Join(err, file.Close())
	}
	return epoll{fd, file, conn}, nil
}

func (e *epoll) control(op, fd int, events uint32) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(e.fd, op, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)}))
}

// Remove undoes Add.
func (e *epoll) Remove(fd int) error { return e.control(unix.EPOLL_CTL_DEL, fd, 0) }

package tcp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/raceorder"
)

var errUnsupported error

func portTaken(err error) bool { return errors.Is(err, unix.EADDRINUSE) }

// A socket is a non-blocking descriptor that Go's netpoller does not know. Its
// calls are raw, since they never sleep: the scheduler would only hand a long
// copy's processor to another thread, and buffers may be on the stack.
type socket int

const noSocket socket = -1

// takeSocket returns a descriptor of conn's socket that outlives conn.
func takeSocket(conn net.Conn) (socket, error) {
	plain, ok := conn.(syscall.Conn)
	if !ok {
		return noSocket, fmt.Errorf("a %T is not a socket", conn)
	}
	raw, err := plain.SyscallConn()
	if err != nil {
		return noSocket, err
	}
	var fd int
	var dupErr error
	if err := raw.Control(func(old uintptr) { fd, dupErr = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) }); err != nil {
		return noSocket, err
	}
	if dupErr != nil {
		return noSocket, os.NewSyscallError("fcntl", dupErr)
	}
	socket(fd).uncork()
	return socket(fd), nil
}

// transferred turns the result of a call into bytes moved: none if it would block.
func transferred(call string, n uintptr, errno syscall.Errno) (int, error) {
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN, unix.EINTR:
		return 0, nil
	}
	return 0, os.NewSyscallError(call, errno)
}

func sendFlags(more bool) uintptr {
	if more {
		return unix.MSG_NOSIGNAL | unix.MSG_DONTWAIT | unix.MSG_MORE
	}
	return unix.MSG_NOSIGNAL | unix.MSG_DONTWAIT
}

// uncork sends what was waiting for more, and turns off Nagle's algorithm. It fails
// only on a socket that is not TCP, which has neither.
func (s socket) uncork() { _ = unix.SetsockoptInt(int(s), unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) }

func (s socket) send(b []byte, more bool) (int, error) {
	raceorder.Release()
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(s), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)), sendFlags(more), 0, 0)
	return transferred("send", n, errno)
}

func (s socket) sendParts(parts [][]byte, more bool) (int, error) {
	var iov [maxParts]unix.Iovec
	for i, part := range parts {
		iov[i].Base = unsafe.SliceData(part)
		iov[i].SetLen(len(part))
	}
	msg := unix.Msghdr{Iov: &iov[0]}
	msg.SetIovlen(len(parts))
	raceorder.Release()
	n, _, errno := syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(s), uintptr(unsafe.Pointer(&msg)), sendFlags(more))
	return transferred("sendmsg", n, errno)
}

// receive fills first, which may be empty, and then second.
func (s socket) receive(first, second []byte) (int, error) {
	var n uintptr
	var errno syscall.Errno
	if len(first) == 0 {
		n, _, errno = syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(s), uintptr(unsafe.Pointer(&second[0])), uintptr(len(second)), unix.MSG_DONTWAIT, 0, 0)
	} else {
		iov := [2]unix.Iovec{{Base: &first[0]}, {Base: &second[0]}}
		iov[0].SetLen(len(first))
		iov[1].SetLen(len(second))
		msg := unix.Msghdr{Iov: &iov[0], Iovlen: 2}
		n, _, errno = syscall.RawSyscall(unix.SYS_RECVMSG, uintptr(s), uintptr(unsafe.Pointer(&msg)), unix.MSG_DONTWAIT)
	}
	if errno == 0 {
		raceorder.Acquire()
	}
	if n == 0 && errno == 0 {
		return 0, io.EOF
	}
	return transferred("recv", n, errno)
}

// shutdown makes receive end after the bytes that are there. It fails only if
// that is so already.
func (s socket) shutdown() { _ = unix.Shutdown(int(s), unix.SHUT_RDWR) }

// close sends what is corked and drops unread bytes first, since with any left the
// kernel resets the connection and forgets what it has yet to send.
func (s socket) close() error {
	_, _, _ = syscall.RawSyscall(unix.SYS_SHUTDOWN, uintptr(s), unix.SHUT_WR, 0)
	_, _, _ = syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(s), 0, 1<<30, unix.MSG_TRUNC|unix.MSG_DONTWAIT, 0, 0)
	return os.NewSyscallError("close", unix.Close(int(s)))
}

// An eventSet tells which sockets are ready, at a cost that does not grow with
// the quiet ones.
type eventSet struct {
	fd    int
	ready [64]event
}

type event = unix.EpollEvent

func (e *eventSet) open() (err error) {
	e.fd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	return os.NewSyscallError("epoll_create1", err)
}

func (e *eventSet) close() error { return os.NewSyscallError("close", unix.Close(e.fd)) }

func (e *eventSet) control(op int, s socket, slot int, events uint32) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(e.fd, op, int(s), &event{Events: events, Fd: int32(slot)}))
}

func (e *eventSet) add(s socket, slot int) error {
	return e.control(unix.EPOLL_CTL_ADD, s, slot, unix.EPOLLIN)
}

func (e *eventSet) change(s socket, slot int, writable bool) error {
	if writable {
		return e.control(unix.EPOLL_CTL_MOD, s, slot, unix.EPOLLIN|unix.EPOLLOUT)
	}
	return e.control(unix.EPOLL_CTL_MOD, s, slot, unix.EPOLLIN)
}

func (e *eventSet) remove(s socket) error { return e.control(unix.EPOLL_CTL_DEL, s, 0, 0) }

func (e *eventSet) poll() []event {
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.fd), uintptr(unsafe.Pointer(&e.ready)), uintptr(len(e.ready)), 0, 0, 0)
	if errno != 0 {
		return nil // interrupted
	}
	return e.ready[:n]
}

func decodeEvent(e event) (slot int, readable, writable bool) {
	return int(e.Fd), e.Events&^unix.EPOLLOUT != 0, e.Events&unix.EPOLLOUT != 0
}

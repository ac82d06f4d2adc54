package tcp

import (
	"errors"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/rawio"
)

var errUnsupported error

func portTaken(err error) bool { return errors.Is(err, unix.EADDRINUSE) }

// A socket is a rawio.Socket, on the systems that have those.
type socket int

const noSocket socket = -1

// takeSocket returns a descriptor of conn's socket that outlives conn.
func takeSocket(conn net.Conn) (socket, error) {
	s, err := rawio.Take(conn)
	if err != nil {
		return noSocket, err
	}
	socket(s).uncork()
	return socket(s), nil
}

// uncork sends what was waiting for more, and turns off Nagle's algorithm.
func (s socket) uncork() { rawio.Push(int(s)) }

func (s socket) send(b []byte, more bool) (int, error) { return rawio.Socket(s).Write(b, more) }

func (s socket) sendParts(parts [][]byte, more bool) (int, error) {
	return rawio.Socket(s).WriteParts(parts, more)
}

func (s socket) receive(first, second []byte) (int, error) {
	return rawio.Socket(s).Read(first, second)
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

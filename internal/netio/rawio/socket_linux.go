package rawio

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/raceorder"
)

// A Socket is a non-blocking stream socket that its owner polls. It is kept out of Go's
// netpoller, which would wake a thread for each packet even while a goroutine is polling for it.
// A call that would block moves no bytes, and returns no error. Buffers may be on the stack.
type Socket int

// Take returns a descriptor of conn's socket that outlives conn. The netpoller forgets the
// socket when conn is closed.
func Take(conn net.Conn) (Socket, error) {
	plain, ok := conn.(syscall.Conn)
	if !ok {
		return -1, fmt.Errorf("a %T is not a socket", conn)
	}
	raw, err := plain.SyscallConn()
	if err != nil {
		return -1, err
	}
	fd := -1
	closed := raw.Control(func(old uintptr) { fd, err = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) })
	return Socket(fd), errors.Join(closed, os.NewSyscallError("fcntl", err))
}

// Read fills first, which may be empty, and then second.
func (s Socket) Read(first, second []byte) (int, error) {
	var n int
	var errno syscall.Errno
	if len(first) == 0 {
		n, errno = received(receiveOne(int(s), second))
	} else {
		n, errno = Receive(int(s), nil, first, second)
	}
	if n == 0 && errno == 0 {
		return 0, io.EOF
	}
	return n, failure("recv", errno)
}

// Write returns how many bytes the socket took. With more, TCP may keep a packet that is not full
// until the next Write or Push.
func (s Socket) Write(b []byte, more bool) (int, error) {
	raceorder.Release()
	n, errno := result(sendOne(int(s), b, flagsFor(more)))
	return n, failure("send", errno)
}

// MaxParts is how many parts one call takes.
const MaxParts = 128

// WriteParts is Write for one or more parts, which follow each other.
func (s Socket) WriteParts(parts [][]byte, more bool) (int, error) {
	if len(parts) == 1 {
		return s.Write(parts[0], more)
	}
	var vector [MaxParts]unix.Iovec
	parts = parts[:min(len(parts), MaxParts)]
	for i, part := range parts {
		vector[i] = iovec(part)
	}
	n, errno := sendVector(int(s), vector[:len(parts)], flagsFor(more))
	return n, failure("sendmsg", errno)
}

func flagsFor(more bool) uintptr {
	if more {
		return sendFlags | unix.MSG_MORE
	}
	return sendFlags
}

func failure(call string, errno syscall.Errno) error {
	if errno == 0 || errno == unix.EAGAIN || errno == unix.EINTR {
		return nil
	}
	return os.NewSyscallError(call, errno)
}

// WakeAt sets how many bytes must have come before a sleeper is woken. A Read takes fewer all
// the same, and lowering the number wakes for those that are there.
func (s Socket) WakeAt(bytes int) {
	_ = unix.SetsockoptInt(int(s), unix.SOL_SOCKET, unix.SO_RCVLOWAT, bytes) // every open socket has it
}

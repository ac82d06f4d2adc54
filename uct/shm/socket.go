//go:build linux

package shm

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// hungUp reports whether the other end of a socket has been closed.
func hungUp(fd int) bool {
	poll := []unix.PollFd{{Fd: int32(fd)}}
	n, _ := unix.Poll(poll, 0) // a signal interrupts it only if nothing is ready
	return n > 0 && poll[0].Revents&unix.POLLHUP != 0
}

// sendNote sends a note and descriptors without waiting.
func sendNote(fd int, n note, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	return os.NewSyscallError("sendmsg", unix.Sendmsg(fd, n.encode(), rights, nil, unix.MSG_NOSIGNAL))
}

// receiveNote returns the next note, with descriptors that the caller must close.
// Its error is unix.EAGAIN if there is none yet, and io.EOF if none will come.
func receiveNote(fd int) (n note, fds []int, err error) {
	data, control := make([]byte, noteSize+1), make([]byte, unix.CmsgSpace(4*maxNoteFDs))
	size, controlSize, flags, _, err := unix.Recvmsg(fd, data, control, unix.MSG_CMSG_CLOEXEC)
	if errors.Is(err, unix.ECONNRESET) { // reported once, ahead of what the peer did send
		return receiveNote(fd)
	}
	if err != nil {
		return n, nil, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlSize]) // the kernel wrote them
	for i := range messages {
		more, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, more...)
	}
	switch {
	case size == 0:
		err = io.EOF
	case flags&unix.MSG_CTRUNC != 0 && len(fds) < maxNoteFDs:
		err = os.NewSyscallError("receiving descriptors", unix.EMFILE)
	default:
		n, err = decodeNote(data[:size], len(fds))
	}
	if err != nil {
		closeFDs(fds...)
		return n, nil, err
	}
	return n, fds, nil
}

func closeFDs(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd) // none has data left to write
	}
}

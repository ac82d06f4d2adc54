//go:build linux

package shm

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func connect(path string) (int, error) {
	fd, err := newSocket()
	if err != nil {
		return 0, err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: path}); err != nil {
		closeFDs(fd)
		return 0, &os.PathError{Op: "connect", Path: path, Err: err}
	}
	return fd, nil
}

func listen(path string) (int, error) {
	if len(path) >= len(unix.RawSockaddrUnix{}.Path) {
		return 0, &os.PathError{Op: "listen", Path: path, Err: unix.ENAMETOOLONG}
	}
	fd, err := newSocket()
	if err != nil {
		return 0, err
	}
	if err = unix.Bind(fd, &unix.SockaddrUnix{Name: path}); err == nil {
		err = unix.Listen(fd, maxChannels)
	}
	if err != nil {
		closeFDs(fd)
		return 0, &os.PathError{Op: "listen", Path: path, Err: err}
	}
	return fd, nil
}

// listenInDirectory listens at path, after removing the sockets that killed
// processes have left beside it.
func listenInDirectory(path string) (int, error) {
	dir := filepath.Dir(path)
	entries, _ := os.ReadDir(dir) // listening reports a bad directory
	for _, e := range entries {
		if e.Type() != os.ModeSocket || !strings.HasPrefix(e.Name(), socketPrefix) || !strings.HasSuffix(e.Name(), socketSuffix) {
			continue
		}
		if fd, err := connect(filepath.Join(dir, e.Name())); err == nil {
			closeFDs(fd)
		} else if errors.Is(err, unix.ECONNREFUSED) {
			_ = os.Remove(filepath.Join(dir, e.Name())) // it may be another user's
		}
	}
	// The socket gets its name only once it listens, or others would remove it.
	early := strings.TrimSuffix(path, socketSuffix) + ".init"
	fd, err := listen(early)
	if err != nil {
		return 0, err
	}
	// The peer's credentials decide who gets in, as they do for an abstract socket.
	if err = os.Chmod(early, 0o666); err == nil {
		err = os.Rename(early, path)
	}
	if err != nil {
		closeFDs(fd)
		return 0, errors.Join(err, os.Remove(early))
	}
	return fd, nil
}

// credentials returns who is at the other end, as this process's namespaces see them.
func credentials(fd int) (*unix.Ucred, error) {
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return peer, os.NewSyscallError("getsockopt", err)
}

func isSameUser(peer *unix.Ucred) bool {
	return int(peer.Uid) == os.Geteuid() && int(peer.Uid) != anonymousUser()
}

// anonymousUser returns the id under which this user namespace shows every user
// that it lacks, or -1 if it has them all.
var anonymousUser = sync.OnceValue(func() int {
	users, err := os.ReadFile("/proc/self/uid_map")
	if err != nil || bytes.Contains(users, []byte("4294967295")) {
		return -1
	}
	text, _ := os.ReadFile("/proc/sys/kernel/overflowuid")
	if id, err := strconv.Atoi(string(bytes.TrimSpace(text))); err == nil {
		return id
	}
	return 65534
})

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

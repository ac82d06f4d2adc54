// Package local makes the unix sockets over which processes of one host set up shared
// memory. They are non-blocking, and keep the bounds of messages.
package local

import (
	"bytes"
	"errors"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const socketPrefix, socketSuffix = "gouct-", ".sock"

// SocketFile returns the name of the file for a socket whose name starts with "gouct-".
func SocketFile(name string) string { return name + socketSuffix }

func closeFD(fd int) { _ = unix.Close(fd) } // none has data left to write

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

// Connect returns a socket that is connected to the one at path.
func Connect(path string) (int, error) {
	fd, err := newSocket()
	if err != nil {
		return 0, err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: path}); err != nil {
		closeFD(fd)
		return 0, &os.PathError{Op: "connect", Path: path, Err: err}
	}
	return fd, nil
}

// ConnectAll returns a socket for each of the paths at which something listens. A path at
// which nothing does costs one system call.
func ConnectAll(paths []string) (sockets []int) {
	for len(paths) > 0 {
		fd, err := newSocket()
		if err != nil {
			break
		}
		found := slices.IndexFunc(paths, func(path string) bool { return unix.Connect(fd, &unix.SockaddrUnix{Name: path}) == nil })
		if found < 0 {
			closeFD(fd)
			break
		}
		sockets, paths = append(sockets, fd), paths[found+1:]
	}
	return sockets
}

// A StandIn is a unix socket that carries one handshake in place of a TCP connection. It
// gives that connection's addresses, and stays open for the next handshake.
type StandIn struct {
	*net.UnixConn
	Local, Remote net.Addr
	// Prefix leaves in one message with the first bytes of the handshake. Unread is what has
	// been read of the handshake already.
	Prefix, Unread []byte
	// Await, if set, is called before each sleep for the peer's answer. It may poll with try,
	// and reports whether that has made the sleep needless.
	Await func(try func() bool) bool
}

// LocalAddr returns Local.
func (s *StandIn) LocalAddr() net.Addr { return s.Local }

// RemoteAddr returns Remote.
func (s *StandIn) RemoteAddr() net.Addr { return s.Remote }

// Close does nothing.
func (*StandIn) Close() error { return nil }

func listen(path string) (int, error) {
	if len(path) >= len(unix.RawSockaddrUnix{}.Path) {
		return 0, &os.PathError{Op: "listen", Path: path, Err: unix.ENAMETOOLONG}
	}
	fd, err := newSocket()
	if err != nil {
		return 0, err
	}
	if err = unix.Bind(fd, &unix.SockaddrUnix{Name: path}); err == nil {
		err = unix.Listen(fd, math.MaxInt32)
	}
	if err != nil {
		closeFD(fd)
		return 0, &os.PathError{Op: "listen", Path: path, Err: err}
	}
	return fd, nil
}

// Listen returns a socket that listens at path: an abstract name, which starts with @, or
// a SocketFile in some directory. It removes the sockets that killed processes have left there.
func Listen(path string) (int, error) {
	if strings.HasPrefix(path, "@") {
		return listen(path)
	}
	dir := filepath.Dir(path)
	entries, _ := os.ReadDir(dir) // listening reports a bad directory
	for _, e := range entries {
		if e.Type() != os.ModeSocket || !strings.HasPrefix(e.Name(), socketPrefix) || !strings.HasSuffix(e.Name(), socketSuffix) {
			continue
		}
		if fd, err := Connect(filepath.Join(dir, e.Name())); err == nil {
			closeFD(fd)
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
		closeFD(fd)
		return 0, errors.Join(err, os.Remove(early))
	}
	return fd, nil
}

// Credentials returns who is at the other end, as this process's namespaces see them.
func Credentials(fd int) (*unix.Ucred, error) {
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	return peer, os.NewSyscallError("getsockopt", err)
}

// IsSameUser reports whether a peer is known to run as this process's user.
func IsSameUser(peer *unix.Ucred) bool {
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

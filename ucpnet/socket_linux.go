package ucpnet

import (
	"net/netip"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/rawio"
)

// control calls f with a socket's descriptor, unless it is closed.
func control(socket syscall.Conn, f func(fd int)) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}

func isReadable(fd int) bool { return rawio.Poll(fd, unix.POLLIN)&unix.POLLIN != 0 }

func closeFD(fd int) { _ = unix.Close(fd) } // none has data left to write

// bind binds a socket of ip's family.
func bind(fd int, ip netip.Addr, port uint16) error {
	if ip.Is4() {
		return os.NewSyscallError("bind", unix.Bind(fd, &unix.SockaddrInet4{Addr: ip.As4(), Port: int(port)}))
	}
	return os.NewSyscallError("bind", unix.Bind(fd, &unix.SockaddrInet6{Addr: ip.As16(), Port: int(port)}))
}

// boundSocket returns a socket of a kind on a free port of ip.
func boundSocket(kind int, ip netip.Addr) (int, error) {
	family := unix.AF_INET6
	if ip.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, os.NewSyscallError("socket", err)
	}
	if err := bind(fd, ip, 0); err != nil {
		closeFD(fd)
		return 0, err
	}
	return fd, nil
}

// isLocal reports whether a connection to ip stays in this network namespace.
func isLocal(ip netip.Addr) bool {
	if ip.IsLoopback() || ip.IsUnspecified() {
		return true
	}
	fd, err := boundSocket(unix.SOCK_DGRAM, ip)
	if err == nil {
		closeFD(fd)
	}
	return err == nil
}

func wildcardFor(ip netip.Addr) netip.Addr {
	if ip.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// A reservation holds a TCP port. A dialer must announce its port before it connects, and
// servers tell their clients apart by port even when the socket is long gone.
type reservation struct {
	port     uint16
	wildcard netip.Addr
	fd       int
	released atomic.Bool
	cleanup  runtime.Cleanup
}

// reserve takes a free port for a connection to ip.
func reserve(ip netip.Addr) (*reservation, error) {
	fd, err := boundSocket(unix.SOCK_STREAM, wildcardFor(ip))
	if err != nil {
		return nil, err
	}
	r := &reservation{wildcard: wildcardFor(ip), fd: fd}
	r.cleanup = runtime.AddCleanup(r, closeFD, fd)
	name, _ := unix.Getsockname(fd) // cannot fail on this socket
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		r.port = uint16(name.Port)
	case *unix.SockaddrInet6:
		r.port = uint16(name.Port)
	}
	return r, nil
}

// share binds the socket that will connect to the port too.
func (r *reservation) share(fd int) error {
	defer runtime.KeepAlive(r)
	for _, socket := range [...]int{r.fd, fd} {
		if err := unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	return bind(fd, r.wildcard, r.port)
}

// release may be called twice, or on nil.
func (r *reservation) release() {
	if r != nil && !r.released.Swap(true) {
		r.cleanup.Stop()
		closeFD(r.fd)
	}
}

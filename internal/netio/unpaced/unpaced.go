// Package unpaced makes TCP connections that are not paced while they stay on this
// host, where there is no network to be fair to and pacing costs a timer for each
// segment. Connections to other hosts keep the system's congestion control.
//
// BBR turns a socket's pacing on for good as its handshake ends, which is before a
// listener knows the peer. So where BBR is the default, every socket starts with
// Reno, and gets BBR back if its peer turns out to be elsewhere.
//
// The connections are *net.TCPConn, without keepalive or multipath.
package unpaced

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
)

// reno is always built in and allowed.
const reno = "reno"

// Dial connects to a host and port.
func Dial(ctx context.Context, address string) (net.Conn, error) {
	var system displaced
	dialer := net.Dialer{KeepAlive: -1, Control: system.displace}
	dialer.SetMultipathTCP(false)
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err == nil {
		system.restore(conn)
	}
	return conn, err
}

// Listen listens on a host and port.
func Listen(address string) (net.Listener, error) {
	l := new(listener)
	config := net.ListenConfig{KeepAlive: -1, Control: l.system.displace}
	config.SetMultipathTCP(false)
	var err error
	if l.Listener, err = config.Listen(context.Background(), "tcp", address); err != nil {
		return nil, err
	}
	return l, nil
}

type listener struct {
	net.Listener
	system displaced
}

func (l *listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.system.restore(conn)
	}
	return conn, err
}

// displaced is the algorithm that Reno stands in for, if any. A dialer may try two
// addresses at once.
type displaced struct{ name atomic.Pointer[string] }

func (d *displaced) displace(_, _ string, socket syscall.RawConn) error {
	return socket.Control(func(fd uintptr) {
		if name := congestion(fd); strings.HasPrefix(name, "bbr") {
			d.name.Store(&name)
			setCongestion(fd, reno)
		}
	})
}

func (d *displaced) restore(conn net.Conn) {
	name := d.name.Load()
	if name == nil || staysOnHost(conn) {
		return
	}
	// These fail only on a closed connection.
	if socket, err := conn.(*net.TCPConn).SyscallConn(); err == nil {
		_ = socket.Control(func(fd uintptr) {
			if congestion(fd) == reno { // else the route has named its own
				setCongestion(fd, *name)
			}
		})
	}
}

func staysOnHost(conn net.Conn) bool {
	local, _ := conn.LocalAddr().(*net.TCPAddr)
	remote, _ := conn.RemoteAddr().(*net.TCPAddr)
	return local != nil && remote != nil && (remote.IP.IsLoopback() || remote.IP.Equal(local.IP))
}

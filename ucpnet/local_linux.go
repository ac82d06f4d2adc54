package ucpnet

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/accept"
	"github.com/gouct/gouct/internal/netio/local"
)

// On one host the side channel is a unix socket. Each listener takes one of its port's
// abstract names, which reach as far as the network namespace, and may keep a file in the
// Directory too. A dialer asks all that it finds.

// maxSiblings is how many listeners of one port can be found in a network namespace.
const maxSiblings = 16

// maxMessage is more than a question and the start of ucp's handshake take.
const maxMessage = 1 << 10

// listenersStarted tells dialers that what they know of this process's ports is out of date.
var listenersStarted atomic.Uint64

var otherUser = newObstacle(sharedMemory, "other_user", "the listener runs as another user, and AnyUser is not set at both ends")

func namePrefix(port uint16) string { return "gouct-net-" + strconv.Itoa(int(port)) + "-" }

func abstractNames(port uint16) []string {
	names, prefix := make([]string, maxSiblings), "@"+namePrefix(port)
	for i := range names {
		names[i] = prefix + strconv.Itoa(i)
	}
	return names
}

func isSameUser(conn *net.UnixConn) (same bool) {
	control(conn, func(fd int) {
		peer, err := local.Credentials(fd)
		same = err == nil && local.IsSameUser(peer)
	})
	return same
}

// adopt turns a descriptor into a connection or listener, and closes it.
func adopt[Socket any](fd int, open func(*os.File) (Socket, error)) (Socket, error) {
	file := os.NewFile(uintptr(fd), "ucpnet")
	defer func() { _ = file.Close() }() // it has been copied
	return open(file)
}

func (u *upgradingListener) listenLocally() {
	defer listenersStarted.Add(1)
	port := canonical(u.Addr()).Port()
	var err error
	for _, name := range abstractNames(port) {
		err = u.listenAt(name)
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if u.config.Directory != "" {
		err = errors.Join(err, u.listenAt(filepath.Join(u.config.Directory, local.SocketFile(namePrefix(port)+rand.Text()[:8]))))
	}
	if err != nil {
		u.config.logger().Warn("ucpnet: some peers of this host will stay on TCP", "error", err)
	}
}

func (u *upgradingListener) listenAt(path string) error {
	fd, err := local.Listen(path)
	if err != nil {
		return err
	}
	socket, err := adopt(fd, net.FileListener)
	if err != nil {
		return err
	}
	u.tasks.Go(func() { accept.Loop(u.ctx, socket, u.serveLocal, nil) })
	u.tasks.Go(func() {
		<-u.ctx.Done()
		_ = socket.Close() // it has no data
		if !strings.HasPrefix(path, "@") {
			_ = os.Remove(path) // the next listener there clears what is left
		}
	})
	return nil
}

// serveLocal answers the questions of one dial, and then serves as its shortcut.
func (u *upgradingListener) serveLocal(ctx context.Context, socket net.Conn, heard func()) {
	side := socket.(*net.UnixConn)
	defer func() { _ = side.Close() }() // every answer has left
	sameUser := isSameUser(side)
	if !sameUser && !u.config.AnyUser {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 20*u.config.patience())
	defer cancel()
	context.AfterFunc(ctx, func() { _ = side.SetDeadline(longAgo) }) // it may be closed by then

	first, ok := readQuestion(side)
	if !ok || first.verb != announce {
		return
	}
	heard()
	defer u.answer(question{verb: withdraw, nonce: first.nonce, from: first.from})
	_, _ = side.Write(u.answer(first).encode()) // the next read fails too
	second, ok := readQuestion(side)
	if !ok || second.verb != claim {
		return
	}
	verdict := u.answer(second)
	if verdict == yes && sameUser && !u.hasSiblings() {
		verdict = yesAndAgain
	}
	_, _ = side.Write(verdict.encode()) // a dialer that has gone resets its connection
	if verdict == yesAndAgain {
		u.serveShortcut(ctx, side, second)
	}
}

// serveShortcut takes further connections like the one that was claimed.
func (u *upgradingListener) serveShortcut(ctx context.Context, side *net.UnixConn, claimed question) {
	to, from := net.TCPAddrFromAddrPort(claimed.to), net.TCPAddrFromAddrPort(claimed.from)
	message := make([]byte, maxMessage)
	for ctx.Err() == nil {
		n, _ := side.Read(message) // an error leaves it short
		q, ok := parseQuestion(message[:n])
		if !ok || q.verb != again || u.isFull() {
			return
		}
		if u.upgrade(&local.StandIn{UnixConn: side, Local: to, Remote: withPort(from, q.from.Port()), Unread: message[questionSize:n]}) != nil {
			return
		}
	}
}

func readQuestion(side *net.UnixConn) (question, bool) {
	var b [questionSize]byte
	n, _ := side.Read(b[:]) // an error leaves it short
	return parseQuestion(b[:n])
}

// hasSiblings reports whether the kernel may spread the port's connections over sockets.
func (u *upgradingListener) hasSiblings() bool {
	shared := true
	control(u.socket, func(fd int) {
		on, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT)
		shared = on != 0 || err != nil
	})
	return shared
}

func (u *upgradingListener) isFull() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return len(u.ready) >= maxReady
}

// A localChannel is the dialer's end of a unix socket.
type localChannel struct {
	*net.UnixConn
	sameUser bool
}

// findLocal returns a channel to each listener of this host that may be at an address.
func findLocal(config *Config, to netip.AddrPort) (found []channel, why *obstacle) {
	var paths []string
	if isLocal(to.Addr()) {
		paths = abstractNames(to.Port())
	} else if config.Directory != "" {
		entries, err := os.ReadDir(config.Directory)
		if err != nil {
			return nil, &obstacle{sharedMemory, "directory", err}
		}
		entries = slices.DeleteFunc(entries, func(e os.DirEntry) bool { return !strings.HasPrefix(e.Name(), namePrefix(to.Port())) })
		for _, e := range entries {
			paths = append(paths, filepath.Join(config.Directory, e.Name()))
		}
	}
	why = plainPeer
	for _, fd := range local.ConnectAll(paths) {
		conn, err := adopt(fd, net.FileConn)
		if err != nil {
			why = &obstacle{sharedMemory, "resources", err}
			continue
		}
		c := &localChannel{UnixConn: conn.(*net.UnixConn)}
		c.sameUser = isSameUser(c.UnixConn)
		if c.sameUser || config.AnyUser {
			found = append(found, c)
		} else {
			why = otherUser
			c.close()
		}
	}
	return found, why
}

func (c *localChannel) transport() string { return sharedMemory }

func (c *localChannel) ask(ctx context.Context, q question) (answer, error) {
	defer context.AfterFunc(ctx, func() { _ = c.SetDeadline(longAgo) })() // it may be closed by then
	var b [answerSize]byte
	n, err := c.Write(q.encode())
	if err == nil {
		n, err = c.Read(b[:])
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return no, fmt.Errorf("the listener did not answer: %w", context.Cause(ctx))
	}
	if err != nil {
		return no, err
	}
	return parseAnswer(b[:n]), nil
}

// close withdraws the announcement too.
func (c *localChannel) close() { _ = c.Close() } // every question has been answered or given up

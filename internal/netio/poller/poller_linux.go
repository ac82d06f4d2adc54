// Package poller parks a goroutine in Go's netpoller until one of a set of
// descriptors is readable or another goroutine wakes it.
package poller

import (
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Poller has one sleeper at a time. Wake is safe from any goroutine.
type Poller struct {
	fd    int // an epoll instance, itself watched by the netpoller
	file  *os.File
	conn  syscall.RawConn
	ready func(uintptr) bool // isReady, bound once so that Sleep allocates nothing

	parked          bool
	sleeping, woken atomic.Bool
}

// New returns a Poller that watches nothing.
func New() (*Poller, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(os.NewSyscallError("fcntl", err), unix.Close(fd))
	}
	p := &Poller{fd: fd, file: os.NewFile(uintptr(fd), "epoll")}
	p.ready = p.isReady
	if p.conn, err = p.file.SyscallConn(); err != nil {
		return nil, errors.Join(err, p.file.Close())
	}
	return p, nil
}

// Add makes Sleep return for as long as fd is readable.
func (p *Poller) Add(fd int) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN}))
}

// Remove undoes Add.
func (p *Poller) Remove(fd int) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, unix.EPOLL_CTL_DEL, fd, nil))
}

// Sleep returns when a descriptor is readable or Wake has been called since the
// last Sleep. It may also return early.
func (p *Poller) Sleep() error {
	if err := p.file.SetReadDeadline(time.Time{}); err != nil {
		return err
	}
	p.sleeping.Store(true)
	var err error
	if !p.woken.Load() {
		p.parked = false
		err = p.conn.Read(p.ready)
	}
	p.sleeping.Store(false)
	p.woken.Store(false)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil
	}
	return err
}

// isReady runs once before parking, because the netpoller reports only new
// events, and once after.
func (p *Poller) isReady(uintptr) bool {
	if p.parked {
		return true
	}
	p.parked = true
	var event [1]unix.EpollEvent
	n, err := unix.EpollWait(p.fd, event[:], 0)
	return n > 0 || err != nil
}

// Wake ends the current Sleep, or else the next.
func (p *Poller) Wake() {
	p.woken.Store(true)
	if p.sleeping.Load() {
		// An expired deadline readies the sleeper without a system call. The
		// only failure is a closed Poller, which has no sleeper.
		_ = p.file.SetReadDeadline(time.Unix(1, 0))
	}
}

// Close releases the Poller.
func (p *Poller) Close() error { return p.file.Close() }

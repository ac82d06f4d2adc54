// Package poller parks a goroutine in Go's netpoller until one of a set of
// descriptors is readable or another goroutine wakes it, or reports their events to a callback.
package poller

import (
	"errors"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A Poller has one sleeper at a time. Wake is safe from any goroutine.
type Poller struct {
	epoll
	ready func(uintptr) bool // isReady, bound once so that Sleep allocates nothing

	parked          bool
	sleeping, woken atomic.Bool
}

// New returns a Poller that watches nothing.
func New() (*Poller, error) {
	e, err := newEpoll()
	if err != nil {
		return nil, err
	}
	p := &Poller{epoll: e}
	p.ready = p.isReady
	return p, nil
}

// Add makes Sleep return for as long as fd is readable.
func (p *Poller) Add(fd int) error { return p.control(unix.EPOLL_CTL_ADD, fd, unix.EPOLLIN) }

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

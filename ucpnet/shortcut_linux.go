package ucpnet

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/netio/local"
	"github.com/gouct/gouct/internal/wait"
)

// A place is what a program dials.
type place struct{ network, address string }

// A shortcut is a unix socket to the listener that a TCP connection has just reached.
type shortcut struct {
	place         place
	side          *net.UnixConn
	local, remote net.Addr // of that connection
	expired       bool     // under the lock of its shortcuts
	spinner       wait.Spinner

	// Taking and freeing a port cost a sixth of a short connection, so a dial does both for
	// its neighbours while it waits for the listener.
	nextPort  *reservation
	spentPort atomic.Pointer[reservation]
	closed    atomic.Bool
}

// shortcuts are those of a dialer that no dial is using.
type shortcuts struct {
	mu   sync.Mutex
	idle []*shortcut
}

// maxShortcuts bounds the descriptors that a burst of dials leaves open.
const maxShortcuts = 64

func (all *shortcuts) add(place place, side *net.UnixConn, local, remote net.Addr) {
	s := &shortcut{place: place, side: side, local: local, remote: remote}
	all.put(s)
	time.AfterFunc(shortcutTime, func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		s.expired = true
		if i := slices.Index(all.idle, s); i >= 0 {
			all.idle = slices.Delete(all.idle, i, i+1)
			s.close()
		}
	})
}

func (all *shortcuts) put(s *shortcut) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if s.expired || len(all.idle) == maxShortcuts {
		s.close()
	} else {
		all.idle = append(all.idle, s)
	}
}

func (all *shortcuts) take(place place) *shortcut {
	all.mu.Lock()
	defer all.mu.Unlock()
	for i, s := range slices.Backward(all.idle) {
		if s.place == place {
			all.idle = slices.Delete(all.idle, i, i+1)
			return s
		}
	}
	return nil
}

func (s *shortcut) close() {
	_ = s.side.Close() // it has no data of the program's
	s.closed.Store(true)
	s.nextPort.release()
	s.spentPort.Swap(nil).release()
}

func (s *shortcut) spend(port *reservation) {
	s.spentPort.Swap(port).release()
	if s.closed.Load() {
		s.spentPort.Swap(nil).release()
	}
}

func (s *shortcut) takePort() (*reservation, error) {
	if port := s.nextPort; port != nil {
		s.nextPort = nil
		return port, nil
	}
	return reserve(canonical(s.remote).Addr())
}

// await uses the time that the listener takes to answer.
func (s *shortcut) await(try func() bool) bool {
	s.spentPort.Swap(nil).release()
	s.nextPort, _ = s.takePort() // takePort tries again when it is needed
	return s.spinner.SpinIfIdle(try)
}

// takeShortcut returns nil if there is none, or it has failed. The caller then dials as usual.
func (d *Dialer) takeShortcut(ctx context.Context, place place) net.Conn {
	s := d.upgrades.shortcuts.take(place)
	if s == nil {
		return nil
	}
	port, err := s.takePort()
	if err != nil {
		s.close()
		return nil
	}
	ctx, cancel := step(ctx, d.Config.patience())
	defer cancel()
	conn, err := d.upgrades.upgrader.Client(ctx, &local.StandIn{
		UnixConn: s.side, Local: withPort(s.local, port.port), Remote: s.remote, Await: s.await,
		Prefix: question{verb: again, from: netip.AddrPortFrom(port.wildcard, port.port)}.encode(),
	})
	if err != nil {
		s.close()
		port.release()
		return nil
	}
	d.upgrades.shortcuts.put(s)
	return &fastConn{conn, func() { s.spend(port) }}
}

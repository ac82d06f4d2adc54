package tcp

import (
	"cmp"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/gouct/gouct/internal/netio/liveness"
	"github.com/gouct/gouct/ucs"
)

// Each side sends a heartbeat once an interval, and watches for the acknowledgement of
// the peer's kernel. That still comes while the peer is busy or stopped.
const (
	defaultInterval = 5 * time.Second
	// minInterval leaves room for TCP's retransmissions, which take 200 ms.
	minInterval = 250 * time.Millisecond
)

type keepalive struct {
	interval time.Duration // zero if off
}

func newKeepalive(configured time.Duration) keepalive {
	switch {
	case configured < 0:
		return keepalive{}
	case configured == 0:
		return keepalive{defaultInterval}
	}
	return keepalive{min(max(configured, minInterval), 24*time.Hour)}
}

func (k keepalive) peerTimeout() time.Duration { return (liveness.Checks + 1) * k.interval }

// probeInterval is the interval, even with keepalive off.
func (k keepalive) probeInterval() time.Duration { return cmp.Or(k.interval, defaultInterval) }

// patience is how long a dial may take, and a stranger may stay silent.
func (k keepalive) patience() time.Duration { return liveness.Checks * k.probeInterval() }

// limitHandshake lets a handshake wait for as long as the peer's host answers.
func (k keepalive) limitHandshake(conn net.Conn) error {
	if plain, ok := conn.(syscall.Conn); ok {
		raw, err := plain.SyscallConn()
		if err != nil {
			return err
		}
		return raw.Control(func(fd uintptr) { liveness.LimitHandshake(int(fd), k.probeInterval()) })
	}
	return nil
}

// checkPeers runs once an interval while there are streams.
func (i *iface) checkPeers() {
	k := i.board.keepalive
	for _, s := range i.streams {
		switch {
		case s == nil:
		case s.liveness.Gone(int(s.sock), k.interval):
			s.fail(fmt.Errorf("%w: its host has not answered for %v", ucs.ErrPeerFailed, k.patience()))
		default:
			s.out.probe()
		}
	}
	if i.open > 0 {
		i.peerCheck.Reset(k.interval)
	}
}

package tcp

import (
	"fmt"
	"time"

	"github.com/gouct/gouct/ucs"
)

// Each side asks the other for a heartbeat, which a timer sends whether or not
// the worker runs. The kernel's keepalive would not do: a relay or a frozen
// process still acknowledges.
const (
	defaultInterval = 5 * time.Second
	// minInterval leaves room for TCP's retransmissions, which take 200 ms.
	minInterval = 250 * time.Millisecond
	// silentIntervals is how many whole intervals a peer may stay silent. A live
	// one is heard in every two.
	silentIntervals = 4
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

func (k keepalive) peerTimeout() time.Duration { return (silentIntervals + 1) * k.interval }

// patience limits each step of a handshake, even with keepalive off.
func (k keepalive) patience() time.Duration {
	if k.interval == 0 {
		return silentIntervals * defaultInterval
	}
	return silentIntervals * k.interval
}

// checkPeers runs once an interval while there are streams. It counts intervals
// rather than time, so a worker that was away does not blame its peers.
func (i *iface) checkPeers() {
	for _, s := range i.streams {
		if s == nil {
			continue
		}
		if s.silence++; s.silence > silentIntervals && !s.sock.readable() {
			s.fail(fmt.Errorf("%w: nothing was heard from it for %v", ucs.ErrPeerFailed, i.board.keepalive.patience()))
		}
	}
	if i.open > 0 {
		i.peerCheck.Reset(i.board.keepalive.interval)
	}
}

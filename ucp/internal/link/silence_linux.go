package link

import (
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// keepaliveProbes is how many probes in a row a host may leave unanswered.
const keepaliveProbes = 4

// A silenceCheck finds out that the peer's host is gone. It listens to the peer's
// kernel, so a process that is stopped or slow is never taken for dead.
//
// TCP's keepalive does this for an idle connection. With data outstanding the kernel
// would retransmit for a quarter of an hour, and TCP_USER_TIMEOUT would also end a
// connection whose reader has only paused.
type silenceCheck struct {
	limit     time.Duration // zero if off
	suspected bool
}

func (c *silenceCheck) start(conn *net.TCPConn, interval time.Duration) {
	c.limit = keepaliveProbes * max(interval, 0)
	// A socket that refuses this is closed, and its next use says so.
	_ = conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: interval > 0, Idle: interval, Interval: interval, Count: keepaliveProbes})
}

func (c *silenceCheck) check(fd int) (again bool, err error) {
	if c.limit == 0 {
		return false, nil
	}
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return false, fmt.Errorf("ask for the state of the socket: %w", err)
	}
	silent := time.Duration(info.Last_ack_recv) * time.Millisecond
	// The probes of a full window grow minutes apart, and a peer's kernel answers at most
	// two a second. So a long silence after one of them means nothing.
	unanswered := info.Probes >= keepaliveProbes || info.Unacked > 0 && info.Last_data_sent <= info.Last_ack_recv
	// One look may fall between a probe and its answer, so it takes two.
	if unanswered && c.suspected && silent >= c.limit {
		return false, fmt.Errorf("its host has not answered for %v: %w", silent.Round(time.Second), unix.ETIMEDOUT)
	}
	c.suspected = unanswered
	return info.Unacked > 0 || info.Notsent_bytes > 0, nil
}

package liveness

import (
	"time"

	"golang.org/x/sys/unix"
)

func stateOf(fd int) state {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil { // not TCP, so its end will be reported
		return state{}
	}
	heard := min(info.Last_ack_recv, info.Last_data_recv)
	return state{
		silence: time.Duration(heard) * time.Millisecond,
		// A host that has no room answers a segment without taking it.
		owesAck: info.Unacked > 0 && info.Last_data_sent <= heard,
		probes:  int(info.Probes),
		busy:    info.Unacked > 0 || info.Notsent_bytes > 0,
	}
}

// LimitHandshake has the kernel end the connection once the peer's host has been silent
// for Checks intervals. It is for a socket that is not monitored yet, and that sends
// too little to shut a window. These options fail only on a socket that is not TCP.
func LimitHandshake(fd int, interval time.Duration) {
	seconds := int(min(max(interval, time.Second), time.Hour).Seconds())
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int((Checks * interval).Milliseconds()))
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
}

// Prepare readies a socket for a Monitor, and undoes LimitHandshake.
//
// It also keeps the kernel's probes of a shut window about an interval apart. Before
// Linux 6.15 they back off to two minutes, which a host that goes while its window is
// shut adds to the time that Gone takes.
func Prepare(fd int, interval time.Duration) {
	const tcpRTOMaxMS = 44
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 0)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 0)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, tcpRTOMaxMS, int(min(max(interval, minProbeGap), 2*time.Minute).Milliseconds()))
}

// minProbeGap also caps the wait before a retransmission, and the kernel gives up after
// 15 of those. So it must be long enough for that to outlast an ordinary outage.
const minProbeGap = 5 * time.Second

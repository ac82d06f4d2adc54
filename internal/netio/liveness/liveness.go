// Package liveness tells a TCP peer whose host is gone from one that is only paused.
//
// The kernel of a paused process still acknowledges what it is sent, even once its
// window is shut. TCP_USER_TIMEOUT will not do, because it also ends a connection
// whose window has stayed shut, and the kernel's keepalive does not run while data
// is unacknowledged.
package liveness

import (
	"net"
	"time"
)

// Checks is for how many intervals the peer's host must be silent.
const Checks = 4

// A Monitor watches one socket. It can tell only while something awaits an answer. So either
// its owner sends a few bytes after each check if the socket is quiet, or it calls KeepAlive.
// The zero value is ready.
type Monitor struct {
	unanswered int // checks in a row
	keptAlive  bool
	busy       bool
}

// A state is what the kernel knows of a socket.
type state struct {
	silence time.Duration // since the peer's host was last heard
	owesAck bool          // for data
	probes  int           // in a row that it has not answered
	busy    bool          // data is unsent or unacknowledged
}

// KeepAlive leaves a quiet socket to the kernel, which ends it after Checks+1 intervals. Gone
// is then needed only after a write, and for as long as Busy says.
func (m *Monitor) KeepAlive(conn *net.TCPConn, interval time.Duration) {
	m.keptAlive = true
	// A socket that refuses this is closed, and its next use says so.
	_ = conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: interval > 0, Idle: interval, Interval: interval, Count: Checks})
}

// Gone is called once every interval, and reports whether the peer's host has stopped
// answering. A host that is gone is reported within Checks+1 intervals, or later if its
// window was shut.
func (m *Monitor) Gone(fd int, interval time.Duration) bool {
	// A host may skip one probe of its window, since it limits the rate of those answers.
	checks, probes, silence := Checks, 2, Checks*interval-interval/2
	if m.keptAlive {
		// The kernel has been asking all through the silence, so a second check only rules out
		// that the first fell just before an answer. Without Prepare, probes grow minutes apart.
		checks, probes, silence = 2, Checks, Checks*interval
	}
	s := stateOf(fd)
	m.busy = s.busy
	if !s.owesAck && s.probes < probes {
		m.unanswered = 0
		return false
	}
	m.unanswered++
	return m.unanswered >= checks && s.silence >= silence
}

// Busy reports whether the last check found data that the peer has not acknowledged.
func (m *Monitor) Busy() bool { return m.busy }

// Package liveness tells a TCP peer whose host is gone from one that is only paused.
//
// The kernel of a paused process still acknowledges what it is sent, even once its
// window is shut. TCP_USER_TIMEOUT will not do, because it also ends a connection
// whose window has stayed shut, and the kernel's keepalive does not run while data
// is unacknowledged.
package liveness

import "time"

// Checks is how many checks in a row must find the peer's host silent.
const Checks = 4

// A Monitor watches one socket. The zero value is ready.
type Monitor struct{ unanswered int }

// Gone is called once every interval, and reports whether the peer's host has stopped
// answering. It can tell only while something awaits an answer, so afterwards the
// caller sends a few bytes if the socket is quiet. A host that is gone is then
// reported within Checks+1 intervals, or two more if its window was shut.
func (m *Monitor) Gone(fd int, interval time.Duration) bool {
	silence := unansweredFor(fd)
	if silence == 0 {
		m.unanswered = 0
		return false
	}
	m.unanswered++
	return m.unanswered >= Checks && silence >= Checks*interval-interval/2
}

// Package connections checks, from outside package ucp, what its connections do
// when peers exit, stop, time out, run short or misbehave. A test of what a Conn
// shares with net.Conn also runs on a TCP socket, as its control.
//
// The tests are scaled down to take seconds. With GOUCT_SOAK set they run at full size.
package connections

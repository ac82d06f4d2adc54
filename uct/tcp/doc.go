// Package tcp is the transport over TCP, on IPv4 and IPv6. It offers every
// operation of package uct, and reaches any peer that a socket can. Nothing is
// encrypted, and whoever has an interface's address may connect to it.
//
// A lone message leaves at once. Messages that follow each other closely share
// a system call, and leave within about a millisecond even if the worker is
// never called again. Large payloads go straight between the socket and the
// user's buffer.
//
// Connecting and keepalive run on goroutines of the transport's own, so a peer
// that is busy elsewhere is not taken for dead. Puts, gets, atomics and flushes
// finish only while the target makes progress.
package tcp

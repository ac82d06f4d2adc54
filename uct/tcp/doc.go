// Package tcp is the transport over TCP, on IPv4 and IPv6. It offers every
// operation of package uct, and reaches any peer that a socket can. Nothing is
// encrypted, and whoever has an interface's address may connect to it.
//
// A lone message leaves at once. Messages that follow each other closely share
// a system call, and leave when the worker flushes, sleeps or finds that the
// burst has stopped, or after about a millisecond if it is never called again.
// Large payloads go straight between the socket and the
// user's buffer.
//
// A peer that is busy or stopped is not taken for dead, as long as its host
// answers. Puts, gets, atomics and flushes
// finish only while the target makes progress.
package tcp

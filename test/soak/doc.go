// Package soak mixes every operation, with checked payloads, on three hosts
// while those are killed, stopped and restarted, their links drop and their
// devices misbehave. docs/testing.md says how to run it.
//
// A director deals the faults and knows which connections may fail. On each host
// an actor holds one end of several connections, through uct, ucp, ucpnet or ucx,
// and each end runs lanes: loops that post operations and check their outcome. Host 0
// is never restarted, so whatever a fault leaks piles up there.
package soak

// Package ucp connects Go programs over the fastest transport that both reach:
// shared memory, RDMA or TCP.
//
// [Listen] and [Dial] take a host and port, as package net's do, and give a
// [Conn]. It is a net.Conn, and also carries tagged messages, active messages and
// access to the peer's [Memory]. A [Mesh] connects numbered peers on first use.
//
// Everything here is safe for any number of goroutines. A call that must wait
// polls the transport itself for some microseconds and then sleeps, so a busy
// connection makes no system call and an idle one uses no CPU. When a call
// returns, for whatever reason, nothing touches its buffer any more.
//
// Nothing is encrypted or authenticated: see docs/security.md.
//
// Package [github.com/gouct/gouct/ucp/core] has the same operations
// without blocking, for one goroutine.
package ucp

// Package ucp connects Go programs over the fastest transport that both reach: shared
// memory, RDMA or TCP.
//
// [Listen] and [Dial] take a host and port, as package net's do, and give a [Conn]. It is a
// net.Conn that behaves as a TCP socket does. It also carries calls ([Conn.Call]), tagged
// and active messages, and reads and writes of the peer's [Memory], singly or in a
// [Transfer]. A [Mesh] connects numbered peers on first use.
//
// Everything here is safe for any number of goroutines. When a call returns, for whatever
// reason, nothing touches its buffer any more, and what it has reported as sent is
// delivered even if the program exits next. A call that times out or is refused fails
// alone. An idle connection uses no CPU.
//
// Nothing is encrypted or authenticated unless [Config.TLS] is set: see docs/security.md.
//
// Package [github.com/gouct/gouct/ucp/core] has messages and remote access without
// blocking, for a runtime that polls.
package ucp

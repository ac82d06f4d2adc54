// Package ucp connects Go programs over the fastest transport that they share: shared
// memory within a host, RDMA between hosts whose network cards support it, and TCP
// otherwise.
//
// [Listen] and [Dial] take a host and port, as in package net, and produce a [Conn]. A
// Conn is a net.Conn that behaves like a TCP socket. It also carries:
//
//   - remote procedure calls ([Conn.Call]);
//   - tagged messages, which the receiver selects by a number ([Conn.Send],
//     [Conn.Recv]);
//   - active messages, which run a handler at the receiver ([Conn.SendActive]);
//   - reads and writes of the peer's [Memory], one at a time through a [Remote] or in
//     bulk through a [Transfer].
//
// A [Mesh] or a [Job] connects the members of a numbered group to each other.
//
// Everything in this package is safe for concurrent use. Once a call has returned, for
// whatever reason, the library no longer touches its buffer. Data that a call has
// reported as sent has left the process. A call that times out or is refused does not
// affect the connection or its other calls. An idle connection uses no CPU.
//
// Nothing is encrypted or authenticated unless [Config.TLS] is set: see docs/security.md.
// docs/tutorial.md is an introduction, and docs/ucp.md has the details.
//
// Package [github.com/gouct/gouct/ucp/core] has non-blocking messages and remote
// memory access, for runtimes that poll.
package ucp

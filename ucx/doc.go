// Package ucx talks to unmodified programs that are built on the C library UCX, such as
// those that use UCXX or NIXL. It speaks the wire protocol of UCX's UCP layer, and needs
// no cgo. It runs on Linux.
//
// A [Worker] corresponds to UCX's ucp_worker_h, and a [Conn] to its ucp_ep_h. You can
// connect either with a peer's worker address ([Worker.Connect]) or as client and server
// ([Worker.Dial], [Worker.Listen]). Messages travel over TCP. If both sides have RDMA
// cards, puts, gets and long messages use those.
//
// Calls block, and are safe for concurrent use. Once a call has returned, the library no
// longer touches its buffers. A send or put that returns its context's error may still
// take effect.
//
// Between two Go programs, use package ucp instead, which has shared memory, flow control
// and encryption. docs/ucx.md has the details, and docs/security.md explains what UCX's
// protocol leaves unprotected.
package ucx

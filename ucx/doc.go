// Package ucx talks to unmodified UCX programs, such as those built on UCXX or
// NIXL. It speaks the wire protocol of UCX's UCP layer, and needs no cgo.
//
// A [Worker] stands for a ucp_worker_h and a [Conn] for a ucp_ep_h. Connect with a
// peer's worker address ([Worker.Connect]), or as client and server ([Worker.Dial],
// [Worker.Listen]). Messages travel on TCP. Where both sides have RDMA cards,
// puts, gets and long messages travel on those.
//
// Calls block, and all are safe for any number of goroutines. Whenever a call
// returns, nothing touches its buffers any more. A send or a put that returns its
// context's error may still take effect.
//
// Between two Go programs use package ucp, which is faster and guards more. This
// package runs on Linux.
package ucx

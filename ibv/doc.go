// Package ibv implements verbs, the standard low-level API of RDMA network cards, in pure
// Go. It talks to Linux's drivers directly, without libibverbs or cgo. Most programs
// should use package ucp instead.
//
// A program sends and receives through a queue pair ([QP]), which is RDMA's equivalent of
// a socket. It posts work requests ([SendWR], [RecvWR]) to the queue pair, and the card
// reports each finished one as a work completion ([WC]) in a completion queue ([CQ]). The
// card can access only registered memory ([MR]), in the same protection domain ([PD]) as
// the queue pair. The steps are:
//
//   - [Open] a device, choose a [Port], and create a PD, a CQ and a QP.
//   - Register the buffers with [PD.Register], and post receives with [QP.PostRecv].
//   - Exchange [QP.Address] with the peer by any means and call [QP.Connect], or let
//     package rdmacm do both.
//   - Post sends, reads and writes with [QP.PostSend], and collect their completions
//     with [CQ.Poll] or [CQ.Wait].
//
// Everything is safe for concurrent use. Posting and polling allocate nothing and never
// block. An object refuses to close while another depends on it, and [Context.Close]
// closes all of them in the right order. Errors match those of package ucs,
// [errors.ErrUnsupported] or a system error.
//
// docs/verbs.md has the details, and docs/glossary.md explains the other abbreviations.
package ibv

// Package ibv is RDMA verbs in pure Go. It talks to Linux's drivers directly,
// with no libibverbs and no cgo.
//
// [Open] a device, choose a [Port], and make a [PD], a [CQ] and a [QP]. Send
// [QP.Address] to the peer by any means and [QP.Connect] to the peer's, or let
// package rdmacm do both. Register memory with [PD.Register], post work with
// [QP.PostRecv] and [QP.PostSend], and collect completions with [CQ.Poll] or
// [CQ.Wait].
//
// Everything is safe for concurrent use. Posting and polling allocate nothing
// and never block. An object refuses to close while another depends on it;
// [Context.Close] closes all of them in order. Errors match those of package
// ucs, [errors.ErrUnsupported] or a system error.
package ibv

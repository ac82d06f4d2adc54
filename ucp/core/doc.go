// Package core provides tagged messages, active messages, a byte stream and remote memory
// access without blocking. They can have any size, and run over any uct transport. It is
// for runtimes that do their own polling. Most programs should use package ucp, which
// adds connection set-up, blocking calls and safety for concurrent use.
//
// A [Worker], and everything that it owns, belongs to one goroutine at a time. Two
// endpoints connect by exchanging the bytes that [Endpoint.Offer] returns.
//
// The caller passes a [Request] to each operation, and must leave it and the buffer alone
// while it is Pending. An operation that cannot start yet waits in a queue, even if its
// endpoint is not connected, and [Worker.Progress] advances it. If the call itself
// returns an error, nothing has happened.
//
// Tagged messages, active messages and the stream each arrive in order. Each also has its
// own window, which limits how much the receiver buffers before the program asks for it.
// When one window is full, its sender waits and other traffic continues.
//
// An ordinary Go slice is copied through the transport's buffers, whereas a slice of a
// [Memory] moves without a copy. docs/core.md has the details.
package core

// Package core is the non-blocking half of ucp: tagged messages, active
// messages, a byte stream and remote memory access, of any size, over any uct
// transport. Most programs want package ucp, which adds connection set-up,
// blocking calls and safety for many goroutines.
//
// A [Worker] and all that it owns belong to one goroutine at a time. Two
// endpoints connect by exchanging what [Endpoint.Offer] returns. Each operation
// takes a [Request] of the caller's, and owns it and its buffer while it is
// Pending. An operation that cannot start waits in a queue, also before its
// endpoint is connected; [Worker.Progress] moves everything on. An error from
// the call itself means that nothing happened.
//
// Tagged messages, active messages and the stream each arrive in order, and each
// has a window of credit: the most that a receiver holds before it is asked for.
// A sender that has filled one window waits, and holds up nothing else.
//
// Go slices are copied through the transport's buffers. Slices of a [Memory]
// move in place.
package core

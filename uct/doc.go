// Package uct is gouct's lowest-level API, for runtimes that poll. It has the same
// operations on every transport: active messages, which run a handler at the peer; puts
// and gets, which write and read the peer's memory; and atomics on that memory. Most
// programs should use package ucp instead.
//
// docs/tutorial.md has a complete program, and docs/api.md states the guarantees in full.
//
// # Objects
//
// A [Transport] opens a device, which gives a [Domain]. The Domain registers local memory
// as a [Region], and turns a peer's key to such a region into a [RemoteKey]. Remote
// memory is addressed by a key and an offset.
//
// A [Worker] is the object that the program polls. A Domain and a Worker together open an
// [Interface], which receives active messages and creates an [Endpoint] for each peer.
// Two endpoints connect by exchanging their addresses through some other channel, such as
// a socket.
//
// # Three forms of each operation
//
// A short operation takes a small buffer, and has finished with it on return. A bcopy
// (buffered copy) operation goes through one of the library's buffers. A zcopy (zero
// copy) operation uses registered memory in place, and owns it until the operation
// completes. [Attributes] gives the size limit of each form.
//
// # Guarantees
//
//   - A worker and all that it owns belong to one goroutine at a time. Only
//     [Worker.Wake], and a Domain with its regions and keys, may be used from others.
//   - Callbacks run inside [Worker.Progress], or inside the Close or cancel that ends
//     their operation. They may post, flush and close, but not wait.
//   - Operations never block and allocate nothing. A nil error means that the operation
//     was accepted. [ucs.ErrNoResource], like any other error, means that nothing
//     happened.
//   - Every accepted operation completes exactly once. For a get or a fetching atomic,
//     that means that its result has arrived. For a put or an active message, it means
//     only that the buffer can be reused. [FlushRemote] waits until the data is visible
//     at the peer.
//   - An operation does not complete while a device or a peer can still write to its
//     buffer.
//   - The active messages of one endpoint arrive in order. Other operations are ordered
//     only by [Endpoint.Fence] and [Endpoint.Flush].
//   - A peer's failure is detected by default, even while the worker sleeps, and fails
//     only the endpoint to that peer.
package uct

// Package uct is gouct's polling transport API: active messages, put, get and
// atomics, the same on every transport.
//
// # Objects
//
// A [Transport] opens a device as a [Domain], which registers memory as a
// [Region] and unpacks a peer's [RemoteKey]. A Domain and a [Worker] together
// open an [Interface], which receives active messages and makes each
// [Endpoint]. Two endpoints connect by exchanging their addresses out of band.
// Remote memory is named by a key and an offset into its region.
//
// # Three forms of each operation
//
// A short operation takes a small buffer and is done with it on return. A bcopy
// operation goes through a buffer of the library's. A zcopy operation moves
// registered memory in place, and owns it until its completion. [Attributes]
// gives the limit of each.
//
// # Promises
//
//   - A worker and all that it owns belong to one goroutine at a time. Only
//     [Worker.Wake], and a Domain with its regions and keys, may be used from
//     others.
//   - Callbacks run inside [Worker.Progress], or inside the Close or cancel that
//     ends their operation. They may post, flush and close, but not wait.
//   - Operations never block and allocate nothing. A nil error means accepted.
//     [ucs.ErrNoResource], like every other error, means that nothing happened.
//   - Every accepted operation ends exactly once. The end of a put or an active
//     message means that its buffer is reusable; only [FlushRemote] means that
//     the data is visible at the target. The end of a get or a fetching atomic
//     means that its result is there.
//   - No buffer is handed back while a device or a peer can still write to it.
//   - The active messages of one endpoint arrive in order. Other operations are
//     ordered only by [Endpoint.Fence] and [Endpoint.Flush].
//   - A peer's failure is detected by default, wakes a sleeping worker, and
//     fails that endpoint alone.
package uct

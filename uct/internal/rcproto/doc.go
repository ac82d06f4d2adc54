// Package rcproto is the protocol of the reliable connected transports, rc_mlx5 and
// rc_verbs, and of dc_mlx5, for which see dynamic.go. A back end encodes work, rings doorbells and decodes completions;
// connections, credits, ordering, flush and failure are here.
//
// # Resources
//
// Work is measured in units, which a back end defines: 64-byte blocks on mlx5,
// work requests on verbs. A posted unit holds a place in its endpoint's send
// queue and one in the interface's send CQ, because after an error even
// unsignaled work makes a CQE. Both return when later signaled work completes.
//
// Work is signaled when something waits for it, once in each half of the
// send queue, and always while less than half of the CQ is free. So the
// unsignaled tails of quiet endpoints can hold half of the CQ, but never all.
//
// # Connecting
//
// An endpoint holds its posts back until the peer is ready: see meeting.go.
//
// # Flow control
//
// All endpoints receive into one shared queue. A sender may have a window of
// active messages that the receiver has not handled yet. The receiver returns
// the credits in the header of its own messages, or in a pure grant when it owes
// half a window. Grants need no credit, and do not wait behind queued requests.
package rcproto

// Package udproto makes unreliable datagrams reliable and ordered, so that one queue
// pair reaches any number of peers. It is the protocol of the transports
// ud_mlx5, ud_verbs and ud_xdp, which talk to each other.
//
// Two interfaces share one session, whatever the number of endpoints between
// them. A session carries a stream of records in each direction, packed into
// numbered packets. The receiver acknowledges cumulatively and selectively; the
// sender resends what is missing, under a congestion window. Put, get and
// atomics are records that the target's software runs.
//
// Each interface has a sentry: a second, small link served by a goroutine,
// which answers for a worker that is not making progress.
//
// A back end supplies a [Link], which moves datagrams and nothing more.
package udproto

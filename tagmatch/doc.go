// Package tagmatch matches messages to receives by 64-bit tags, following MPI's rules. A
// message goes to the oldest posted receive that matches it, and a receive takes the
// oldest unexpected message that matches it. An unexpected message is one that arrived
// before any matching receive was posted.
//
// A [Matcher] holds the receives and the unexpected messages. When a message arrives,
// call [Matcher.Match], and [Matcher.Keep] if that finds no receive. For a new receive,
// call [Matcher.Probe], and then [Matcher.Take] if that finds a message or [Matcher.Post]
// if not.
//
// The rest of the package is for network cards that can match tags themselves. An
// [Offload] keeps a Matcher's oldest receives in the card's list as well, and a [Sync]
// tells the card how many unexpected messages software has handled.
//
// The caller provides the entries, so the package allocates nothing but an index. Nothing
// here is safe for concurrent use.
package tagmatch

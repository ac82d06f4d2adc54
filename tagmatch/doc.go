// Package tagmatch matches messages to receives by 64-bit tags, in MPI's order:
// a message goes to the oldest posted receive that matches it, exact or
// wildcard, and a receive takes the oldest unexpected message that matches it.
//
// A [Matcher] holds both queues. An [Offload] keeps the oldest receives of a
// Matcher in a device's list as well, and a [Sync] is the count with which that
// device's driver tells it how far software has got.
//
// Entries are the caller's, so nothing is allocated but an index that grows.
// Nothing here is safe for concurrent use.
package tagmatch

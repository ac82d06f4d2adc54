// Package seam is what package uct and the drivers of its transports both need
// to know: the interfaces that a driver implements, and the state that both read
// on the data path. uct owns argument checks, address and key envelopes, the
// pending queue, counters, tracing, sleeping and the order of teardown. A driver
// moves the bytes.
//
// None of this is exported from uct, because a driver is lent memory on the
// caller's stack, and corrupts the heap if it keeps any. Since uct imports this
// package, a type parameter here stands for uct's type of the same name. Drivers
// import package driver, which has the same things with uct's types filled in.
package seam

// Host is set by uct to the calls that drivers may make, which package driver
// declares.
var Host any

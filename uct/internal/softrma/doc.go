// Package softrma is remote memory access done by the target's software, for
// transports that have no hardware to do it.
//
// A [Table] holds a domain's regions under unguessable keys, and checks every
// access for key, range, permission and alignment. A [Link] turns one reliable,
// ordered [Channel] of messages into put, get, atomics, fence and flush against
// the peer's Table, in both directions.
package softrma

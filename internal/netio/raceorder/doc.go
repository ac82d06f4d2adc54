// Package raceorder tells the race detector about bytes that move without package syscall.
//
// That package declares that what came before any write comes before any later read. Rings
// and raw system calls join the same order here, so a program that is correct over sockets
// gets no report, even if it signals its peer on a socket and the peer answers on a ring.
package raceorder

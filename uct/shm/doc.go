// Package shm is the transport between processes on one machine.
//
// Each endpoint makes a sealed memfd with a ring for each direction, and passes
// it to the peer over a unix socket. Nothing is shared between senders that a
// dead one could leave locked, nothing has a name to leave behind, and the end
// of the socket reports the end of the peer.
//
// Memory from Domain.Allocate is mapped by the peer: a put or get is one copy,
// and an atomic is a CPU instruction. Other memory goes by process_vm_readv and
// process_vm_writev where the system allows, and through the rings where not.
// docs/shm.md has the details.
package shm

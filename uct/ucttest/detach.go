package ucttest

// Detach lets a peer in this process make progress on a goroutine of its own.
func (p *Peer) Detach() { p.detach() }

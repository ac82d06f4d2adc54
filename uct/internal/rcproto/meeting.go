package rcproto

import "time"

// A queue pair drops what arrives before it is connected, and the sender's device
// then waits a whole acknowledgement timeout, about a second, to send it again. So
// an endpoint holds its posts back from the device until it knows that the peer is
// ready. It learns that from the peer's address, if that was taken after Connect,
// from the peer's hello, or from the completion of its own hello.
//
// If both ends gave their addresses out before they connected, neither knows which
// is first. Both say hello, and the earlier hello may be dropped. The later one
// arrives, and is answered with a grant. The peer's device finds a gap in the packet
// numbers before that grant, and so has the lost hello sent again at once.

// meet starts a new connection. announced says that the peer may have our address,
// and so may be waiting for a hello.
func (ep *Endpoint) meet(announced, peerIsReady bool, ackTimeout time.Duration) {
	if announced || peerIsReady {
		ep.owesHello, ep.mayHaveLost = true, !peerIsReady
		ep.doChores()
	}
	if peerIsReady || ep.owesHello { // without room for the hello, nothing can be posted anyway
		return
	}
	ep.DeferRings()
	ep.qp.(ConnectedQueuePair).Hold(true)
	// In the end it is the device's retries that find a peer which never connects.
	ep.patience = ep.iface.host.NewTimer(func() {
		ep.mayHaveLost = true
		ep.release()
	})
	ep.patience.Reset(ackTimeout)
}

func (ep *Endpoint) sendHello() {
	ep.owesHello = false
	nothingToFlush := ep.visible == ep.posted()
	flags := ep.flags(true)
	ep.commit(flags, ep.qp.Send(flags, ep.takeHeader(idHello), nil, nil))
	if nothingToFlush {
		ep.visible = ep.posted()
	}
	ep.asked()
}

// greeted takes the peer's hello.
func (ep *Endpoint) greeted() {
	ep.release()
	if ep.mayHaveLost && ep.retired != ep.posted() {
		ep.mayHaveLost, ep.owesGrant = false, true
		ep.listChores()
	}
}

// release gives the device the posts that were held, if any were.
func (ep *Endpoint) release() {
	if ep.patience == nil || ep.Stopped() {
		return
	}
	ep.patience.Stop()
	ep.patience = nil
	ep.qp.(ConnectedQueuePair).Hold(false)
	ep.RingDeferred()
}

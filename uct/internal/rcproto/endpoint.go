package rcproto

import (
	"cmp"
	"errors"
	"math"
	"math/bits"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// An Endpoint is the driver.Endpoint of an RC transport. Its fields are packed into 256
// bytes, since DC has thousands.
type Endpoint struct {
	// run is how many more units may be posted before one needs a signal, more
	// room or a fence. The other counts are of units since the endpoint's start.
	run        int
	runEnd     int
	signaled   int // the end of the last signaled post
	retired    int
	visible    int // the end of the last remote flush
	batchStart int

	credits int    // active messages that the peer has room for
	owed    uint32 // credits of the peer's that have not gone back
	grantAt uint32
	iface   *Interface
	host    *driver.EndpointHost
	qp      QueuePair

	waiting fifo.Queue[operation]
	window  int32
	// It may post while it has fewer than maxPosted units out.
	maxPosted, signalEvery uint16

	probe Remote // the peer's
	local *ibpath.Local

	// patience is not nil while posts are held for a peer that may not be ready.
	patience *uct.Timer
	askedAt  int // the end of the last hello or probe

	// For the quirks in Limits, nothing is posted until heldUntil units
	// have retired. lastReply is the end of the last read or atomic, and lastFetch
	// that of the last fetching atomic.
	heldUntil, lastReply, lastFetch int

	tags   *tagging // nil without tag offload
	reason error    // why the endpoint stopped

	psn     uint32
	buffers int32 // send buffers held
	fence   Flags // Fence or Ordered

	fenced, batching, probing       bool
	connected, peerRelaxed          bool
	mayHaveLost                     bool // it has sent before the peer was known to be ready
	owesHello, owesGrant, owesFence bool
	mayBeGreeted                    bool // while it connects, by a peer that is doing the same
	resting, hasQueue               bool // see Rest
	ripe, listed                    bool // in the interface's queues
}

// NewEndpoint implements driver.Interface.
func (iface *Interface) NewEndpoint(host *driver.EndpointHost) (driver.Endpoint, error) {
	ep := &Endpoint{
		iface: iface, host: host, psn: ibpath.RandomPSN(),
		grantAt: uint32(min((iface.config.Window+1)/2, maxGrant)),
	}
	ep.fence = Fence
	if iface.limits.Reorders || iface.limits.CanReorder && host.Config().AdaptiveRouting {
		ep.fence = Ordered
	}
	ep.maxPosted, ep.signalEvery = uint16(iface.maxPosted(ep.SendQueue())), uint16(ep.SendQueue()/2)
	if iface.limits.Dynamic {
		ep.signalEvery = math.MaxUint16 // every post completes anyway
	}
	var err error
	ep.local, err = iface.currentPort(host)
	if err != nil {
		return nil, err
	}
	ep.qp, err = iface.device.NewQueuePair(ep)
	if err != nil {
		return nil, err
	}
	if iface.tags != nil {
		ep.tags = &tagging{pair: ep.qp.(TagQueuePair)}
	}
	return ep, nil
}

// SendQueue returns the length of the endpoint's send queue. A dynamic one has none of its
// own to shorten.
func (ep *Endpoint) SendQueue() int {
	length, most := ep.iface.config.SendQueue, ep.host.Config().MaxSendQueue
	if most <= 0 || most >= length || ep.iface.limits.Dynamic {
		return length
	}
	return 1 << bits.Len(uint(max(most, minQueue)-1))
}

// Host returns uct's side of the endpoint.
func (ep *Endpoint) Host() *driver.EndpointHost { return ep.host }

// Local returns the port, as it stood when the endpoint was made. It is for use until
// the endpoint is connected.
func (ep *Endpoint) Local() *ibpath.Local { return ep.local }

// Address implements driver.Endpoint.
func (ep *Endpoint) Address() []byte {
	address := endpointAddress{qpn: ep.qp.Number(), psn: ep.psn, window: uint32(ep.iface.config.Window), probe: ep.iface.probe}
	if ep.tags != nil {
		address.tagQPN = ep.tags.pair.TagNumber()
	}
	if ep.connected {
		address.flags |= flagConnected
	}
	if ep.iface.limits.RelaxedKeys {
		address.flags |= flagRelaxed
	}
	if ep.iface.limits.PacketSize != 0 {
		address.flags |= flagPackets
	}
	if qp, ok := ep.qp.(DynamicQueuePair); ok {
		target := qp.Target()
		address.probe = target.Word
		return target.append(address.encode())
	}
	return address.encode()
}

// Connect implements driver.Endpoint.
func (ep *Endpoint) Connect(peer driver.Peer) error {
	if qp, ok := ep.qp.(DynamicQueuePair); ok {
		return ep.connectDynamic(qp, peer)
	}
	address, err := parseEndpointAddress(peer.Endpoint)
	if err != nil {
		return err
	}
	path, err := ep.iface.pathTo(ep.local, peer.Interface)
	if err != nil {
		return err
	}
	ep.mayBeGreeted = peer.Announced && address.flags&flagConnected == 0
	other := Peer{QPN: address.qpn, SendPSN: ep.psn, RecvPSN: address.psn, Path: path}
	if ep.tags != nil && address.tagQPN != 0 {
		ep.tags.peerTakesLong = address.flags&flagPackets != 0
		err = ep.tags.pair.ConnectTags(other, address.tagQPN)
		ep.host.UseTags(ep)
	} else {
		err = ep.qp.(ConnectedQueuePair).Connect(other)
	}
	if err != nil {
		// The queue pair is left between states.
		ep.Fail(err)
		return err
	}
	ep.open(address)
	ep.meet(peer.Announced, address.flags&flagConnected != 0, path.AckTimeout.Duration())
	return nil
}

// open lets the endpoint post to the peer with that address.
func (ep *Endpoint) open(address endpointAddress) {
	ep.window, ep.credits, ep.probe = int32(address.window), int(address.window), address.probe
	ep.iface.endpoints[ep], ep.local = struct{}{}, nil
	ep.connected, ep.peerRelaxed = true, address.flags&flagRelaxed != 0
	ep.renew()
}

// Connecting runs a back end's command that connects the queue pair. Other goroutines may
// use the worker meanwhile, unless they could find a message that comes too early.
func (ep *Endpoint) Connecting(command func() error) error {
	if ep.mayBeGreeted {
		return command()
	}
	err := ep.host.Command(command)
	return cmp.Or(ep.reason, err)
}

// Fail reports an error completion, or any other end of the queue pair.
func (ep *Endpoint) Fail(err error) {
	ep.reason = cmp.Or(ep.reason, err)
	ep.host.Fail(err)
}

// Stopped reports whether the endpoint has failed or is closing, so that a back
// end need not describe the errors that follow the first.
func (ep *Endpoint) Stopped() bool { return ep.reason != nil }

// Probe implements driver.Endpoint.
func (ep *Endpoint) Probe() {
	if ep.iface.limits.PostsDelayRetries && ep.retired < ep.askedAt {
		ep.heldUntil = max(ep.heldUntil, ep.askedAt) // so that the device's timer can run out
	}
	ep.probing = true
	ep.doChores()
}

// Suspect makes the next Progress probe the peer.
func (ep *Endpoint) Suspect() {
	ep.probing = true
	ep.listChores()
}

func (ep *Endpoint) listChores() {
	if !ep.listed {
		ep.listed = true
		ep.iface.chores.Push(ep)
	}
}

// doChores posts what the protocol owes. What finds no room is tried again after
// the next completion.
func (ep *Endpoint) doChores() {
	if ep.Stopped() || !ep.connected {
		return
	}
	if ep.owesFence && ep.fitsQueues() {
		ep.owesFence, ep.heldUntil = false, 0
		ep.Fence()
	}
	if ep.owesHello && ep.hasRoom() {
		ep.sendHello()
	}
	if ep.grantIsDue() && ep.hasRoom() {
		ep.owesGrant = false
		ep.send(ep.takeHeader(idGrant), nil)
	}
	if ep.probeIsDue() && ep.hasRoom() {
		ep.probing = false
		ep.readProbe()
		ep.asked()
	}
	if ep.owesFence || ep.owesHello || ep.grantIsDue() || ep.probeIsDue() {
		ep.listChores()
	}
}

func (ep *Endpoint) grantIsDue() bool { return ep.owed >= ep.grantAt || ep.owesGrant }

// probeIsDue lets a probe wait for the answer to the last, since one that is under
// way finds a dead peer just as well.
func (ep *Endpoint) probeIsDue() bool { return ep.probing && ep.retired >= ep.askedAt }

// asked notes that the last post, a signaled one, needs the peer's answer.
func (ep *Endpoint) asked() {
	ep.askedAt = ep.posted()
	ep.track(nil).holds = holdsQuestion
}

func (ep *Endpoint) answered() {
	ep.mayHaveLost = false
	ep.release()
	if ep.probing {
		ep.listChores()
	}
}

// Close implements driver.Endpoint.
func (ep *Endpoint) Close(reason error) error {
	iface := ep.iface
	ep.reason = reason
	delete(iface.endpoints, ep)
	if ep.patience != nil {
		ep.patience.Stop()
	}

	// No CQE may outlive the queue pair's number, which the device will reuse.
	err := ep.qp.Stop()
	iface.collect()
	err = errors.Join(err, ep.qp.Close())
	iface.collect()

	iface.spare += ep.posted() - ep.retired
	ep.endRetired()
	for ep.waiting.Len() > 0 {
		ep.endOldest(reason)
	}
	if ep.tags != nil {
		ep.closeTags()
	}
	return err
}

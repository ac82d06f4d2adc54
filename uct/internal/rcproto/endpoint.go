package rcproto

import (
	"cmp"
	"errors"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/driver"
)

// An Endpoint is the driver.Endpoint of an RC transport.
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
	iface   *Interface
	host    *driver.EndpointHost
	qp      QueuePair

	waiting ucs.Queue[operation]
	buffers int // send buffers held
	window  int
	grantAt uint32
	psn     uint32
	probe   Remote // the peer's

	// For Limits.NoFence and LoneFetch, nothing is posted until heldUntil units
	// have retired. lastReply is the end of the last read or atomic, and lastFetch
	// that of the last fetching atomic.
	heldUntil, lastReply, lastFetch int

	tagPair TagQueuePair // qp, with tag offload
	offers  offers
	reason  error // why the endpoint stopped

	fenced, batching, probing bool
	ripe, listed              bool // in the interface's queues
}

// NewEndpoint implements driver.Interface.
func (iface *Interface) NewEndpoint(host *driver.EndpointHost) (driver.Endpoint, error) {
	ep := &Endpoint{
		iface: iface, host: host, psn: ibpath.RandomPSN(),
		grantAt: uint32(min((iface.config.Window+1)/2, maxGrant)),
	}
	var err error
	if ep.qp, err = iface.device.NewQueuePair(ep); err != nil {
		return nil, err
	}
	if iface.tags != nil {
		ep.tagPair = ep.qp.(TagQueuePair)
	}
	return ep, nil
}

// Host returns uct's side of the endpoint.
func (ep *Endpoint) Host() *driver.EndpointHost { return ep.host }

// Address implements driver.Endpoint.
func (ep *Endpoint) Address() []byte {
	address := endpointAddress{qpn: ep.qp.Number(), psn: ep.psn, window: uint32(ep.iface.config.Window), probe: ep.iface.probe}
	if ep.tagPair != nil {
		address.tagQPN = ep.tagPair.TagNumber()
	}
	return address.encode()
}

// Connect implements driver.Endpoint.
func (ep *Endpoint) Connect(peer driver.Peer) error {
	address, err := parseEndpointAddress(peer.Endpoint)
	if err != nil {
		return err
	}
	path, err := pathTo(ep.iface.device.Port(), peer.Interface)
	if err != nil {
		return err
	}
	other := Peer{QPN: address.qpn, SendPSN: ep.psn, RecvPSN: address.psn, Path: path}
	if ep.tagPair != nil && address.tagQPN != 0 {
		err = ep.tagPair.ConnectTags(other, address.tagQPN)
		ep.host.UseTags(ep)
	} else {
		err = ep.qp.Connect(other)
	}
	if err != nil {
		// The queue pair is left between states.
		ep.Fail(err)
		return err
	}
	ep.window, ep.credits, ep.probe = int(address.window), int(address.window), address.probe
	ep.iface.endpoints[ep] = struct{}{}
	ep.renew()
	return nil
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

// doChores sends a pure grant and a probe if they are due. What finds no room is
// tried again after the next completion.
func (ep *Endpoint) doChores() {
	if ep.Stopped() {
		return
	}
	if ep.owed >= ep.grantAt && ep.hasRoom() {
		ep.send(ep.takeHeader(idGrant), nil)
	}
	if ep.probing && ep.hasRoom() {
		ep.probing = false
		ep.readProbe()
	}
	if ep.owed >= ep.grantAt || ep.probing {
		ep.listChores()
	}
}

// Close implements driver.Endpoint.
func (ep *Endpoint) Close(reason error) error {
	iface := ep.iface
	ep.reason = reason
	delete(iface.endpoints, ep)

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
	if ep.tagPair != nil {
		ep.closeTags()
	}
	return err
}

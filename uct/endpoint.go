package uct

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// EndpointConfig holds an endpoint's settings. The zero value is right.
type EndpointConfig struct {
	// OnFailure, if set, is called once if the endpoint fails, after all its
	// operations and queued requests have ended. The endpoint still needs Close.
	OnFailure func(ep *Endpoint, err error)
	// AdaptiveRouting lets an RDMA network that is set up for it send the endpoint's packets
	// by different ways. Operations may then overtake earlier puts, and Fence costs a round
	// trip. Set it at both ends or at neither.
	AdaptiveRouting bool
	// MaxSendQueue, if set, shortens the endpoint's send queue on RC to this many units, rounded
	// up to a power of two and to at least 16. An endpoint that sends little then locks less memory.
	MaxSendQueue int
	// OwnTarget undoes Attributes.SharedTarget for this endpoint, so that closing it stops its
	// peer's puts, gets and atomics. That takes an object on the device, but no locked memory.
	OwnTarget bool
}

// An Endpoint sends to one peer.
type Endpoint struct {
	state      seam.EndpointState
	fast       fastPath // shortcut while that is safe, else general
	domain     *Domain
	refusal    error // what operations return now, or nil
	driver     endpointDriver
	iface      *Interface
	noResource uint64 // calls that returned ucs.ErrNoResource

	copying  copyPath // the same for the calls that only a copyPath takes
	shortcut fastPath
	copier   copyPath // shortcut, if it is one
	tags     tagSender
	requests fifo.Queue[*Request]
	waiting  bool // in iface.waiting
	serving  bool // the oldest request is running

	failure  error // why the endpoint stopped
	notify   bool  // OnFailure is owed a call
	tornDown bool
	closed   bool

	config    EndpointConfig
	address   []byte // the driver's
	announced bool   // Address has been called
	index     int    // in iface.endpoints
}

// general is the fully checked path of an Endpoint's copyPath calls.
type general Endpoint

var (
	errEndpointClosed = fmt.Errorf("endpoint: %w", ucs.ErrClosed)
	errCanceled       = fmt.Errorf("endpoint was %w", ucs.ErrCanceled)
)

// NewEndpoint returns an endpoint that is not connected yet.
func (iface *Interface) NewEndpoint(config EndpointConfig) (*Endpoint, error) {
	if iface.closed {
		return nil, errInterfaceClosed
	}
	ep := &Endpoint{iface: iface, domain: iface.domain, config: config}
	ep.state.Domain = iface.domain.id
	var err error
	ep.driver, err = iface.newEndpoint(ep)
	if err != nil {
		return nil, fmt.Errorf("create an endpoint on %v: %w", iface.domain, err)
	}
	ep.address, ep.index = bytes.Clone(ep.driver.Address()), len(iface.endpoints)
	iface.endpoints = append(iface.endpoints, ep)
	ep.route()
	return ep, nil
}

// Connect is NewEndpoint followed by Endpoint.Connect.
func (iface *Interface) Connect(address []byte, config EndpointConfig) (*Endpoint, error) {
	ep, err := iface.NewEndpoint(config)
	if err != nil {
		return nil, err
	}
	if err := ep.Connect(address); err != nil {
		return nil, errors.Join(err, ep.Close())
	}
	return ep, nil
}

// Interface returns the endpoint's interface.
func (ep *Endpoint) Interface() *Interface { return ep.iface }

// Address returns the bytes that the peer's endpoint connects to.
func (ep *Endpoint) Address() []byte {
	ep.announced = true
	return ep.domain.seal(kindEndpoint, ep.iface.address, ep.address)
}

// Connect connects to the endpoint with the given address, which must connect
// to this one too; that works on every transport. With
// Attributes.ConnectToInterface the address may be an interface's instead.
//
// Connect does not wait for the peer: operations may be posted at once, and a
// peer that is not there shows as a failure of the endpoint. They may need Progress
// to leave. On RoCE it waits for the peer's Ethernet address, for up to a second,
// unless Domain.Resolve has found that.
func (ep *Endpoint) Connect(address []byte) error {
	if err := ep.Err(); err != nil {
		return err
	}
	if ep.state.Peer != 0 {
		return fmt.Errorf("%w: the endpoint is connected already", ucs.ErrInvalid)
	}
	peer, kind, err := ep.iface.resolve(address, true)
	if err != nil {
		return err
	}
	if kind == kindInterface && !ep.iface.attributes.ConnectToInterface {
		return fmt.Errorf("%w: %s connects endpoint to endpoint: pass the peer's Endpoint.Address", ucs.ErrInvalid, ep.domain.transport)
	}
	peer.Announced = ep.announced
	if err := ep.driver.Connect(peer); err != nil {
		return fmt.Errorf("connect on %v: %w", ep.domain, err)
	}
	ep.state.Peer, ep.address = peer.Domain, bytes.Clone(ep.driver.Address())
	ep.route()
	return nil
}

// Err returns why the endpoint can no longer be used, or nil.
func (ep *Endpoint) Err() error {
	if ep.closed {
		return errEndpointClosed
	}
	return ep.failure
}

// unusable is Err for calls that need a connection.
func (ep *Endpoint) unusable() error {
	if err := ep.Err(); err != nil || ep.state.Peer != 0 {
		return err
	}
	return ucs.ErrNotConnected
}

// route turns the endpoint's state into the words that operations read.
func (ep *Endpoint) route() {
	ep.refusal = ep.unusable()
	if ep.refusal == nil && ep.requests.Len() > 0 && !ep.serving {
		ep.refusal = ucs.ErrNoResource
	}
	ep.fast, ep.copying = (*general)(ep), (*general)(ep)
	if ep.refusal == nil && ep.shortcut != nil && ep.iface.tracer == nil {
		ep.fast = ep.shortcut
		if ep.copier != nil {
			ep.copying = ep.copier
		}
	}
}

// Probe checks on the peer now, rather than at the next keepalive. A peer that
// is gone shows as a failure of the endpoint.
func (ep *Endpoint) Probe() error {
	if err := ep.unusable(); err != nil {
		return err
	}
	ep.driver.Probe()
	return nil
}

// Close releases the endpoint without waiting for the peer, so what has not
// been flushed may be lost; Shutdown flushes first. Unfinished operations and
// queued requests end with ucs.ErrCanceled: before Close returns or, if it is
// called from a callback, before Progress does. Closing twice does nothing.
func (ep *Endpoint) Close() error {
	ep.abandon()
	return ep.iface.worker.settle()
}

func (ep *Endpoint) abandon() {
	if ep.closed {
		return
	}
	ep.closed, ep.notify = true, false
	all := ep.iface.endpoints
	last := len(all) - 1
	all[ep.index], all[last].index = all[last], ep.index
	all[last] = nil
	ep.iface.endpoints = all[:last]
	ep.stop(errCanceled, false)
}

// stop refuses further operations at once, and queues the teardown.
func (ep *Endpoint) stop(reason error, notify bool) {
	if ep.failure == nil {
		ep.failure, ep.notify = reason, notify
		w := ep.iface.worker
		w.stopped.Push(ep)
		w.unsettled = true
	}
	ep.route()
}

func (ep *Endpoint) tearDown() error {
	err := ep.driver.Close(ep.failure)
	ep.tornDown = true
	for ep.requests.Len() > 0 {
		ep.requests.Pop().drop(ep.failure)
	}
	if ep.notify && ep.config.OnFailure != nil {
		ep.config.OnFailure(ep, ep.failure)
	}
	return err
}

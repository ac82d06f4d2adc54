package uct

import (
	"bytes"
	"fmt"
	"time"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// InterfaceConfig holds the settings that all transports share. The zero value
// is right.
type InterfaceConfig struct {
	// Keepalive is how often quiet peers are checked on. Zero is the transport's
	// default, and a negative value turns the checks off.
	Keepalive time.Duration
	// Tracer, if set, sees every operation and every arriving active message.
	// It slows the data path, and must not call into the worker.
	Tracer func(Trace)
}

// An Interface is a worker's access to one domain. It receives active messages,
// and makes the endpoints that send.
type Interface struct {
	state    seam.InterfaceState
	driver   interfaceDriver
	waiting  fifo.Queue[*Endpoint] // those with queued requests, in turn
	unserved bool                  // some request has not been tried since it could run
	dropped  uint64

	unexpected TagHandlers

	worker     *Worker
	domain     *Domain
	attributes Attributes
	address    []byte // the driver's
	endpoints  []*Endpoint
	closed     bool

	newEndpoint endpointMaker

	iov        []IOV // the checked list that a driver is handed
	tracer     *tracer
	spareKept  []*keptSlot
	lastKept   uint64 // the number of the last message whose buffer was asked for
	spareFlush []*queuedFlush
	joined     [256]byte // what follows the first word of AmShort2
}

var errInterfaceClosed = fmt.Errorf("interface: %w", ucs.ErrClosed)

// OpenInterface opens an interface that w drives.
func (d *Domain) OpenInterface(w *Worker, config InterfaceConfig) (*Interface, error) {
	switch {
	case w == nil:
		return nil, fmt.Errorf("%w: an interface needs a worker", ucs.ErrInvalid)
	case w.closed:
		return nil, errWorkerClosed
	}
	if err := d.lock(); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()
	iface := &Interface{worker: w, domain: d}
	if config.Tracer != nil {
		iface.tracer = &tracer{emit: config.Tracer}
	}
	for id := range AmID(NumAmIDs) {
		iface.setHandler(id, nil)
	}
	err := d.runCommand(func() (err error) {
		iface.driver, iface.newEndpoint, err = d.openInterface(iface, config)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open an interface on %v: %w", d, err)
	}
	iface.attributes, iface.address = iface.driver.Attributes(), bytes.Clone(iface.driver.Address())
	a := &iface.attributes
	iface.iov = make([]IOV, max(a.Am.MaxIOV, a.Put.MaxIOV, a.Get.MaxIOV))
	d.interfaces++
	w.interfaces = append(w.interfaces, iface)
	return iface, nil
}

// Worker returns the worker that drives the interface.
func (iface *Interface) Worker() *Worker { return iface.worker }

// Domain returns the interface's domain.
func (iface *Interface) Domain() *Domain { return iface.domain }

// Attributes returns what the interface can do.
func (iface *Interface) Attributes() Attributes { return iface.attributes }

// Address returns the bytes by which a peer checks that it can reach this
// interface and, with Attributes.ConnectToInterface, connects to it.
func (iface *Interface) Address() []byte {
	return iface.domain.seal(kindInterface, iface.address, nil)
}

// Reachable returns nil if this interface can reach the interface or endpoint
// with the given address, and otherwise the reason. It sends nothing.
func (iface *Interface) Reachable(address []byte) error {
	_, _, err := iface.resolve(address, false)
	return err
}

func (iface *Interface) resolve(address []byte, connecting bool) (seam.Peer, envelopeKind, error) {
	if iface.closed {
		return seam.Peer{}, 0, errInterfaceClosed
	}
	peer, kind, err := iface.domain.parseAddress(address)
	if err != nil {
		return peer, kind, err
	}
	peer.Connecting = connecting
	return peer, kind, iface.driver.Reachable(peer)
}

func (d *Domain) parseAddress(address []byte) (seam.Peer, envelopeKind, error) {
	e, err := unseal("address", address)
	switch {
	case err != nil:
		return seam.Peer{}, 0, err
	case e.kind != kindInterface && e.kind != kindEndpoint:
		return seam.Peer{}, 0, fmt.Errorf("%w: these bytes are not an address", ucs.ErrInvalid)
	case e.transport != d.protocol:
		return seam.Peer{}, 0, fmt.Errorf("%w: it uses transport %q, not %q", ucs.ErrUnreachable, e.transport, d.protocol)
	}
	return seam.Peer{Domain: e.domain, Interface: e.first, Endpoint: e.second}, e.kind, nil
}

// Close closes the interface and its endpoints, as Endpoint.Close does. Closing
// twice does nothing.
func (iface *Interface) Close() error {
	iface.abandon()
	return iface.worker.settle()
}

func (iface *Interface) abandon() {
	if iface.closed {
		return
	}
	iface.closed = true
	for len(iface.endpoints) > 0 {
		iface.endpoints[len(iface.endpoints)-1].abandon()
	}
	for id := range AmID(NumAmIDs) {
		iface.setHandler(id, nil)
	}
	iface.worker.abandoned.Push(iface)
	iface.worker.unsettled = true
}

func (iface *Interface) tearDown() error {
	d := iface.domain
	err := iface.driver.Close()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.interfaces--
	return err
}

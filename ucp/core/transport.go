package core

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A transport is one of a worker's transports, opened as far as it has been
// needed, so that a device that is never chosen locks no memory.
type transport struct {
	uct.Transport
	index  int
	domain *uct.Domain
	iface  *uct.Interface
	uct.Attributes
}

func (w *Worker) transport(name string) (*transport, error) {
	if w.closed {
		return nil, errWorkerClosed
	}
	for _, t := range w.transports {
		if t.Name() == name {
			return t, nil
		}
	}
	return nil, fmt.Errorf("%w: transport %q is not configured", ucs.ErrUnreachable, name)
}

// Interface returns the worker's interface on the named transport, which it opens if
// no endpoint has needed it yet. Its handlers are the worker's.
func (w *Worker) Interface(transport string) (*uct.Interface, error) {
	t, err := w.transport(transport)
	if err != nil {
		return nil, err
	}
	err = w.openInterface(t)
	return t.iface, err
}

func (w *Worker) openInterface(t *transport) error {
	if t.iface != nil {
		return nil
	}
	if err := w.openDomain(t); err != nil {
		return err
	}
	iface, err := t.domain.OpenInterface(w.uct, w.config.Interface)
	if err != nil {
		return err
	}
	for id := range numIDs {
		if err := iface.SetHandler(id, w.handler(id)); err != nil {
			return errors.Join(err, iface.Close())
		}
	}
	if iface.Attributes().Tag.MaxReceives > 0 && w.offload == nil {
		if err := w.startOffload(t, iface); err != nil {
			return errors.Join(err, iface.Close())
		}
	}
	t.iface, t.Attributes = iface, iface.Attributes()
	return nil
}

// reliableConnected reports whether each endpoint is an RDMA queue pair, on
// which a small message waits for all the bulk that was posted before it.
func (t *transport) reliableConnected() bool { return !t.ConnectToInterface }

// mapsPeers reports whether peers map what the transport allocates. They can
// then read it even after its owner has closed their endpoint.
func (t *transport) mapsPeers() bool { return t.Capabilities().Medium == uct.SharedMemory }

// reportsHangUp reports whether an endpoint fails as soon as its peer has closed.
func (t *transport) reportsHangUp() bool {
	return t.mapsPeers() || t.Capabilities().Medium == uct.Sockets
}

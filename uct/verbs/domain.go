package verbs

import (
	"errors"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
	"github.com/gouct/gouct/uct/internal/rdmaport"
)

// A domain is the driver.Domain of every verbs transport: a protection domain
// on one port.
type domain struct {
	device       *ibv.Context
	info         uct.Device
	port         rdmaport.Port
	pd           *ibv.PD
	implicit     rdmaport.Lazy[ibv.MR]
	newInterface interfaceOpener
}

type interfaceOpener func(*domain, *driver.InterfaceHost, uct.InterfaceConfig) (driver.Interface, error)

func (h Hardware) openDomain(transport, name string, newInterface interfaceOpener) (*uct.Domain, error) {
	d, err := h.newDomain(name)
	if err != nil {
		return nil, err
	}
	d.newInterface = newInterface
	return driver.NewDomain(transport, d.info, d), nil
}

func (h Hardware) newDomain(name string) (*domain, error) {
	d, err := h.open(name)
	if err != nil {
		return nil, err
	}
	d.pd, err = d.device.AllocPD()
	if err != nil {
		return nil, errors.Join(err, d.device.Close())
	}
	d.port.Query = func() (ibv.PortAttr, error) { return d.device.QueryPort(d.port.Opened.Port) }
	d.port.FindNextHop = func(path ibv.Path) error {
		handle, err := d.pd.CreateAH(path)
		if err != nil {
			return err
		}
		return handle.Close()
	}
	return d, nil
}

func (d *domain) Port() *rdmaport.Port { return &d.port }

func (d *domain) Check() error { return d.port.Check() }

func (d *domain) Resolve(peer driver.Peer) error { return rcproto.Resolve(&d.port, peer) }

func (d *domain) UnpackKey(key *uct.RemoteKey, packed []byte) (driver.Binding, error) {
	return rcproto.UnpackKey(key, packed)
}

func (d *domain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	return d.newInterface(d, host, config)
}

func (d *domain) Close() error { return d.device.Close() }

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

var remoteRights = map[uct.Access]ibv.Access{
	uct.RemoteRead: ibv.RemoteRead, uct.RemoteWrite: ibv.RemoteWrite, uct.RemoteAtomic: ibv.RemoteAtomic,
}

func (d *domain) Register(region *uct.Region) (driver.Registration, error) {
	access := ibv.LocalWrite
	if region.Access()&uct.ReadOnly != 0 {
		access = 0
	}
	for asked, right := range remoteRights {
		if region.Access()&asked != 0 {
			access |= right
		}
	}
	if region.Access()&uct.Unordered != 0 && d.device.Driver() == "mlx5" { // others may refuse the flag
		access |= ibv.RelaxedOrdering
	}
	mr, err := d.pd.Register(region.Bytes(), access)
	if err != nil {
		return driver.Registration{}, err
	}
	return rcproto.NewRegistration(region, mr.LKey(), rcproto.Remote(mr.Remote(0)), mr), nil
}

func (d *domain) UnpackKey(key *uct.RemoteKey, packed []byte) (driver.Binding, error) {
	return rcproto.UnpackKey(key, packed)
}

func (d *domain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	return d.newInterface(d, host, config)
}

func (d *domain) Close() error { return d.device.Close() }

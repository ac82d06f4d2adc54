package verbs

import (
	"errors"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A domain is the driver.Domain of every verbs transport: a protection domain
// on one port.
type domain struct {
	device       *ibv.Context
	port         *ibv.Port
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
	return driver.NewDomain(transport, describePort(d.device, d.port), d), nil
}

func (h Hardware) newDomain(name string) (*domain, error) {
	device, port, err := h.open(name)
	if err != nil {
		return nil, err
	}
	pd, err := device.AllocPD()
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return &domain{device: device, port: port, pd: pd}, nil
}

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
	mr, err := d.pd.Register(region.Bytes(), access)
	if err != nil {
		return driver.Registration{}, err
	}
	return driver.Registration{LocalKey: mr.LKey(), Packed: rcproto.PackKey(rcproto.Remote(mr.Remote(0))), Handle: mr}, nil
}

func (d *domain) UnpackKey(key *uct.RemoteKey, packed []byte) (driver.Binding, error) {
	return rcproto.UnpackKey(key, packed)
}

func (d *domain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	return d.newInterface(d, host, config)
}

func (d *domain) Close() error { return d.device.Close() }

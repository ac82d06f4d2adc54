package verbs

import (
	"errors"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/rc"
)

// A domain is the uct.DomainDriver of every verbs transport: a protection domain
// on one port.
type domain struct {
	device       *ibv.Context
	port         *ibv.Port
	pd           *ibv.PD
	newInterface interfaceOpener
}

type interfaceOpener func(*domain, *uct.InterfaceHost, uct.InterfaceConfig) (uct.InterfaceDriver, error)

func (h Hardware) openDomain(transport, name string, newInterface interfaceOpener) (*uct.Domain, error) {
	d, err := h.newDomain(name)
	if err != nil {
		return nil, err
	}
	d.newInterface = newInterface
	return uct.NewDomain(transport, describePort(d.device, d.port), d), nil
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

func (d *domain) Register(region *uct.Region) (uct.Registration, error) {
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
		return uct.Registration{}, err
	}
	return uct.Registration{LocalKey: mr.LKey(), Packed: rc.PackKey(rc.Remote(mr.Remote(0))), Handle: mr}, nil
}

func (d *domain) UnpackKey(key *uct.RemoteKey, packed []byte) (uct.Binding, error) {
	return rc.UnpackKey(key, packed)
}

func (d *domain) OpenInterface(host *uct.InterfaceHost, config uct.InterfaceConfig) (uct.InterfaceDriver, error) {
	return d.newInterface(d, host, config)
}

func (d *domain) Close() error { return d.device.Close() }

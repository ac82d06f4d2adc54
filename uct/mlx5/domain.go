package mlx5

import (
	"errors"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
	"github.com/gouct/gouct/uct/internal/rdmaport"
)

// A domain is the driver.Domain of every mlx5 transport: a protection domain
// on one port.
type domain struct {
	port
	hardware     Hardware
	pd           *devx.PD
	live         rdmaport.Port
	implicit     rdmaport.Lazy[devx.MKey]
	binder       binder
	newInterface interfaceOpener
}

type interfaceOpener func(*domain, *driver.InterfaceHost, uct.InterfaceConfig) (driver.Interface, error)

func (h Hardware) openDomain(transport, device string, newInterface interfaceOpener) (*uct.Domain, error) {
	d, err := h.newDomain(device)
	if err != nil {
		return nil, err
	}
	d.newInterface = newInterface
	return driver.NewDomain(transport, d.info, d), nil
}

func (h Hardware) newDomain(device string) (*domain, error) {
	p, err := h.open(device)
	if err != nil {
		return nil, err
	}
	if err := p.device.SetECE(h.ECE); err != nil {
		return nil, errors.Join(err, p.device.Close())
	}
	pd, err := p.device.AllocPD()
	if err != nil {
		return nil, errors.Join(err, p.device.Close())
	}
	return &domain{port: p, hardware: h, pd: pd, live: rdmaport.Port{
		Opened:      p.local,
		Query:       func() (devx.PortAttr, error) { return p.device.Port(int(p.local.Port)) },
		FindNextHop: func(path devx.Path) error { _, err := pd.ResolveMAC(path.Route); return err },
	}}, nil
}

func (d *domain) Port() *rdmaport.Port { return &d.live }

func (d *domain) Check() error { return d.live.Check() }

func (d *domain) Resolve(peer driver.Peer) error { return rcproto.Resolve(&d.live, peer) }

func (d *domain) UnpackKey(key *uct.RemoteKey, packed []byte) (driver.Binding, error) {
	return rcproto.UnpackKey(key, packed)
}

func (d *domain) OpenInterface(host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
	return d.newInterface(d, host, config)
}

func (d *domain) Close() error { return d.device.Close() }

// addressVector returns a path from a GID of the given type as entries carry it, without
// its target. On RoCE it may wait for the next hop's address.
func (d *domain) addressVector(path devx.Path, gid ibpath.GIDType) (vector mlx5hw.AddressVector, err error) {
	var mac [6]byte
	if gid != ibpath.GIDInfiniBand {
		mac, err = d.pd.ResolveMAC(path.Route)
		if err != nil {
			return vector, err
		}
	}
	destination := mlx5hw.DestinationOf(path.Route, gid, mac)
	destination.Compact = d.device.Caps().CompactAV && !path.Global
	return destination.Encode(), nil
}

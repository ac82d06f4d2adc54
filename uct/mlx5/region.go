package mlx5

import (
	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

var keyFlags = map[uct.Access]devx.Access{
	uct.RemoteRead: devx.RemoteRead, uct.RemoteWrite: devx.RemoteWrite, uct.RemoteAtomic: devx.RemoteAtomic,
	uct.Unordered: devx.RelaxedOrdering, uct.OnDemand: devx.OnDemand,
}

func accessOf(region *uct.Region) (access devx.Access) {
	if region.Access()&uct.ReadOnly == 0 {
		access = devx.LocalWrite
	}
	for asked, flag := range keyFlags {
		if region.Access()&asked != 0 {
			access |= flag
		}
	}
	return access
}

func (d *domain) Register(region *uct.Region) (driver.Registration, error) {
	if region.Access()&uct.Implicit != 0 {
		key, err := d.implicit.Get(func() (*devx.MKey, error) { return d.pd.RegisterImplicit(devx.LocalWrite) })
		if err != nil {
			return driver.Registration{}, err
		}
		return rcproto.ImplicitRegistration(key.Key, key.Prefetch), nil
	}
	key, err := d.pd.Register(region.Bytes(), accessOf(region))
	if err != nil {
		return driver.Registration{}, err
	}
	return registration(region, key), nil
}

func (d *domain) RegisterDMABuf(region *uct.Region, buf driver.DMABuf) (driver.Registration, error) {
	key, err := d.pd.RegisterDMABuf(buf.FD, buf.Offset, uint64(len(region.Bytes())), accessOf(region))
	if err != nil {
		return driver.Registration{}, err
	}
	return registration(region, key), nil
}

func registration(region *uct.Region, key *devx.MKey) driver.Registration {
	r := rcproto.NewRegistration(region, key.Key, rcproto.Remote{Addr: key.Addr, Key: key.Key}, key)
	r.Prefetch = key.Prefetch
	return r
}

package verbs

import (
	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/rdma/iova"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

var regionFlags = map[uct.Access]ibv.Access{
	uct.RemoteRead: ibv.RemoteRead, uct.RemoteWrite: ibv.RemoteWrite, uct.RemoteAtomic: ibv.RemoteAtomic,
	uct.OnDemand: ibv.OnDemand,
}

func (d *domain) accessOf(region *uct.Region) (access ibv.Access) {
	if region.Access()&uct.ReadOnly == 0 {
		access = ibv.LocalWrite
	}
	for asked, flag := range regionFlags {
		if region.Access()&asked != 0 {
			access |= flag
		}
	}
	if region.Access()&uct.Unordered != 0 && d.device.Driver() == "mlx5" { // others may refuse the flag
		access |= ibv.RelaxedOrdering
	}
	return access
}

func (d *domain) Register(region *uct.Region) (driver.Registration, error) {
	if region.Access()&uct.Implicit != 0 {
		mr, err := d.implicit.Get(func() (*ibv.MR, error) { return d.pd.RegisterImplicit(ibv.LocalWrite) })
		if err != nil {
			return driver.Registration{}, err
		}
		return rcproto.ImplicitRegistration(mr.LKey(), mr.Prefetch), nil
	}
	mr, err := d.pd.Register(region.Bytes(), d.accessOf(region))
	if err != nil {
		return driver.Registration{}, err
	}
	return registration(region, mr), nil
}

func (d *domain) RegisterDMABuf(region *uct.Region, buf driver.DMABuf) (driver.Registration, error) {
	size := uint64(len(region.Bytes()))
	mr, err := d.pd.RegisterDMABufAt(buf.FD, buf.Offset, size, iova.Random(buf.Offset, size), d.accessOf(region))
	if err != nil {
		return driver.Registration{}, err
	}
	return registration(region, mr), nil
}

func registration(region *uct.Region, mr *ibv.MR) driver.Registration {
	r := rcproto.NewRegistration(region, mr.LKey(), rcproto.Remote(mr.Remote(0)), mr)
	r.Prefetch = mr.Prefetch
	return r
}

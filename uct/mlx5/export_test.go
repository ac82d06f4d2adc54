package mlx5

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// Aged is a Transport whose CQs have been in use for long. A device counts only
// 24 bits of a CQ's index, so Age is the rest of the driver's.
type Aged struct {
	Transport
	Age uint32
}

func (a *Aged) Open(device string) (_ *uct.Domain, err error) {
	a.RC, err = rcproto.Complete(a.RC)
	if err != nil {
		return nil, err
	}
	return a.openDomain(a.Name(), device, func(d *domain, host *driver.InterfaceHost, config uct.InterfaceConfig) (driver.Interface, error) {
		dev, err := a.newDevice(d, host)
		if err != nil {
			return nil, err
		}
		for _, cq := range []*completionQueue{&dev.sendCQ, &dev.recvCQ} {
			ring := mlx5hw.Ring(cq.object.Ring)
			ring.Start |= a.Age
			cq.Init(ring, cq.object.Number(), dev.uar.Page)
		}
		return rcproto.NewInterface(host, config, a.RC, dev)
	})
}

package mlx5sim

import (
	"cmp"
	"fmt"
	"syscall"
	"time"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

func (d *driver) Port(num int) (attr devx.PortAttr, err error) {
	err = d.step("Port", func() error {
		p := d.adapter.portNumbered(num)
		if p == nil {
			return invalid("no port %d", num)
		}
		attr = p.attr()
		return nil
	})
	return attr, err
}

func (p *port) attr() ibpath.PortAttr {
	cfg := &p.owner.cfg
	attr := ibpath.PortAttr{
		Num: p.number, State: ibpath.PortActive, Link: ibpath.InfiniBand, LID: p.lid,
		ActiveMTU: p.mtu, MaxMTU: ibpath.MTU4096, MaxMessage: maxMessage, Pkeys: []uint16{defaultPkey},
		Gbps: cmp.Or(cfg.Gbps, 100), NUMANode: cfg.NUMANode,
	}
	if p.down {
		attr.State = ibpath.PortDown
	}
	var netdev string
	if cfg.RoCE {
		attr.Link, attr.LID, attr.GRHRequired = ibpath.Ethernet, 0, true
		netdev = fmt.Sprintf("sim%d", p.lid-1)
	}
	for i, e := range p.gids {
		if !e.inUse() {
			continue
		}
		entry := ibpath.GIDEntry{GID: e.gid, Index: uint8(i), Type: e.kind, Netdev: netdev}
		for _, address := range p.addresses {
			if address.Addr() == e.gid.IP() {
				entry.PrefixLen = uint8(address.Bits())
			}
		}
		attr.GIDs = append(attr.GIDs, entry)
	}
	return attr
}

func (d *driver) ResolveMAC(pd devx.Handle, route devx.Route) (mac [6]byte, err error) {
	var wait time.Duration
	err = d.step("ResolveMAC", func() error {
		if _, err := d.pd(pd); err != nil {
			return err
		}
		p := d.adapter.portNumbered(int(route.Port))
		if !d.adapter.cfg.RoCE || p == nil || p.source(&destination{sourceIndex: route.SGIDIndex}) == nil {
			return invalid("port %d has no RoCE GID %d", route.Port, route.SGIDIndex)
		}
		owner := p.find(func(to *port) bool { return to.hasGID(route.DGID) })
		if owner == nil || !p.neighbours[route.DGID] {
			wait = d.adapter.faults.ResolveDelay
		}
		if owner == nil {
			return fmt.Errorf("mlx5sim: no port on the network has the address %v: %w", route.DGID, syscall.ETIMEDOUT)
		}
		mac, p.neighbours[route.DGID] = owner.mac, true
		return nil
	})
	time.Sleep(wait)
	return mac, err
}

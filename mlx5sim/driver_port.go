package mlx5sim

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

func (d *driver) Port(num int) (attr devx.PortAttr, err error) {
	err = d.step("Port", func() error {
		if num != portNumber {
			return invalid("no port %d", num)
		}
		attr = d.adapter.portAttr()
		return nil
	})
	return attr, err
}

func (a *Adapter) portAttr() ibpath.PortAttr {
	attr := ibpath.PortAttr{
		Num: portNumber, State: ibpath.PortActive, Link: ibpath.InfiniBand, LID: a.lid,
		ActiveMTU: a.mtu, MaxMTU: ibpath.MTU4096, MaxMessage: maxMessage, Pkeys: []uint16{defaultPkey},
	}
	var netdev string
	if a.cfg.RoCE {
		attr.Link, attr.LID, attr.GRHRequired = ibpath.Ethernet, 0, true
		netdev = fmt.Sprintf("sim%d", a.lid-1)
	}
	for i, e := range a.gids {
		if e.inUse() {
			attr.GIDs = append(attr.GIDs, ibpath.GIDEntry{GID: e.gid, Index: uint8(i), Type: e.kind, Netdev: netdev})
		}
	}
	return attr
}

func (d *driver) ResolveMAC(pd devx.Handle, route devx.Route) (mac [6]byte, err error) {
	err = d.step("ResolveMAC", func() error {
		if _, err := d.pd(pd); err != nil {
			return err
		}
		a := d.adapter
		if !a.cfg.RoCE || route.Port != portNumber || a.source(&destination{sourceIndex: route.SGIDIndex}) == nil {
			return invalid("port %d has no RoCE GID %d", route.Port, route.SGIDIndex)
		}
		owner := a.fabric.find(func(b *Adapter) bool {
			return b.cfg.RoCE && slices.ContainsFunc(b.gids[:], func(e gidEntry) bool { return e.inUse() && e.gid == route.DGID })
		})
		if owner == nil {
			return fmt.Errorf("mlx5sim: no adapter on the fabric has the address %v: %w", route.DGID, syscall.ETIMEDOUT)
		}
		mac = owner.mac
		return nil
	})
	return mac, err
}

package mlx5sim

import (
	"net/netip"
	"slices"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// MaxPorts is the most ports that an adapter has.
const MaxPorts = 2

const (
	gidTableSize = 32
	defaultPkey  = 0xffff
	bondedLinks  = 2
)

// port is a place on the fabric.
type port struct {
	owner   *Adapter
	number  uint8 // on its adapter, from 1
	network uint8
	down    bool

	lid  uint16 // also the port's number on the fabric, on RoCE too
	mtu  ibpath.MTU
	guid uint64
	mac  [6]byte
	gids [gidTableSize]gidEntry

	sent, received portTraffic

	frameSize uint32 // the Ethernet MTU, as Linux last set it

	// In process, the model keeps what the kernel would know.
	addresses  []netip.Prefix
	neighbours map[ibpath.GID]bool // resolved so far
}

type gidEntry struct {
	gid  ibpath.GID
	kind ibpath.GIDType
	mac  [6]byte
}

func (e *gidEntry) inUse() bool { return e.gid != ibpath.GID{} }

// addPort adds a port and gives it its addresses. On RoCE in a guest, Linux fills
// the GID table; in process it holds what Linux would put there, in which the
// entry to use is not the first.
func (a *Adapter) addPort(mtu ibpath.MTU) {
	f := a.fabric
	lid := uint16(len(f.ports) + 1)
	p := &port{
		owner: a, number: uint8(len(a.ports) + 1), network: a.cfg.Networks[len(a.ports)], lid: lid, mtu: mtu,
		guid: 0x02<<56 | uint64(f.subnet)<<16 | uint64(lid), neighbours: map[ibpath.GID]bool{},
	}
	a.ports, f.ports = append(a.ports, p), append(f.ports, p)
	p.mac = [6]byte{0x02, byte(p.guid >> 32), byte(p.guid >> 24), byte(p.guid >> 16), byte(lid >> 8), byte(lid)}
	linkLocal := ibpath.GID{0xfe, 0x80}
	be.PutUint64(linkLocal[8:], p.guid)
	switch {
	case !a.cfg.RoCE:
		p.gids[0].gid = linkLocal
		if !a.host.trapsDoorbells() { // so that another process's fabric is another subnet
			p.gids[0].gid[1] = 0xc0
			be.PutUint32(p.gids[0].gid[4:], f.subnet)
		}
	case !a.host.trapsDoorbells():
		p.addGID(linkLocal)
		ip := [4]byte{198, 18, byte(lid >> 8), byte(lid)}
		if p.network != 0 {
			ip[0], ip[1] = 10, p.network
		}
		p.setAddresses([]netip.Prefix{netip.PrefixFrom(netip.AddrFrom4(ip), 16)})
	}
}

// addGID takes the first free entries, one for each version of RoCE.
func (p *port) addGID(gid ibpath.GID) {
	for _, kind := range [...]ibpath.GIDType{ibpath.GIDRoCEv1, ibpath.GIDRoCEv2} {
		p.gids[slices.Index(p.gids[:], gidEntry{})] = gidEntry{gid, kind, p.mac}
	}
}

// setAddresses leaves the addresses that stay at their indices.
func (p *port) setAddresses(addresses []netip.Prefix) {
	for _, old := range p.addresses {
		for i, e := range p.gids {
			if e.gid == old.Addr().As16() && !slices.Contains(addresses, old) {
				p.gids[i] = gidEntry{}
			}
		}
	}
	for _, address := range addresses {
		if gid := ibpath.GID(address.Addr().As16()); !p.hasGID(gid) {
			p.addGID(gid)
		}
	}
	p.addresses = slices.Clone(addresses)
}

func (p *port) hasGID(gid ibpath.GID) bool {
	return slices.ContainsFunc(p.gids[:], func(e gidEntry) bool { return e.inUse() && e.gid == gid })
}

// portNumbered returns a port of the adapter's, or nil.
func (a *Adapter) portNumbered(number int) *port {
	if number < 1 || number > len(a.ports) {
		return nil
	}
	return a.ports[number-1]
}

// destination is an address, from a QP context or a datagram's send entry.
type destination struct {
	lid         uint16
	sl          uint8
	global      bool // with a GRH or IP header
	sourceIndex uint8
	gid         ibpath.GID
	mac         [6]byte

	hopLimit, trafficClass uint8
	flowLabel              uint32
}

// source returns the GID that packets to d come from, or nil.
func (p *port) source(d *destination) *gidEntry {
	if d.sourceIndex >= gidTableSize || !p.gids[d.sourceIndex].inUse() {
		return nil
	}
	return &p.gids[d.sourceIndex]
}

func (p *port) carries() bool { return !p.down && !p.owner.faults.Unreachable }

// reaches reports whether a working network joins the two ports.
func (p *port) reaches(to *port) bool {
	return p.carries() && to.carries() && p.network == to.network && p.owner.cfg.RoCE == to.owner.cfg.RoCE
}

// route returns the port that a packet from p to d arrives at, or nil.
func (p *port) route(d *destination) *port {
	ports, source := p.owner.fabric.ports, p.source(d)
	switch {
	case d.global && source == nil:
	case p.owner.cfg.RoCE:
		want := gidEntry{d.gid, source.kind, d.mac}
		return p.find(func(to *port) bool { return slices.Contains(to.gids[:], want) })
	case d.lid > 0 && int(d.lid) <= len(ports):
		if to := ports[d.lid-1]; p.reaches(to) && (!d.global || to.gids[0].gid == d.gid) {
			return to
		}
	}
	return nil
}

// find returns a port that p reaches, or nil.
func (p *port) find(match func(*port) bool) *port {
	for _, to := range p.owner.fabric.ports {
		if p.reaches(to) && match(to) {
			return to
		}
	}
	return nil
}

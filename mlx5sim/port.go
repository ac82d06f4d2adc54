package mlx5sim

import (
	"slices"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

const (
	portNumber   = 1
	gidTableSize = 32
	defaultPkey  = 0xffff
)

// port is an adapter's place on the fabric.
type port struct {
	lid  uint16 // also the adapter's number, on RoCE too
	mtu  ibpath.MTU
	guid uint64
	mac  [6]byte
	gids [gidTableSize]gidEntry

	frameSize uint32 // the Ethernet MTU, as Linux last set it
}

type gidEntry struct {
	gid  ibpath.GID
	kind ibpath.GIDType
	mac  [6]byte
}

func (e *gidEntry) inUse() bool { return e.gid != ibpath.GID{} }

// initPort gives the port its addresses. On RoCE in a guest, Linux fills the
// GID table; in process it holds what Linux would put there, in which the entry
// to use is not the first.
func (a *Adapter) initPort(lid uint16, mtu ibpath.MTU) {
	a.lid, a.mtu = lid, mtu
	a.guid = 0x02<<56 | uint64(a.fabric.subnet)<<16 | uint64(lid)
	a.mac = [6]byte{0x02, byte(a.guid >> 32), byte(a.guid >> 24), byte(a.guid >> 16), byte(lid >> 8), byte(lid)}
	linkLocal := ibpath.GID{0xfe, 0x80}
	be.PutUint64(linkLocal[8:], a.guid)
	switch {
	case !a.cfg.RoCE:
		a.gids[0].gid = linkLocal
		if !a.host.trapsDoorbells() { // so that another process's fabric is another subnet
			a.gids[0].gid[1] = 0xc0
			be.PutUint32(a.gids[0].gid[4:], a.fabric.subnet)
		}
	case !a.host.trapsDoorbells():
		ipv4 := ibpath.GID{10: 0xff, 0xff, 198, 18, byte(lid >> 8), byte(lid)}
		for i, gid := range [...]ibpath.GID{linkLocal, ipv4} {
			a.gids[2*i] = gidEntry{gid, ibpath.GIDRoCEv1, a.mac}
			a.gids[2*i+1] = gidEntry{gid, ibpath.GIDRoCEv2, a.mac}
		}
	}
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
func (a *Adapter) source(d *destination) *gidEntry {
	if d.sourceIndex >= gidTableSize || !a.gids[d.sourceIndex].inUse() {
		return nil
	}
	return &a.gids[d.sourceIndex]
}

// route returns the adapter that a packet from a to d arrives at, or nil.
func (a *Adapter) route(d *destination) *Adapter {
	var to *Adapter
	adapters, source := a.fabric.adapters, a.source(d)
	switch {
	case a.faults.Unreachable, d.global && source == nil:
	case a.cfg.RoCE:
		want := gidEntry{d.gid, source.kind, d.mac}
		to = a.fabric.find(func(b *Adapter) bool { return b.cfg.RoCE && slices.Contains(b.gids[:], want) })
	case d.lid > 0 && int(d.lid) <= len(adapters):
		if b := adapters[d.lid-1]; !b.cfg.RoCE && (!d.global || b.gids[0].gid == d.gid) {
			to = b
		}
	}
	if to == nil || to.faults.Unreachable {
		return nil
	}
	return to
}

func (f *Fabric) find(match func(*Adapter) bool) *Adapter {
	if i := slices.IndexFunc(f.adapters, match); i >= 0 {
		return f.adapters[i]
	}
	return nil
}

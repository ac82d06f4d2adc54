package mlx5sim

import (
	"cmp"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

const (
	// A size field of 0 means these many entries in an InfiniBand port's tables.
	ibGIDs, pkeys = 8, 128

	statusUp = 1
)

func (a *Adapter) queryIBPort(c *command) {
	const linkUp, hasConnectionManager = 5, 1 << 16
	p := mlx5ifc.QueryHCAVportContextOut(c.out).HCAVportContext()
	setAll(uint32(ibpath.PortActive), p.PortState(), p.VportState())
	setAll(uint32(a.lid), p.LID(), p.SmLID())
	p.PortPhysicalState().Set(linkUp)
	p.CapMask1FieldSelect().Set(hasConnectionManager) // which the kernel may announce
	a.setGUIDs(p.SystemImageGUID(), p.PortGUID(), p.NodeGUID())
}

func (a *Adapter) setGUIDs(fields ...mlx5ifc.Field64) {
	for _, f := range fields {
		f.Set(a.guid)
	}
}

func (a *Adapter) queryGID(c *command) {
	index := mlx5ifc.QueryHCAVportGIDIn(c.in).GIDIndex().Get()
	c.require(index < ibGIDs, "no GID %d", index)
	if c.ok() {
		mlx5ifc.QueryHCAVportGIDOut(c.out).GidsNum().Set(1)
		copy(c.out[mlx5ifc.QueryHCAVportGIDOutSize:], a.gids[index].gid[:])
	}
}

func (a *Adapter) queryPkey(c *command) {
	index := mlx5ifc.QueryHCAVportPkeyIn(c.in).PkeyIndex().Get()
	c.require(index < pkeys, "no partition %d", index)
	if index == 0 {
		mlx5ifc.QueryHCAVportPkeyOut(c.out).First().Set(defaultPkey)
	}
}

func (a *Adapter) queryEthernetPort(c *command) {
	p := mlx5ifc.QueryNICVportContextOut(c.out).NICVportContext()
	p.RoceEn().Set(a.cfg.RoCE)
	p.MTU().Set(a.frameSize)
	p.PermanentAddress().MACAddr4732().Set(uint32(be.Uint16(a.mac[:])))
	p.PermanentAddress().MACAddr310().Set(be.Uint32(a.mac[2:]))
	a.setGUIDs(p.SystemImageGUID(), p.PortGUID(), p.NodeGUID())
}

func (a *Adapter) modifyEthernetPort(c *command) {
	a.frameSize = cmp.Or(mlx5ifc.ModifyNICVportContextIn(c.in).NICVportContext().MTU().Get(), a.frameSize)
}

func (a *Adapter) queryPortState(c *command) {
	out := mlx5ifc.QueryVportStateOut(c.out)
	setAll(statusUp, out.AdminState(), out.State())
}

func (a *Adapter) queryBond(c *command) {
	const active = 1
	if a.cfg.Bonded {
		mlx5ifc.QueryLAGOut(c.out).Ctx().LAGState().Set(active)
	}
}

// portCaps announces the ports, and how they order packets.
func (a *Adapter) portCaps(c mlx5ifc.CmdHCACap) {
	c.NumPorts().Set(uint32(len(a.ports)))
	if a.cfg.RoCE && len(a.ports) > 1 {
		c.NumPorts().Set(1)
		c.NumVhcaPorts().Set(uint32(len(a.ports)))
	}
	if a.cfg.Bonded {
		c.Init2LAGTXPortAffinity().Set(true)
		c.NumLAGPorts().Set(bondedLinks)
	}
	c.OooSLMask().Set(a.cfg.AdaptiveRouting && !a.cfg.RoCE)
	c.DpOrderingOooRwRC().Set(a.canForceOrder() || a.cfg.AdaptiveRouting && a.cfg.RoCE)
	c.HCACap2().Set(a.canForceOrder())
	c.MKCOrderWriteAfterWriteRoOnly().Set(a.cfg.RelaxedKeysOnly)
}

func (a *Adapter) canForceOrder() bool { return a.cfg.AdaptiveRouting && !a.cfg.NoForcedOrder }

func macOf(high, low mlx5ifc.Field) (mac [6]byte) {
	be.PutUint16(mac[:], uint16(high.Get()))
	be.PutUint32(mac[2:], low.Get())
	return mac
}

func (a *Adapter) setRoCEAddress(c *command) {
	const version2 = 2
	in := mlx5ifc.SetRoceAddressIn(c.in)
	index, address := in.RoceAddressIndex().Get(), in.RoceAddress()
	c.require(a.cfg.RoCE && index < gidTableSize, "no RoCE address %d", index)
	if !c.ok() {
		return
	}
	e := gidEntry{ibpath.GID(address.SourceL3Address()), ibpath.GIDRoCEv1, macOf(address.SourceMAC4732(), address.SourceMAC310())}
	if address.RoceVersion().Get() == version2 {
		e.kind = ibpath.GIDRoCEv2
	}
	a.gids[index] = e
}

// accessRegister answers the port registers that Linux reads, and echoes the
// others.
func (a *Adapter) accessRegister(c *command) {
	const (
		width4X, speedEDR, ethernet100G = 1 << 1, 1 << 5, 1 << 20
		oneVirtualLane                  = 1
		largestRegister                 = 512
	)
	in := mlx5ifc.AccessRegisterIn(c.in)
	value := make([]byte, max(largestRegister, len(c.in)))
	copy(value, in.RegisterData())
	switch in.RegisterID().Get() {
	case mlx5ifc.RegPtys:
		r := mlx5ifc.PtysReg(value)
		r.IBLinkWidthOper().Set(width4X)
		r.IBProtoOper().Set(speedEDR)
		setAll(ethernet100G, r.EthProtoCapability(), r.EthProtoAdmin(), r.EthProtoOper())
	case mlx5ifc.RegPmtu:
		r, mtu := mlx5ifc.PmtuReg(value), a.mtu.Bytes()
		if a.cfg.RoCE {
			mtu = max(ethernetMTU, mtu) + frameOverhead
		}
		setAll(uint32(mtu), r.MaxMTU(), r.AdminMTU(), r.OperMTU())
	case mlx5ifc.RegPvlc:
		setAll(oneVirtualLane, mlx5ifc.PvlcReg(value).VlHWCap(), mlx5ifc.PvlcReg(value).VlOperational())
	case mlx5ifc.RegPaos:
		setAll(statusUp, mlx5ifc.PaosReg(value).AdminStatus(), mlx5ifc.PaosReg(value).OperStatus())
	}
	copy(c.out[mlx5ifc.AccessRegisterOutSize:], value)
}

// echoMAD answers a management datagram with itself. With ib_virt, Linux asks
// only for the node's description so.
func (a *Adapter) echoMAD(c *command) {
	copy(mlx5ifc.MadIfcOut(c.out).ResponseMadPacket(), mlx5ifc.MadIfcIn(c.in).Mad())
}

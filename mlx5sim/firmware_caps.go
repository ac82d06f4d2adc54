package mlx5sim

import "github.com/gouct/gouct/internal/mlx5/mlx5ifc"

// The limits that the capabilities state and the commands enforce.
const (
	logMaxQP        = 18
	logMaxSRQ       = 23
	logMaxQueueSize = 15
	logMaxCQSize    = 22
	logMaxMessage   = 30
	maxMessage      = 1 << logMaxMessage
	logMaxReadDepth = 4
	logMaxTagList   = 15
	logMaxKeyList   = 16
	maxFixedKeyList = 1 << 20 // which Linux fills with one entry for each GiB of addresses
	maxIndirection  = 4
	logBlueFlame    = 9 // of a register's two halves together
)

const (
	portTypeEthernet = 1
	capsSize         = 4096
)

func (a *Adapter) queryCaps(c *command) {
	caps := make([]byte, capsSize)
	switch kind := c.opMod() >> 1; {
	case kind == mlx5ifc.CapGeneral:
		a.generalCaps(caps)
	case kind == mlx5ifc.CapGeneral2 && a.canForceOrder():
		mlx5ifc.CmdHCACap2(caps).DpOrderingForce().Set(true)
	case kind == mlx5ifc.CapAtomic:
		a.atomicCaps(caps)
	case kind == mlx5ifc.CapOdp && a.pagesOnDemand():
		a.pagingCaps(caps)
	case kind == mlx5ifc.CapDevMem && !a.cfg.NoDeviceMemory:
		deviceMemoryCaps(caps)
	case kind == mlx5ifc.CapRoce && a.cfg.RoCE:
		roceCaps(caps)
	case kind == mlx5ifc.CapEthernetOffloads && a.cfg.RoCE:
		ethernetCaps(caps)
	case kind == mlx5ifc.CapFlowTable && a.cfg.RoCE:
		flowTableCaps(caps)
	case kind == mlx5ifc.CapFlowTable: // which programs ask for unannounced
	default:
		c.refuse(mlx5ifc.StatusBadParamErr, "the general capabilities do not announce those of type %#x", kind)
	}
	copy(c.out[headerSize:], caps)
}

func setAll(value uint32, fields ...mlx5ifc.Field) {
	for _, f := range fields {
		f.Set(value)
	}
}

func setFlags(on bool, flags ...mlx5ifc.Flag) {
	for _, f := range flags {
		f.Set(on)
	}
}

func (a *Adapter) generalCaps(c mlx5ifc.CmdHCACap) {
	queueCaps(c)
	keyCaps(c)
	setFlags(true, c.RC(), c.UC(), c.UD(), c.XRC(), c.APM(), c.Atomic(), c.CompactAddressVector(), c.VportCounters())
	setFlags(!a.cfg.NoDeviceMemory, c.DeviceMemory())
	setFlags(a.pagesOnDemand(), c.Pg(), c.NullMkey())
	setFlags(!a.cfg.NoWindows, c.Imaicl())
	setFlags(!a.cfg.NoECE, c.ECESupport())
	setFlags(!a.cfg.NoBlueFlame, c.BF())
	setFlags(!a.cfg.RoCE, c.IBVirt())
	setAll(24, c.LogMaxPD(), c.LogMaxXRCD())
	setAll(logMaxReadDepth, c.LogMaxRaReqQP(), c.LogMaxRaResQP())
	a.portCaps(c)
	a.dcCaps(c)
	c.LogMaxMsg().Set(logMaxMessage)
	c.LogMaxEQ().Set(6)
	c.LogPgSz().Set(logPageSize)
	c.UARSz().Set(4) // 16 MiB
	c.LogBFRegSize().Set(logBlueFlame)
	c.LogMaxMcg().Set(logMaxGroups)
	c.MaxQPMcg().Set(maxMembers)
	c.MaxQPCnt().Set(256)
	c.StatRateSupport().Set(1)
	c.DeviceFrequencyKhz().Set(1_000_000)
	c.DeviceFrequencyMhz().Set(1000)
	if !a.cfg.NoDEVX {
		c.LogMaxUctx().Set(16)
		c.LogMaxUMEM().Set(24)
	}
	if !a.cfg.NoTagMatching {
		setFlags(true, c.TagMatching(), c.RndvOffloadRC())
		setFlags(!a.cfg.NoMultiPacket, c.ExtStrideNumRange(), c.IBStridingWQCQFirstIndication())
		c.LogTagMatchingListSz().Set(logMaxTagList)
		c.LogMaxXRQ().Set(logMaxSRQ)
	}
	if a.cfg.RoCE {
		c.PortType().Set(portTypeEthernet)
		setFlags(true, c.Roce(), c.EthNetOffloads(), c.NICFlowTable())
		setAll(16, c.LogMaxRQ(), c.LogMaxTir(), c.LogMaxTis(), c.LogMaxRqt(), c.LogMaxTransportDomain())
		setAll(8, c.LogMaxRqtSize(), c.LogMaxVlanList(), c.LogMaxCurrentMcList(), c.LogMaxCurrentUCList())
	}
}

func queueCaps(c mlx5ifc.CmdHCACap) {
	setFlags(true, c.SctrDataCQE(), c.CQOI(), c.CQResize(), c.CQModeration(), c.BasicCyclicRcvWQE())
	setAll(logMaxQP, c.LogMaxQP(), c.LogMaxSQ())
	setAll(logMaxSRQ, c.LogMaxSRQ(), c.LogMaxRMP())
	setAll(logMaxQueueSize, c.LogMaxQPSz(), c.LogMaxSRQSz(), c.LogMaxWQSz())
	setAll(logMaxCQSize, c.LogMaxCQSz(), c.LogMaxEQSz())
	c.LogMaxCQ().Set(24)
	c.CQEVersion().Set(1)
	c.MaxWQESzSQ().Set(maxSendEntry)
	c.MaxWQESzRQ().Set(maxRecvEntry)
}

func keyCaps(c mlx5ifc.CmdHCACap) {
	setFlags(true, c.FixedBufferSize(), c.UMRExtendedTranslationOffset())
	c.LogMaxMkey().Set(24)
	c.LogMaxMrwSz().Set(64)
	c.LogMaxKLMListSize().Set(logMaxKeyList)
	c.MaxIndirection().Set(maxIndirection)
}

func (a *Adapter) atomicCaps(c mlx5ifc.AtomicCaps) {
	var ops, sizes uint32 = mlx5ifc.AtomicOpsCmpSwap | mlx5ifc.AtomicOpsFetchAdd, 8
	if !a.cfg.NoMaskedAtomics {
		ops, sizes = ops|mlx5ifc.AtomicOpsExtendedCmpSwap|mlx5ifc.AtomicOpsExtendedFetchAdd, sizes|4
	}
	c.AtomicOperations().Set(ops)
	setAll(sizes, c.AtomicSizeQP(), c.AtomicSizeDC()) // UCX takes what both have
	if !a.cfg.BigEndianAtomics {
		c.AtomicReq8BEndiannessMode().Set(1)
		c.SupportedAtomicReq8BEndiannessMode1().Set(true)
	}
}

func deviceMemoryCaps(c mlx5ifc.DeviceMemCap) {
	c.Memic().Set(true)
	c.MemicBarStartAddr().Set(memicOffset)
	setAll(memicSize, c.MemicBarSize(), c.MaxMemicSize())
	c.LogMaxMemicAddrAlignment().Set(logPageSize - 6) // in units of 64 bytes
}

const (
	roceUDPPort   = 4791
	minSourcePort = 0xc000
)

func roceCaps(c mlx5ifc.RoceCap) {
	const ipv4AndIPv6, v1AndV2 = 6, 5
	c.RoceAPM().Set(true)
	c.L3Type().Set(ipv4AndIPv6)
	c.RoceVersion().Set(v1AndV2)
	c.RoceAddressTableSize().Set(gidTableSize)
	c.RRoceDestUDPPort().Set(roceUDPPort)
	c.RRoceMinSrcUDPPort().Set(minSourcePort)
	c.RRoceMaxSrcUDPPort().Set(0xffff)
}

func (a *Adapter) queryISSI(c *command) {
	mlx5ifc.QueryISSIOut(c.out).SupportedISSIDw0().Set(1 << 1)
}

func (a *Adapter) queryAdapter(c *command) {
	const mellanoxOUI = 0x2c9
	block := mlx5ifc.QueryAdapterOut(c.out).QueryAdapterStruct()
	block.IeeeVendorID().Set(mellanoxOUI)
	copy(block.VsdContdPsid(), "MLX5SIM")
}

package devx

import "github.com/gouct/gouct/internal/mlx5/mlx5ifc"

// Caps is what a device says that it can do.
type Caps struct {
	Ports  int
	RC, UD bool

	MaxQPs        int
	MaxQPEntries  int // 64-byte blocks in a send queue, or entries in a receive queue
	MaxSRQEntries int // 0 if the device has no RMPs
	MaxCQEntries  int
	MaxSendWQE    int // bytes, which bounds inline data too
	MaxRecvWQE    int // bytes
	MaxMessage    int // bytes
	MaxReadDepth  int // reads and atomics in flight on a QP, in either direction

	// UserIndex means that CQEs carry [QPConfig.UserIndex].
	UserIndex bool
	// ScatterToCQE means that small payloads can arrive inside their CQE.
	ScatterToCQE bool
	// CompactAV means that a UD send without a GRH needs a 16-byte address only.
	CompactAV bool
	// BlueFlameSize is the size of each half of a BlueFlame register, or 0.
	BlueFlameSize int
	// DeviceMemory is the largest allocation of the device's own memory, or 0.
	DeviceMemory int
	Atomics      AtomicCaps

	// InOrder means that a QP's requests are sure to reach the peer in the order
	// posted. Otherwise adaptive routing may let one overtake an earlier write,
	// unless it has a strong-order fence.
	InOrder bool
	// ForcesOrder means that InOrder holds only because QPs refuse adaptive routing.
	ForcesOrder bool
	// RelaxedKeysOnly means that every memory key has [RelaxedOrdering], so that
	// only a read, an atomic or a completion proves that a write is in memory.
	RelaxedKeysOnly bool

	DC DCCaps

	// OnDemand means that RC works on [OnDemand] keys, and Implicit that
	// [PD.RegisterImplicit] does.
	OnDemand, Implicit bool
	// Windows means that [PD.AllocWindow] works.
	Windows bool
	// ECE means that [Device.SetECE] works.
	ECE bool

	// MaxTags is the most receives that an XRQ can match, or 0.
	MaxTags int
	// Rendezvous means that an XRQ can fetch a matched message's data itself.
	Rendezvous bool
	// MultiPacket means that an XRQ takes [SRQConfig.PacketSize].
	MultiPacket bool
}

// AtomicCaps says which atomics a device has.
type AtomicCaps struct {
	// Plain is 64-bit fetch-and-add and compare-and-swap.
	Plain bool
	// Masked32 and Masked64 are the masked forms, which give and, or, xor, swap
	// and every 32-bit operation.
	Masked32, Masked64 bool
	// BigEndian64 means that a fetched 64-bit value arrives big-endian rather
	// than in host order. A 32-bit value always does.
	BigEndian64 bool
}

// mode is the responder's setting that admits every atomic above, or 0 if the
// device has none.
func (a AtomicCaps) mode() uint32 {
	switch {
	case a.Masked32 || a.Masked64:
		return mlx5ifc.AtomicMode8B
	case a.Plain:
		return mlx5ifc.AtomicModeIBComp
	}
	return 0
}

// queryCaps returns the current, rather than the maximum, values of one group.
func (d *Device) queryCaps(group uint32) ([]byte, error) {
	const current = 1
	in := newCommand(mlx5ifc.OpQueryHCACap, mlx5ifc.MboxInSize)
	mlx5ifc.MboxIn(in).OpMod().Set(group<<1 | current)
	out := make(mlx5ifc.QueryHCACapOut, mlx5ifc.QueryHCACapOutSize)
	return out.Capability(), d.command(in, out)
}

func (d *Device) loadCaps() error {
	raw, err := d.queryCaps(mlx5ifc.CapGeneral)
	if err != nil {
		return err
	}
	general := mlx5ifc.CmdHCACap(raw)
	d.caps = generalCaps(general)
	if general.Atomic().Get() {
		raw, err = d.queryCaps(mlx5ifc.CapAtomic)
		if err != nil {
			return err
		}
		d.caps.Atomics = atomicCaps(raw, mlx5ifc.AtomicCaps(raw).AtomicSizeQP().Get())
		d.caps.DC.Atomics = atomicCaps(raw, mlx5ifc.AtomicCaps(raw).AtomicSizeDC().Get())
	}
	if general.DeviceMemory().Get() {
		raw, err = d.queryCaps(mlx5ifc.CapDevMem)
		if err != nil {
			return err
		}
		if c := mlx5ifc.DeviceMemCap(raw); c.Memic().Get() {
			d.caps.DeviceMemory = int(c.MaxMemicSize().Get())
		}
	}
	d.loadPagingCaps(general)
	if general.Init2LAGTXPortAffinity().Get() {
		d.bondedPorts = d.queryBond(general.NumLAGPorts().Get())
	}
	reorders := general.DpOrderingOooRwRC().Get() || general.DpOrderingOooAllRC().Get()
	if general.HCACap2().Get() && reorders {
		// Older kernels and firmware refuse this group, and have no such override.
		raw, err = d.queryCaps(mlx5ifc.CapGeneral2)
		d.caps.ForcesOrder = err == nil && mlx5ifc.CmdHCACap2(raw).DpOrderingForce().Get()
	}
	// An administrator may turn adaptive routing on at any time, so what counts is
	// whether the device could do it.
	d.caps.InOrder = d.caps.ForcesOrder || !reorders && !general.OooSLMask().Get()
	d.caps.DC.InOrder = d.caps.ForcesOrder || d.caps.InOrder && !general.DpOrderingOooRwDC().Get() && !general.DpOrderingOooAllDC().Get()
	return nil
}

func generalCaps(g mlx5ifc.CmdHCACap) Caps {
	// A QP's context has 4 bits for a queue's size, and a WQE's index has 16.
	const maxQPEntries, maxSRQEntries = 1 << 15, 1 << 16
	pow := func(f mlx5ifc.Field) int { return 1 << min(f.Get(), 31) }
	c := Caps{
		Ports:        int(max(g.NumPorts().Get(), g.NumVhcaPorts().Get())), // the second counts RoCE ports of other PCI functions
		RC:           g.RC().Get(),
		UD:           g.UD().Get(),
		MaxQPs:       pow(g.LogMaxQP()),
		MaxQPEntries: min(pow(g.LogMaxQPSz()), maxQPEntries),
		MaxCQEntries: pow(g.LogMaxCQSz()),
		MaxSendWQE:   int(g.MaxWQESzSQ().Get()),
		MaxRecvWQE:   int(g.MaxWQESzRQ().Get()),
		MaxMessage:   pow(g.LogMaxMsg()),
		MaxReadDepth: min(pow(g.LogMaxRaReqQP()), pow(g.LogMaxRaResQP()), 128),
		UserIndex:    g.CQEVersion().Get() >= 1,
		ScatterToCQE: g.SctrDataCQE().Get(),
		CompactAV:    g.CompactAddressVector().Get(),

		Windows:         g.Imaicl().Get(),
		ECE:             g.ECESupport().Get(),
		RelaxedKeysOnly: g.MKCOrderWriteAfterWriteRoOnly().Get(),
	}
	if g.LogMaxRMP().Get() > 0 {
		c.MaxSRQEntries = min(pow(g.LogMaxSRQSz()), maxSRQEntries)
	}
	if g.DCT().Get() {
		c.DC = DCCaps{
			Supported:    true,
			MaxSendWQE:   int(g.MaxWQESzSQDC().Get()),
			MaxReadDepth: min(pow(g.LogMaxRaReqDC()), pow(g.LogMaxRaResDC())),
		}
	}
	if g.BF().Get() {
		c.BlueFlameSize = pow(g.LogBFRegSize()) / 2
	}
	if g.TagMatching().Get() {
		c.MaxTags = min(pow(g.LogTagMatchingListSz()), 1<<15) - 1
		c.Rendezvous = g.RndvOffloadRC().Get()
		c.MultiPacket = g.ExtStrideNumRange().Get()
	}
	return c
}

func atomicCaps(a mlx5ifc.AtomicCaps, sizes uint32) AtomicCaps {
	const (
		plain  = mlx5ifc.AtomicOpsCmpSwap | mlx5ifc.AtomicOpsFetchAdd
		masked = plain | mlx5ifc.AtomicOpsExtendedCmpSwap | mlx5ifc.AtomicOpsExtendedFetchAdd
	)
	has := func(ops, bytes uint32) bool {
		return a.AtomicOperations().Get()&ops == ops && sizes&bytes != 0
	}
	return AtomicCaps{
		Plain:       has(plain, 8),
		Masked32:    has(masked, 4),
		Masked64:    has(masked, 8),
		BigEndian64: a.AtomicReq8BEndiannessMode().Get() == 0,
	}
}

// queryBond returns how many physical ports carry the device's traffic. Virtual
// functions may not ask, and are given one.
func (d *Device) queryBond(ports uint32) uint32 {
	out := make(mlx5ifc.QueryLAGOut, mlx5ifc.QueryLAGOutSize)
	if d.command(newCommand(mlx5ifc.OpQueryLAG, mlx5ifc.MboxInSize), out) != nil || out.Ctx().LAGState().Get() == 0 {
		return 1
	}
	return max(ports, 1)
}

package devx

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// DCCaps describes the dynamically connected transport, which splits a queue pair in
// two. An initiator is a reliable send queue whose every entry names a target. A target
// answers any number of initiators. The fields are those of [Caps], for DC.
type DCCaps struct {
	Supported    bool
	MaxSendWQE   int
	MaxReadDepth int
	Atomics      AtomicCaps
	InOrder      bool
}

// CheckDC says why the device cannot be used for DC, if it cannot. The error matches
// errors.ErrUnsupported.
func (d *Device) CheckDC() error {
	switch {
	case d.caps.DC.Supported:
		return nil
	case d.Fallback() != nil:
		return fmt.Errorf("DC needs DEVX, and the kernel creates this device's queues (%s): %w", d.Fallback().Error(), errors.ErrUnsupported)
	}
	return fmt.Errorf("the device's firmware has no DC: %w", errors.ErrUnsupported)
}

// CreateDCI makes a DC initiator, ready to send. It receives nothing, but names an SRQ
// all the same. Its MTU, timeouts and service level are those of cfg.Local. A request
// that fails stops it, and [QP.Reset] makes it ready again.
func (pd *PD) CreateDCI(cfg QPConfig) (*QP, error) {
	if err := pd.dev.CheckDC(); err != nil {
		return nil, err
	}
	if cfg.SRQ == nil || cfg.SendBlocks < 1 || cfg.ScatterRecv || cfg.ScatterSend {
		return nil, invalid("a DC initiator needs an SRQ and a send queue, and does not scatter to its CQEs")
	}
	qp := &QP{service: mlx5ifc.QPTypeDCI, adaptive: cfg.AdaptiveRouting}
	return pd.createQP(qp, cfg, qp.start)
}

func (qp *QP) startInitiator() error {
	caps := &qp.dev.caps
	path, err := qp.local.PathTo(qp.local.Address)
	if err != nil {
		return err
	}
	in := qp.transition(mlx5ifc.OpInit2RTRQP)
	c := in.QPC()
	c.MTU().Set(uint32(path.MTU))
	c.LogMsgMax().Set(log2(caps.MaxMessage))
	c.DpOrderingForce().Set(caps.ForcesOrder && !qp.adaptive)
	c.RAE().Set(caps.DC.Atomics.mode() != 0)
	c.AtomicMode().Set(caps.DC.Atomics.mode())
	in.OptParamMask().Set(mlx5ifc.QPOptRAE)
	if qp.local.GID.Type == ibpath.GIDInfiniBand {
		c.PrimaryAddressPath().SL().Set(uint32(path.SL))
	} else {
		c.PrimaryAddressPath().EthPrio().Set(uint32(path.SL))
	}
	qp.chooseBondedPort(in)
	if err := qp.modify(in); err != nil {
		return err
	}
	path.ReadDepth = uint8(min(int(path.ReadDepth), caps.DC.MaxReadDepth))
	return qp.startSending(&path, 0)
}

// DCTConfig describes a DC target.
type DCTConfig struct {
	// Local is the port, address and partition, from [Device.Local]. Initiators must
	// have the same MTU.
	Local *Local
	// Messages go to SRQ, and complete on CQ.
	SRQ *SRQ
	CQ  *CQ
	// Key is what each request must carry. The target ignores any other.
	Key uint64
	// Scatter lets messages of up to 64 bytes arrive inside their CQE. The CQ's
	// entries must have 128 bytes.
	Scatter bool
}

// DCT is a DC target. No request of a peer's can break it.
type DCT struct{ object }

// Number returns the target's number, which requests and CQEs name it by.
func (t *DCT) Number() uint32 { return t.number }

// CreateDCT makes a DC target, ready to receive.
func (pd *PD) CreateDCT(cfg DCTConfig) (*DCT, error) {
	if err := pd.dev.CheckDC(); err != nil {
		return nil, err
	}
	switch {
	case cfg.Local == nil || cfg.SRQ == nil || cfg.CQ == nil:
		return nil, invalid("a DC target needs Local, SRQ and CQ")
	case cfg.Scatter && (!pd.dev.caps.ScatterToCQE || cfg.CQ.Stride != 128):
		return nil, invalid("a DC target scatters only to CQEs of 128 bytes, on a device that can")
	}
	path, err := cfg.Local.PathTo(cfg.Local.Address)
	if err != nil {
		return nil, err
	}
	t := new(DCT)
	return orNil(t, pd.dev.build(&t.object, "DC target", []*object{&pd.object, &cfg.SRQ.object, &cfg.CQ.object}, func() error {
		in := mlx5ifc.CreateDCTIn(newCommand(mlx5ifc.OpCreateDCT, mlx5ifc.CreateDCTInSize))
		pd.describeTarget(&cfg, &path, in.DCTContextEntry())
		return t.create(in)
	}))
}

// describeTarget takes from path how the target's answers travel.
func (pd *PD) describeTarget(cfg *DCTConfig, path *Path, c mlx5ifc.Dctc) {
	caps, local := &pd.dev.caps, cfg.Local
	c.PD().Set(pd.number)
	c.SRQNXRQN().Set(cfg.SRQ.number)
	c.CQN().Set(cfg.CQ.number)
	c.DCAccessKey().Set(cfg.Key)
	c.ECE().Set(pd.dev.ece.Load())
	c.DpOrderingForce().Set(caps.ForcesOrder)
	if cfg.Scatter {
		c.CSRes().Set(2 * mlx5ifc.ScatterResScatData32CQE)
	}
	// Memory keys decide what a peer may do; the target forbids nothing.
	c.RRE().Set(true)
	c.RWE().Set(true)
	c.RAE().Set(caps.DC.Atomics.mode() != 0)
	c.AtomicMode().Set(caps.DC.Atomics.mode())

	c.Port().Set(uint32(local.Port))
	c.MTU().Set(uint32(path.MTU))
	c.MinRNRNak().Set(uint32(path.RNRTimer))
	c.MyAddrIndex().Set(uint32(local.GID.Index))
	c.HopLimit().Set(uint32(cmp.Or(path.HopLimit, math.MaxUint8))) // a peer may be further off than we are
	c.Tclass().Set(uint32(path.TrafficClass))
	switch local.GID.Type {
	case ibpath.GIDInfiniBand:
		c.PkeyIndex().Set(uint32(local.PkeyIndex))
	case ibpath.GIDRoCEv2:
		c.DSCP().Set(uint32(path.TrafficClass >> 2))
	}
}

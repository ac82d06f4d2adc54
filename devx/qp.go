package devx

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
)

// QPConfig describes a queue pair.
type QPConfig struct {
	// Local is the port, address and partition, from [Device.Local].
	Local          *Local
	UAR            *UAR
	SendCQ, RecvCQ *CQ

	// SendBlocks is the send queue's length in 64-byte blocks, rounded up to a
	// power of two; 64 fill a page. It is 0 only for an RC QP on an XRQ, whose
	// send side the device then owns and uses for rendezvous.
	SendBlocks int

	// Receives come from SRQ, or from a queue of the QP's own with RecvEntries
	// entries of RecvBuffers buffers each (0 means 1), or from nowhere.
	SRQ                      *SRQ
	RecvEntries, RecvBuffers int

	// UserIndex, below 2^24-1, comes back in each CQE: see [Caps.UserIndex].
	UserIndex uint32

	// AdaptiveRouting exempts an RC QP from [Caps.ForcesOrder].
	AdaptiveRouting bool

	// ScatterRecv lets an RC QP's small receives arrive inside the CQE in place
	// of their buffer, and ScatterSend its read and atomic replies. Small is 32
	// bytes for 64-byte entries, and 64 for 128. With ScatterSend, every read
	// and atomic must ask for a CQE. Avoid it on a QP that runs 64-bit atomics:
	// UCX takes a reply inside a CQE to be big-endian in every mode, and rdma-core
	// takes it to be in the device's mode. The CQE does not give its length.
	ScatterRecv, ScatterSend bool
}

// QP is a queue pair. A ring that it lacks is zero.
type QP struct {
	object
	Send, Recv Ring

	pd       *PD
	local    Local
	service  uint32
	qkey     uint32
	ece      uint32
	adaptive bool
}

const max24 = 1<<24 - 1

// Number returns the QP's number, which WQEs and peers name it by.
func (qp *QP) Number() uint32 { return qp.number }

// CreateRC makes a reliable connected QP, ready for [QP.Connect].
func (pd *PD) CreateRC(cfg QPConfig) (*QP, error) {
	if !pd.dev.caps.RC {
		return nil, invalid("this device has no RC queue pairs")
	}
	qp := &QP{service: mlx5ifc.QPTypeRC, adaptive: cfg.AdaptiveRouting}
	return pd.createQP(qp, cfg, qp.start)
}

// CreateUD makes an unreliable datagram QP, ready to send and receive.
func (pd *PD) CreateUD(cfg QPConfig, qkey uint32) (*QP, error) {
	switch {
	case !pd.dev.caps.UD:
		return nil, invalid("this device has no UD queue pairs")
	case cfg.ScatterRecv || cfg.ScatterSend:
		return nil, invalid("a UD QP cannot scatter to its CQEs")
	case qkey>>31 != 0:
		return nil, invalid("Q_Key %#x is reserved for privileged use; clear its top bit", qkey)
	case cfg.SRQ != nil && cfg.SRQ.Tags > 0:
		return nil, invalid("a UD QP cannot receive from an XRQ")
	}
	qp := &QP{service: mlx5ifc.QPTypeUD, qkey: qkey}
	return pd.createQP(qp, cfg, qp.start)
}

// CreateCommandQP makes the QP on which the operations on an XRQ's tag list are
// posted. It is connected to itself, and completes on the XRQ's CQ.
func (pd *PD) CreateCommandQP(xrq *SRQ, local *Local, uar *UAR, sendBlocks int, userIndex uint32) (*QP, error) {
	if xrq == nil || xrq.Tags == 0 || sendBlocks < 1 {
		return nil, invalid("a command QP needs an XRQ and a send queue")
	}
	return pd.CreateLoopbackQP(QPConfig{Local: local, UAR: uar, SendCQ: xrq.cq, RecvCQ: xrq.cq, SRQ: xrq, SendBlocks: sendBlocks, UserIndex: userIndex})
}

// CreateLoopbackQP makes an RC QP that is connected to itself, for requests that concern
// only the device, such as those that bind a [Window].
func (pd *PD) CreateLoopbackQP(cfg QPConfig) (*QP, error) {
	qp := &QP{service: mlx5ifc.QPTypeRC}
	return pd.createQP(qp, cfg, func() error {
		if err := qp.start(); err != nil {
			return err
		}
		return qp.connectToItself()
	})
}

func (qp *QP) connectToItself() error {
	path, err := qp.local.PathTo(qp.local.Address)
	if err != nil {
		return err
	}
	return qp.connect(Peer{QPN: qp.number, Path: path})
}

func (pd *PD) createQP(qp *QP, cfg QPConfig, start func() error) (*QP, error) {
	if err := cfg.validate(&pd.dev.caps); err != nil {
		return nil, err
	}
	qp.pd, qp.local = pd, *cfg.Local
	parents := []*object{&pd.object, &cfg.UAR.object, &cfg.SendCQ.object, &cfg.RecvCQ.object}
	if cfg.SRQ != nil {
		parents = append(parents, &cfg.SRQ.object)
	}
	return orNil(qp, pd.dev.build(&qp.object, "QP", parents, func() error {
		in := mlx5ifc.CreateQPIn(newCommand(mlx5ifc.OpCreateQP, mlx5ifc.CreateQPInSize))
		if err := qp.allocRings(&cfg, in); err != nil {
			return err
		}
		qp.describe(&cfg, in.QPC())
		qp.announceECE(in)
		if err := qp.create(in); err != nil {
			return err
		}
		return start()
	}))
}

func (cfg *QPConfig) validate(caps *Caps) error {
	switch {
	case cfg.Local == nil || cfg.UAR == nil || cfg.SendCQ == nil || cfg.RecvCQ == nil:
		return invalid("a QP needs Local, UAR, SendCQ and RecvCQ")
	case cfg.SRQ != nil && cfg.RecvEntries != 0:
		return invalid("a QP has a shared receive queue or its own, not both")
	case cfg.UserIndex >= max24:
		return invalid("user index %#x is not below %#x", cfg.UserIndex, max24)
	case cfg.ScatterSend && !cfg.ScatterRecv:
		return invalid("ScatterSend needs ScatterRecv")
	case (cfg.ScatterRecv || cfg.ScatterSend) && !caps.ScatterToCQE:
		return invalid("this device cannot scatter to CQEs")
	}
	return nil
}

// allocRings lays out the receive queue and then the send queue, as the device
// expects them in one buffer.
func (qp *QP) allocRings(cfg *QPConfig, in mlx5ifc.CreateQPIn) (err error) {
	caps := &qp.dev.caps
	var blocks, entries, stride int
	if deviceSends := cfg.SendBlocks == 0 && cfg.SRQ != nil && cfg.SRQ.Tags > 0; !deviceSends {
		blocks, err = ringEntries("send blocks", cfg.SendBlocks, caps.MaxQPEntries)
		if err != nil {
			return err
		}
	}
	if cfg.RecvEntries != 0 {
		entries, err = ringEntries("receive entries", cfg.RecvEntries, caps.MaxQPEntries)
		if err != nil {
			return err
		}
		stride, err = caps.recvStride(0, cfg.RecvBuffers)
		if err != nil {
			return err
		}
		entries = mlx5mem.RecvEntries(entries, stride)
	}
	m, err := qp.allocQueue(entries*stride + blocks*mlx5mem.SendBlock)
	if err != nil {
		return err
	}
	if entries > 0 {
		qp.Recv = newRing(m.Buf.Bytes, entries, stride, m.RecvRecord(), uint32(qp.dev.wqStart))
	}
	if blocks > 0 {
		qp.Send = newRing(m.Buf.Bytes[entries*stride:], blocks, mlx5mem.SendBlock, m.SendRecord(), uint32(qp.dev.wqStart))
	}
	in.WQUMEMID().Set(m.Buf.ID)
	in.WQUMEMOffset().Set(m.Buf.Offset)
	in.QPC().DBRUMEMID().Set(m.Record.ID)
	in.QPC().DBRAddr().Set(m.Record.Offset)
	return nil
}

func (qp *QP) describe(cfg *QPConfig, c mlx5ifc.QPC) {
	// A device whose clock is real-time only refuses format 0, free-running.
	const defaultTimestamps = 1
	c.ST().Set(qp.service)
	c.PMState().Set(mlx5ifc.QPCPMStateMigrated)
	c.PD().Set(qp.pd.number)
	c.UARPage().Set(cfg.UAR.number)
	c.CQNSnd().Set(cfg.SendCQ.number)
	c.CQNRcv().Set(cfg.RecvCQ.number)
	c.TSFormat().Set(defaultTimestamps)
	if qp.dev.caps.UserIndex {
		c.UserIndex().Set(cfg.UserIndex)
	}

	c.LogSQSize().Set(log2(qp.Send.Entries))
	if qp.Send.Entries == 0 {
		c.NoSQ().Set(true)
		c.OffloadType().Set(mlx5ifc.QPCOffloadTypeRndv)
	}
	switch {
	case cfg.SRQ != nil:
		c.RQType().Set(mlx5ifc.RQTypeSRQRQ)
		c.SRQNRMPNXRQN().Set(cfg.SRQ.number)
	case qp.Recv.Entries == 0:
		c.RQType().Set(mlx5ifc.RQTypeZeroLenRQ)
	default:
		c.LogRQSize().Set(log2(qp.Recv.Entries))
		c.LogRQStride().Set(log2(qp.Recv.Stride / 16))
	}

	// The codes for 64 bytes are twice those for 32.
	if cfg.ScatterRecv {
		c.CSRes().Set(mlx5ifc.ScatterResScatData32CQE * uint32(cfg.RecvCQ.Stride/64))
	}
	if cfg.ScatterSend {
		c.CSReq().Set(mlx5ifc.ScatterReqScatData32CQE * uint32(cfg.SendCQ.Stride/64))
	}
}

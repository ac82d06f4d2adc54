package devx

import (
	"encoding/binary"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/enum"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// QPState is where a queue pair is in its life.
type QPState uint8

// The states, with the firmware's values.
const (
	StateReset     QPState = mlx5ifc.QPStateRST
	StateInit      QPState = mlx5ifc.QPStateInit
	StateReceiving QPState = mlx5ifc.QPStateRTR
	StateReady     QPState = mlx5ifc.QPStateRTS
	StateSendError QPState = mlx5ifc.QPStateSqer
	StateDrained   QPState = mlx5ifc.QPStateSQD
	StateError     QPState = mlx5ifc.QPStateErr
)

func (s QPState) String() string {
	return enum.Name(s, "state", "reset", "init", "ready to receive", "ready", "send error", "drained", "error")
}

// Peer is the other end of an RC connection.
type Peer struct {
	QPN uint32
	// SendPSN numbers this end's first packet, and RecvPSN the peer's.
	SendPSN, RecvPSN uint32
	// Path comes from the QP's [Local] and the peer's address.
	Path Path
}

func (p *Peer) validate(local *Local, caps *Caps) error {
	path := &p.Path
	switch {
	case p.QPN > max24 || p.SendPSN > max24 || p.RecvPSN > max24:
		return invalid("QP number %#x or a PSN (%#x, %#x) has more than 24 bits", p.QPN, p.SendPSN, p.RecvPSN)
	case path.Port != local.Port:
		return invalid("the path leaves from port %d, and the QP is on port %d", path.Port, local.Port)
	case int(path.ReadDepth) > caps.MaxReadDepth:
		return invalid("read depth %d; this device takes up to %d", path.ReadDepth, caps.MaxReadDepth)
	case !path.InRange(), path.SrcPathBits > 127, path.StaticRate != 0,
		local.GID.Type != ibpath.GIDInfiniBand && (path.SL > 7 || !path.Global):
		return invalid("path out of range, so not from Local.PathTo: %+v", *path)
	}
	return nil
}

// Connect makes an RC QP ready to send to and receive from its peer. After a
// failure, close the QP or [QP.Reset] it.
func (qp *QP) Connect(peer Peer) error {
	if qp.service != mlx5ifc.QPTypeRC {
		return invalid("only an RC QP connects")
	}
	if err := peer.validate(&qp.local, &qp.dev.caps); err != nil {
		return err
	}
	return qp.do(func() error { return qp.connect(peer) })
}

// Fail moves the QP to the error state. The device then completes what was
// posted with a flush error, and raises [EventLastWQE] if the QP has an SRQ.
func (qp *QP) Fail() error {
	return qp.do(func() error { return qp.modify(newCommand(mlx5ifc.Op2ErrQP, mlx5ifc.MboxInSize)) })
}

// Reset stops the QP, discards what was posted without completing it, and
// leaves the QP as it was when created.
func (qp *QP) Reset() error {
	return qp.do(func() error {
		if err := qp.modify(newCommand(mlx5ifc.Op2RSTQP, mlx5ifc.MboxInSize)); err != nil {
			return err
		}
		qp.Send.rewind()
		qp.Recv.rewind()
		return qp.start()
	})
}

// QPStatus is the device's view of a queue pair.
type QPStatus struct {
	State     QPState
	RemoteQPN uint32
	// SendCounter counts the blocks, and RecvCounter the entries, that the
	// device has taken from the QP's own rings. Only DEVX reports them.
	SendCounter, RecvCounter uint16
	// CounterSet is where the device counts the QP's retries and errors. Only
	// DEVX reports it.
	CounterSet uint8
	// ECE is what the device has granted of [Device.SetECE].
	ECE ECE
}

// Query asks the device about the QP.
func (qp *QP) Query() (status QPStatus, err error) {
	err = qp.do(func() (err error) {
		status, err = qp.status()
		return err
	})
	return status, err
}

func (qp *QP) status() (QPStatus, error) {
	out, err := qp.query(mlx5ifc.OpQueryQP, mlx5ifc.QueryQPOutSize)
	if err != nil {
		return QPStatus{}, err
	}
	c := mlx5ifc.QueryQPOut(out).QPC()
	return QPStatus{
		State:       QPState(c.State().Get()),
		RemoteQPN:   c.RemoteQPN().Get(),
		SendCounter: uint16(c.HWSQWQEBBCounter().Get()),
		CounterSet:  uint8(c.CounterSetID().Get()),
		RecvCounter: uint16(c.HWRQCounter().Get()),
		ECE:         ECE(mlx5ifc.QueryQPOut(out).ECE().Get()),
	}, nil
}

// transition starts a command that changes the QP's state.
func (qp *QP) transition(opcode uint32) mlx5ifc.Init2RTRQPIn {
	in := mlx5ifc.Init2RTRQPIn(newCommand(opcode, mlx5ifc.Init2RTRQPInSize))
	in.QPC().ST().Set(qp.service)
	in.QPC().PMState().Set(mlx5ifc.QPCPMStateMigrated)
	if opcode == mlx5ifc.OpInit2RTRQP {
		mlx5ifc.CreateQPIn(in).ECE().Set(qp.ece) // both commands have it in one place
	}
	return in
}

func (qp *QP) setPort(a mlx5ifc.ADS) {
	a.VhcaPortNum().Set(uint32(qp.local.Port))
	if qp.local.GID.Type == ibpath.GIDInfiniBand {
		a.PkeyIndex().Set(uint32(qp.local.PkeyIndex))
	}
}

// start takes a QP from reset as far as it goes without a peer.
func (qp *QP) start() error {
	in := qp.transition(mlx5ifc.OpRST2InitQP)
	qp.setPort(in.QPC().PrimaryAddressPath())
	in.QPC().RWE().Set(qp.service == mlx5ifc.QPTypeRC)
	in.QPC().QKey().Set(qp.qkey)
	if err := qp.modify(in); err != nil {
		return err
	}
	switch qp.service {
	case mlx5ifc.QPTypeUD:
		return qp.startDatagrams()
	case mlx5ifc.QPTypeDCI:
		return qp.startInitiator()
	}
	return nil
}

func (qp *QP) startDatagrams() error {
	in := qp.transition(mlx5ifc.OpInit2RTRQP)
	// The port's MTU is what limits a datagram.
	in.QPC().MTU().Set(uint32(ibpath.MTU4096))
	in.QPC().LogMsgMax().Set(log2(ibpath.MTU4096.Bytes()))
	qp.chooseBondedPort(in)
	if err := qp.modify(in); err != nil {
		return err
	}
	return qp.modify(qp.transition(mlx5ifc.OpRTR2RTSQP))
}

func (qp *QP) connect(peer Peer) error {
	path := &peer.Path

	in := qp.transition(mlx5ifc.OpInit2RTRQP)
	c := in.QPC()
	if err := qp.setRoute(c.PrimaryAddressPath(), &path.Route); err != nil {
		return err
	}
	c.MTU().Set(uint32(path.MTU))
	c.LogMsgMax().Set(log2(qp.dev.caps.MaxMessage))
	c.RemoteQPN().Set(peer.QPN)
	c.NextRcvPSN().Set(peer.RecvPSN)
	c.MinRNRNak().Set(uint32(path.RNRTimer))
	c.LogRRAMax().Set(log2(int(path.ReadDepth)))
	// An administrator can make out-of-order placement the default, under which
	// one write would not prove that an earlier one has landed.
	c.DpOrderingForce().Set(qp.dev.caps.ForcesOrder && !qp.adaptive)
	// Memory keys decide what a peer may do; the QP forbids nothing.
	atomics := qp.dev.caps.Atomics.mode()
	c.RRE().Set(true)
	c.RWE().Set(true)
	c.RAE().Set(atomics != 0)
	c.AtomicMode().Set(atomics)
	in.OptParamMask().Set(mlx5ifc.QPOptRRE | mlx5ifc.QPOptRWE | mlx5ifc.QPOptRAE)
	qp.chooseBondedPort(in)
	if err := qp.modify(in); err != nil {
		return err
	}
	return qp.startSending(path, peer.SendPSN)
}

// startSending is the last step of a reliable QP.
func (qp *QP) startSending(path *Path, psn uint32) error {
	// Ask for an acknowledgement at least every 2^8 packets of a long message.
	const logAckFrequency = 8
	in := qp.transition(mlx5ifc.OpRTR2RTSQP)
	c := in.QPC()
	c.NextSendPSN().Set(psn)
	c.LogSRAMax().Set(log2(int(path.ReadDepth)))
	c.RetryCount().Set(uint32(path.Retries))
	c.RNRRetry().Set(uint32(path.RNRRetries))
	c.PrimaryAddressPath().AckTimeout().Set(uint32(path.AckTimeout))
	c.LogAckReqFreq().Set(logAckFrequency)
	return qp.modify(in)
}

func (qp *QP) setRoute(a mlx5ifc.ADS, r *Route) error {
	qp.setPort(a)
	if r.Global {
		copy(a.RGIDRip(), r.DGID[:])
		a.SrcAddrIndex().Set(uint32(r.SGIDIndex))
		a.HopLimit().Set(uint32(r.HopLimit))
		a.Tclass().Set(uint32(r.TrafficClass))
		a.FlowLabel().Set(r.FlowLabel)
	}
	if qp.local.GID.Type == ibpath.GIDInfiniBand {
		a.GRH().Set(r.Global)
		a.RLID().Set(uint32(r.DLID))
		a.MLID().Set(uint32(r.SrcPathBits))
		a.SL().Set(uint32(r.SL))
		return nil
	}
	mac, err := qp.pd.resolveMAC(*r)
	if err != nil {
		return err
	}
	a.Rmac4732().Set(uint32(binary.BigEndian.Uint16(mac[:])))
	a.Rmac310().Set(binary.BigEndian.Uint32(mac[2:]))
	a.EthPrio().Set(uint32(r.SL))
	if qp.local.GID.Type == ibpath.GIDRoCEv2 {
		a.UDPSport().Set(uint32(r.UDPSourcePort()))
		a.DSCP().Set(uint32(r.TrafficClass >> 2))
	}
	return nil
}

// chooseBondedPort spreads RoCE QPs over the physical ports of a bond.
func (qp *QP) chooseBondedPort(in mlx5ifc.Init2RTRQPIn) {
	if d := qp.dev; d.bondedPorts > 0 && qp.local.GID.Type != ibpath.GIDInfiniBand {
		in.QPC().LAGTXPortAffinity().Set(1 + d.nextBonded.Add(1)%d.bondedPorts)
		in.OptParamMask().Set(in.OptParamMask().Get() | mlx5ifc.QPOptLAGTXAff)
	}
}

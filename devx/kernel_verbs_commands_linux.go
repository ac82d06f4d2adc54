package devx

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5ib"
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// The kernel's numbers for QP types and states.
const (
	verbsRC, verbsUD                          = 2, 4
	verbsReset, verbsInit, verbsRTR, verbsRTS = 0, 1, 2, 3
	verbsSQD, verbsSQE, verbsError            = 4, 5, 6
)

func (d *verbsDriver) Create(in, out []byte) (Handle, error) {
	o := &kernelObject{token: d.relay.newToken()}
	var n numbered
	var err error
	switch mlx5ifc.MboxIn(in).Opcode().Get() {
	case mlx5ifc.OpCreateCQ:
		n, err = d.createCQ(o, in)
	case mlx5ifc.OpCreateRMP:
		n, err = d.createSRQ(o, mlx5ifc.CreateRMPIn(in).Ctx().WQ())
	case mlx5ifc.OpCreateQP:
		n, err = d.createQP(o, in)
	default:
		err = needsDEVX("this object")
	}
	if err != nil {
		return NoHandle, err
	}
	mlx5ifc.MboxOut(out).Number().Set(n.number)
	return d.addNumbered(n, o), nil
}

// queue finds a ring's memory. extra bytes of another ring may follow it.
func queue(buf, record []byte, entries, stride, extra int) mlx5ib.Queue {
	return mlx5ib.Queue{Buf: buf[:entries*stride+extra], Record: record[:mlx5mem.RecordSize], Entries: entries, Stride: stride}
}

func (d *verbsDriver) createCQ(o *kernelObject, in mlx5ifc.CreateCQIn) (numbered, error) {
	c := in.CQContext()
	q := queue(d.memory(in.CQUMEMID(), in.CQUMEMOffset()), d.memory(c.DBRUMEMID(), c.DBRAddr()), 1<<c.LogCQSize().Get(), 64<<c.CQESz().Get(), 0)
	req := abi.CreateCQ{UserHandle: o.token, CompVector: c.CEQNOrApuElement().Get(), CompChannel: int32(d.relay.completions.Fd())}
	resp, cqn, err := d.ctx.CreateCQ(&req, q, c.UARPage().Get())
	o.handle = resp.CQHandle
	return numbered{uverbs.CQ, cqn}, err
}

func (d *verbsDriver) createSRQ(o *kernelObject, wq mlx5ifc.WQ) (numbered, error) {
	if wq.WQType().Get() != mlx5ifc.WQTypeLinkedList {
		return numbered{}, needsDEVX("a cyclic SRQ")
	}
	q := queue(d.memory(wq.WQUMEMID(), wq.WQUMEMOffset()), d.memory(wq.DBRUMEMID(), wq.DBRAddr()), 1<<wq.LogWQSz().Get(), 1<<wq.LogWQStride().Get(), 0)
	resp, srqn, err := d.ctx.CreateSRQ(&abi.CreateXSRQ{UserHandle: o.token, PDHandle: d.lookUp(uverbs.PD, wq.PD())}, q, 0)
	o.handle = resp.SRQHandle
	return numbered{uverbs.SRQ, srqn}, err
}

func (d *verbsDriver) createQP(o *kernelObject, in mlx5ifc.CreateQPIn) (numbered, error) {
	c := in.QPC()
	req := abi.CreateQP{
		UserHandle: o.token, QPType: verbsRC, PDHandle: d.lookUp(uverbs.PD, c.PD()),
		SendCQHandle: d.lookUp(uverbs.CQ, c.CQNSnd()), RecvCQHandle: d.lookUp(uverbs.CQ, c.CQNRcv()),
	}
	o.datagram = c.ST().Get() == mlx5ifc.QPTypeUD
	if o.datagram {
		req.QPType = verbsUD
	}
	var entries, stride int
	switch c.RQType().Get() {
	case mlx5ifc.RQTypeSRQRQ:
		req.IsSRQ, req.SRQHandle = 1, d.lookUp(uverbs.SRQ, c.SRQNRMPNXRQN())
	case mlx5ifc.RQTypeNonZeroRQ:
		entries, stride = 1<<c.LogRQSize().Get(), 16<<c.LogRQStride().Get()
	}
	blocks := 1 << c.LogSQSize().Get()
	resp, err := d.ctx.CreateQP(&req, mlx5ib.QP{
		Queue:      queue(d.memory(in.WQUMEMID(), in.WQUMEMOffset()), d.memory(c.DBRUMEMID(), c.DBRAddr()), entries, stride, blocks*mlx5mem.SendBlock),
		SendBlocks: blocks, UARID: c.UARPage().Get(), UserIndex: c.UserIndex().Get(),
		ScatterRecv: c.CSRes().Get() != 0, ScatterSend: c.CSReq().Get() != 0,
	})
	o.handle = resp.QPHandle
	return numbered{uverbs.QP, resp.QPN}, err
}

func (d *verbsDriver) Modify(h Handle, in, _ []byte) error {
	o := d.object(h)
	req := abi.ModifyQP{}
	switch opcode := mlx5ifc.MboxIn(in).Opcode().Get(); opcode {
	case mlx5ifc.Op2RSTQP:
		req.QPState = verbsReset
	case mlx5ifc.Op2ErrQP:
		req.QPState = verbsError
	case mlx5ifc.OpRST2InitQP, mlx5ifc.OpInit2RTRQP, mlx5ifc.OpRTR2RTSQP:
		req = verbsAttributes(mlx5ifc.Init2RTRQPIn(in).QPC())
		req.QPState, req.AttrMask = verbsTransition(opcode, o.datagram)
		if d.limits.Base.AtomicCap != 0 {
			req.QPAccessFlags |= uint32(RemoteAtomic)
		}
	default:
		return needsDEVX("this change")
	}
	req.QPHandle, req.AttrMask = o.handle, req.AttrMask|abi.MaskState
	return d.ctx.ModifyQP(&req)
}

func verbsTransition(opcode uint32, datagram bool) (state uint8, mask uint32) {
	var rc, ud uint32
	switch opcode {
	case mlx5ifc.OpRST2InitQP:
		state, rc, ud = verbsInit, abi.MaskConnectedInit, abi.MaskDatagramInit
	case mlx5ifc.OpInit2RTRQP:
		state, rc, ud = verbsRTR, abi.MaskReliableRecv, 0
	default:
		state, rc, ud = verbsRTS, abi.MaskReliableSend, abi.MaskSendPSN
	}
	if datagram {
		return state, ud
	}
	return state, rc
}

// verbsAttributes translates a whole context; the mask picks what counts.
func verbsAttributes(c mlx5ifc.QPC) abi.ModifyQP {
	a := c.PrimaryAddressPath()
	u8 := func(f mlx5ifc.Field) uint8 { return uint8(f.Get()) }
	dgid := [16]byte(a.RGIDRip())
	return abi.ModifyQP{
		Dest: abi.QPDest{
			PortNum: u8(a.VhcaPortNum()), DLID: uint16(a.RLID().Get()), SL: u8(a.SL()) | u8(a.EthPrio()), SrcPathBits: u8(a.MLID()),
			IsGlobal: uverbs.Flag(dgid != [16]byte{}), DGID: dgid, SGIDIndex: u8(a.SrcAddrIndex()),
			HopLimit: u8(a.HopLimit()), TrafficClass: u8(a.Tclass()), FlowLabel: a.FlowLabel().Get(),
		},
		PortNum: u8(a.VhcaPortNum()), PkeyIndex: uint16(a.PkeyIndex().Get()), QKey: c.QKey().Get(),
		QPAccessFlags: uint32(RemoteRead | RemoteWrite),
		PathMTU:       u8(c.MTU()), DestQPNum: c.RemoteQPN().Get(), RQPSN: c.NextRcvPSN().Get(), SQPSN: c.NextSendPSN().Get(),
		MaxDestRdAtomic: 1 << c.LogRRAMax().Get(), MaxRdAtomic: 1 << c.LogSRAMax().Get(),
		MinRNRTimer: u8(c.MinRNRNak()), Timeout: u8(a.AckTimeout()), RetryCnt: u8(c.RetryCount()), RNRRetry: u8(c.RNRRetry()),
	}
}

// Query leaves every counter 0, which is where the kernel's queues start.
func (d *verbsDriver) Query(h Handle, in, out []byte) error {
	if mlx5ifc.MboxIn(in).Opcode().Get() != mlx5ifc.OpQueryQP {
		return nil
	}
	resp, err := d.ctx.QueryQP(d.handle(h))
	if err != nil {
		return err
	}
	state := QPState(resp.QPState)
	switch resp.QPState { // the only two that are numbered otherwise
	case verbsSQD:
		state = StateDrained
	case verbsSQE:
		state = StateSendError
	}
	c := mlx5ifc.QueryQPOut(out).QPC()
	c.State().Set(uint32(state))
	c.RemoteQPN().Set(resp.DestQPNum)
	return nil
}

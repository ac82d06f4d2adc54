package ibv

import (
	"errors"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/mlx5/mlx5ib"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// mlx5QP never asks for data inside completions, which the CPU would have to
// copy to an address that may be a GPU's, or no longer mapped.
type mlx5QP struct {
	// Each queue counts requests: posted under its own lock, and done under its
	// completion queue's.
	send        mlx5hw.SendQueue
	sends       []mlx5Send // by first block
	sendsPosted uint32
	sendsDone   atomic.Uint32
	maxSends    uint32
	always      mlx5hw.Flags
	nextFence   mlx5hw.Flags // for a request that has no fence of its own
	doorbell    *mlx5Doorbell

	recv        *mlx5hw.RecvQueue
	recvIDs     []uint64 // by slot
	recvsPosted uint32
	recvsDone   atomic.Uint32
	scratch     []mlx5hw.Data

	transport      QPType
	number         uint32
	layout         mlx5ib.QP
	device         *mlx5Device
	memory         mlx5mem.Queue
	sendCQ, recvCQ *mlx5CQ
}

// mlx5Send is what a send's completion must tell, and the CQE does not.
type mlx5Send struct {
	id     uint64
	posted uint32 // the count with this request
	length uint32
	op     Opcode
}

// mlx5Headers is the bytes of a WQE before its data: the control segment, then
// an address vector, or the XRC and remote address segments.
var mlx5Headers = [...]int{RC: 32, UC: 32, UD: 64, XRCSend: 48}

// sizeSendQueue gives every request room for the largest, and returns what that
// grants.
func (qp *mlx5QP) sizeSendQueue(asked QPCap, windows bool) (granted QPCap, err error) {
	const segment, block = mlx5hw.SegmentSize, mlx5hw.BlockSize
	info, header := &qp.device.kernel.Info, mlx5Headers[qp.transport]
	room := min(int(info.MaxSQDescSz), mlx5hw.MaxSegments*segment) - header
	if err := errors.Join(
		checkRange("buffers in a send", asked.SendSGE, room/segment),
		checkRange("inline data", asked.Inline, room-mlx5hw.InlineHeaderSize),
	); err != nil {
		return granted, err
	}
	// An atomic has two segments: its operands and its buffer.
	blocks := (header + max(asked.SendSGE*segment, asked.Inline+mlx5hw.InlineHeaderSize, 2*segment) + block - 1) / block
	if windows {
		blocks = max(blocks, mlx5hw.BindBlocks)
	}
	if most := int(info.MaxSendWQEBB) / blocks; asked.SendWR > most {
		return granted, &ucs.LimitError{What: "send queue entries of this size", Need: asked.SendWR, Limit: most}
	}
	qp.layout.SendBlocks = mlx5mem.CeilPow2(asked.SendWR * blocks)
	room = min(room, blocks*block-header)
	return QPCap{SendWR: qp.layout.SendBlocks / blocks, SendSGE: room / segment, Inline: room - mlx5hw.InlineHeaderSize}, nil
}

func (pd mlx5PD) createQP(req *abi.CreateQP, cfg *QPConfig) (resp abi.CreateQPResp, _ qpDriver, err error) {
	qp := &mlx5QP{transport: cfg.Type, device: pd.mlx5Device}
	owner := &mlx5Owner{qp: qp}
	if cfg.SRQ != nil {
		owner.srq, _ = cfg.SRQ.driver.(*mlx5SRQ)
	}
	qp.layout.UserIndex = pd.owners.add(owner)
	var granted QPCap
	if cfg.hasSendQueue() {
		granted, err = qp.allocate(cfg)
	}
	if err == nil {
		resp, err = pd.kernel.CreateQP(req, qp.layout)
	}
	if err != nil {
		return resp, nil, errors.Join(err, qp.release())
	}
	resp.MaxSendWR, resp.MaxSendSGE, resp.MaxInlineData = uint32(granted.SendWR), uint32(granted.SendSGE), uint32(granted.Inline)
	resp.MaxRecvWR, resp.MaxRecvSGE = uint32(len(qp.recvIDs)), uint32(len(qp.scratch))
	qp.number, qp.sendCQ, qp.recvCQ = resp.QPN, mlx5CQOf(cfg.SendCQ), mlx5CQOf(cfg.RecvCQ)
	qp.startRings()
	return resp, qp, nil
}

func (qp *mlx5QP) allocate(cfg *QPConfig) (granted QPCap, err error) {
	granted, err = qp.sizeSendQueue(cfg.Cap, cfg.Windows)
	if err != nil {
		return granted, err
	}
	l := &qp.layout
	qp.sends, qp.maxSends = make([]mlx5Send, l.SendBlocks), uint32(granted.SendWR)
	if cfg.SignalAll {
		qp.always = mlx5hw.Signaled
	}
	if cfg.hasRecvQueue() {
		if err := checkRange("buffers in a receive", cfg.Cap.RecvSGE, int(qp.device.kernel.Info.MaxRQDescSz)/mlx5hw.SegmentSize); err != nil {
			return granted, err
		}
		l.Stride = mlx5mem.RecvStride(0, cfg.Cap.RecvSGE)
		l.Entries = mlx5mem.RecvEntries(cfg.Cap.RecvWR, l.Stride)
		qp.recvIDs, qp.scratch = make([]uint64, l.Entries), make([]mlx5hw.Data, l.Stride/mlx5hw.SegmentSize)
	}
	qp.memory, err = qp.device.memory.Alloc(l.Entries*l.Stride + l.SendBlocks*mlx5hw.BlockSize)
	if err != nil {
		return granted, err
	}
	qp.doorbell, err = qp.device.doorbell()
	if err != nil {
		return granted, err
	}
	l.Buf, l.Record, l.UARID = qp.memory.Buf.Bytes, qp.memory.RecvRecord(), qp.doorbell.uar.ID
	return granted, nil
}

// startRings puts both queues where the device starts them.
func (qp *mlx5QP) startRings() {
	l := &qp.layout
	clear(qp.memory.Record.Bytes)
	qp.sendsPosted, qp.recvsPosted = 0, 0
	qp.sendsDone.Store(0)
	qp.recvsDone.Store(0)
	if l.SendBlocks > 0 {
		ring := mlx5hw.Ring{Buf: l.Buf[l.Entries*l.Stride:], Entries: l.SendBlocks, Stride: mlx5hw.BlockSize, Record: qp.memory.SendRecord()}
		qp.send.Init(ring, qp.number, qp.doorbell.register)
	}
	if l.Entries > 0 {
		qp.recv = mlx5hw.NewRecvQueue(mlx5Ring(l.Queue))
	}
}

func (qp *mlx5QP) settle() {
	qp.sendCQ.settle()
	qp.recvCQ.settle()
}

func (qp *mlx5QP) reset() {
	qp.settle()
	qp.startRings()
}

func (qp *mlx5QP) release() error {
	qp.settle()
	qp.device.owners.remove(qp.layout.UserIndex)
	if qp.doorbell != nil {
		qp.doorbell.users.Add(-1)
	}
	return qp.device.memory.Free(qp.memory)
}

func (qp *mlx5QP) postRecv(wrs []RecvWR) int {
	n := min(len(wrs), len(qp.recvIDs)-int(qp.recvsPosted-qp.recvsDone.Load()))
	for i := range wrs[:n] {
		qp.recvIDs[qp.recv.Post(mlx5Buffers(qp.scratch, wrs[i].SGL)...)] = wrs[i].ID
	}
	qp.recvsPosted += uint32(n)
	qp.recv.Ring()
	return n
}

func (qp *mlx5QP) completeRecv() (id uint64) {
	id = qp.recvIDs[qp.recv.Index(uint16(qp.recvsDone.Load()))]
	qp.recvsDone.Add(1)
	return id
}

func (qp *mlx5QP) postSend(wrs []SendWR) (int, error) {
	n := min(len(wrs), qp.sendRoom())
	if n == 0 {
		return 0, nil
	}
	for i := range wrs[:n] {
		wr := &wrs[i]
		qp.sendsPosted++
		*qp.sendAt(qp.send.Head()) = mlx5Send{wr.ID, qp.sendsPosted, uint32(wr.length()), wr.Op}
		qp.encode(wr)
	}
	qp.ring(n)
	return n, nil
}

func (qp *mlx5QP) postWindow(wr *windowWR) (int, error) {
	if qp.sendRoom() == 0 {
		return 0, nil
	}
	qp.sendsPosted++
	*qp.sendAt(qp.send.Head()) = mlx5Send{wr.id, qp.sendsPosted, 0, wr.op}
	w := qp.send.Begin()
	if wr.op == OpBind {
		w.Bind(mlx5hw.Window{
			Key: wr.bound.Key, Addr: wr.bound.Addr, QPN: qp.number, Target: mlx5Data(wr.target),
			Read: wr.access&RemoteRead != 0, Write: wr.access&RemoteWrite != 0, Atomic: wr.access&RemoteAtomic != 0,
		})
	} else {
		w.Invalidate(wr.key)
	}
	w.Commit(mlx5hw.OpUMR, qp.flags(wr.flags), wr.key)
	qp.nextFence = mlx5hw.AfterUMR
	qp.ring(1)
	return 1, nil
}

func (qp *mlx5QP) sendRoom() int { return int(qp.maxSends - (qp.sendsPosted - qp.sendsDone.Load())) }

// ring tells the device of n new requests.
func (qp *mlx5QP) ring(n int) {
	qp.doorbell.Lock()
	if n == 1 {
		qp.send.Ring()
	} else {
		qp.send.RingBatch()
	}
	qp.doorbell.Unlock()
}

func (qp *mlx5QP) sendAt(counter uint16) *mlx5Send { return &qp.sends[int(counter)&(len(qp.sends)-1)] }

var mlx5Opcodes = [...]mlx5hw.Opcode{
	OpSend: mlx5hw.OpSend, OpSendImm: mlx5hw.OpSendImm, OpWrite: mlx5hw.OpWrite, OpWriteImm: mlx5hw.OpWriteImm,
	OpRead: mlx5hw.OpRead, OpFetchAdd: mlx5hw.OpFetchAdd, OpCompareSwap: mlx5hw.OpCompareSwap,
}

func (qp *mlx5QP) encode(wr *SendWR) {
	w, op := qp.send.Begin(), mlx5Opcodes[wr.Op]
	switch {
	case qp.transport == XRCSend:
		w.XRC(wr.SRQNum)
	case qp.transport == UD && wr.To.AH == nil:
		op = mlx5hw.OpNop
	case qp.transport == UD:
		av := *abi.View[mlx5hw.AddressVector](wr.To.AH.av[:])
		av.SetTarget(wr.To.QPN, wr.To.QKey)
		w.Address(&av)
	}
	if wr.Op >= OpWrite {
		w.Remote(wr.Remote.Addr, wr.Remote.Key)
	}
	var imm uint32
	switch wr.Op {
	case OpSendImm, OpWriteImm:
		imm = wr.Imm
	case OpFetchAdd:
		w.FetchAdd(wr.Operand)
	case OpCompareSwap:
		w.CompareSwap(wr.Compare, wr.Operand)
	default:
	}
	w.Inline(wr.Inline)
	for _, sge := range wr.SGL {
		w.Data(mlx5Data(sge))
	}
	w.Commit(op, qp.flags(wr.Flags), imm)
}

// flags returns the flags of the next WQE.
func (qp *mlx5QP) flags(f SendFlags) mlx5hw.Flags {
	fence := qp.nextFence
	qp.nextFence = 0
	if f&Ordered != 0 {
		fence = mlx5hw.Ordered
	} else if f&Fence != 0 {
		fence = mlx5hw.Fenced
	}
	flags := qp.always | fence
	if f&Signaled != 0 {
		flags |= mlx5hw.Signaled
	}
	if f&Solicited != 0 {
		flags |= mlx5hw.Solicited
	}
	return flags
}

// completeSend also retires the unsignaled requests before this one.
func (qp *mlx5QP) completeSend(wc *WC, counter uint16) {
	s := qp.sendAt(counter)
	wc.ID, wc.Op, wc.Len = s.id, s.op, s.length
	if s.op == OpSendImm || s.op == OpWriteImm {
		wc.Op--
	}
	qp.sendsDone.Store(s.posted)
}

package ibv

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// rxeRing is a queue shared with the kernel. One slot always stays empty, and
// each side writes only its own index.
type rxeRing struct {
	mapping []byte
	header  *abi.RxeQueueBuf
	slots   []byte
	shift   uint32
	mask    uint32
}

func (r *rxeRing) mmap(kernel *uverbs.Context, info abi.RxeMMInfo) (err error) {
	r.mapping, err = kernel.Mmap(info.Offset, int(info.Size), unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return err
	}
	r.header, r.slots = abi.View[abi.RxeQueueBuf](r.mapping), r.mapping[abi.Size[abi.RxeQueueBuf]():]
	r.shift, r.mask = r.header.Log2ElemSize, r.header.IndexMask
	return nil
}

func (r *rxeRing) release() error {
	mapping := r.mapping
	*r = (rxeRing{})
	if mapping == nil {
		return nil
	}
	return os.NewSyscallError("munmap", unix.Munmap(mapping))
}

func (r *rxeRing) slot(index uint32) []byte {
	return r.slots[int(index&r.mask)<<r.shift:][:1<<r.shift]
}

// room returns the producer's index, and how many of want slots are free there.
func (r *rxeRing) room(want int) (index uint32, n int) {
	index = r.header.ProducerIndex
	return index, min(want, int((atomic.LoadUint32(&r.header.ConsumerIndex)-index-1)&r.mask))
}

func (r *rxeRing) produce(index uint32, n int) {
	atomic.StoreUint32(&r.header.ProducerIndex, (index+uint32(n))&r.mask)
}

// rxeGather writes a list of buffers after a request, and describes it.
func rxeGather(dst []byte, sgl []SGE) abi.RxeDMAInfo {
	var info abi.RxeDMAInfo
	for _, sge := range sgl {
		if sge.Length > 0 { // the kernel would check an empty one's address and key
			*abi.View[abi.RxeSGE](dst[int(info.NumSGE)*abi.Size[abi.RxeSGE]():]) = abi.RxeSGE{Addr: sge.Addr, Length: sge.Length, LKey: sge.LKey}
			info.NumSGE++
			info.Length += sge.Length
		}
	}
	info.Resid = info.Length
	return info
}

func (r *rxeRing) postRecv(wrs []RecvWR) int {
	index, n := r.room(len(wrs))
	for i := range wrs[:n] {
		slot := r.slot(index + uint32(i))
		*abi.View[abi.RxeRecvWQE](slot) = abi.RxeRecvWQE{WRID: wrs[i].ID, DMA: rxeGather(slot[abi.Size[abi.RxeRecvWQE]():], wrs[i].SGL)}
	}
	r.produce(index, n)
	return n
}

type rxeSRQ struct{ rxeRing }

// modifyData is an address that the kernel demands, but uses only to resize.
func (*rxeSRQ) modifyData() uverbs.DriverData { return uverbs.DriverData{In: make([]byte, 8)} }

type rxeQP struct {
	send, recv rxeRing
	doorbell   *uverbs.Command
	datagram   bool
}

func (qp *rxeQP) postRecv(wrs []RecvWR) int { return qp.recv.postRecv(wrs) }

// amend avoids 7 retries, which Soft-RoCE alone takes to mean "for ever": a dead
// peer would never be noticed.
func (qp *rxeQP) amend(req *abi.ModifyQP) { req.RetryCnt = min(req.RetryCnt, 6) }

// reset has nothing to do: the kernel consumes what was posted.
func (qp *rxeQP) reset() {}

func (qp *rxeQP) release() error { return errors.Join(qp.send.release(), qp.recv.release()) }

func (qp *rxeQP) postSend(wrs []SendWR) (int, error) {
	index, n := qp.send.room(len(wrs))
	if n == 0 {
		return 0, nil
	}
	for i := range wrs[:n] {
		qp.encode(qp.send.slot(index+uint32(i)), &wrs[i])
	}
	return qp.ring(index, n)
}

func (qp *rxeQP) postWindow(wr *windowWR) (int, error) {
	const opInvalidate, opBind = 7, 8
	index, n := qp.send.room(1)
	if n == 0 {
		return 0, nil
	}
	wqe := abi.View[abi.RxeSendWQE](qp.send.slot(index))
	*wqe = abi.RxeSendWQE{WR: abi.RxeSendWR{WRID: wr.id, Opcode: opInvalidate, SendFlags: rxeFlags(wr.flags)}}
	if wr.op == OpBind {
		wqe.WR.Opcode = opBind
		*abi.View[abi.RxeBind](wqe.WR.WR[:]) = abi.RxeBind{
			Addr: wr.target.Addr, Length: uint64(wr.target.Length), MRLKey: wr.target.LKey,
			MWRKey: wr.key, RKey: wr.bound.Key, Access: uint32(wr.access),
		}
	} else {
		binary.NativeEndian.PutUint32(wqe.WR.ImmData[:], wr.key)
	}
	return qp.ring(index, n)
}

// ring hands the kernel the n requests from index on.
func (qp *rxeQP) ring(index uint32, n int) (int, error) {
	qp.send.produce(index, n)
	if err := qp.doorbell.Run(); err != nil {
		return n, fmt.Errorf("ring the send doorbell: %w", err)
	}
	return n, nil
}

// The kernel's opcodes for requests. SendFlags has its values for flags.
var rxeOpcodes = [...]uint32{OpWrite: 0, OpWriteImm: 1, OpSend: 2, OpSendImm: 3, OpRead: 4, OpCompareSwap: 5, OpFetchAdd: 6}

const rxeSendInline = 1 << 3

func (qp *rxeQP) encode(slot []byte, wr *SendWR) {
	wqe, tail := abi.View[abi.RxeSendWQE](slot), slot[abi.Size[abi.RxeSendWQE]():]
	*wqe = abi.RxeSendWQE{IOVA: wr.Remote.Addr}
	wqe.WR.WRID, wqe.WR.Opcode, wqe.WR.SendFlags = wr.ID, rxeOpcodes[wr.Op], rxeFlags(wr.Flags)
	binary.BigEndian.PutUint32(wqe.WR.ImmData[:], wr.Imm)
	if len(wr.Inline) > 0 {
		n := uint32(copy(tail, wr.Inline))
		wqe.WR.SendFlags |= rxeSendInline
		wqe.DMA = abi.RxeDMAInfo{Length: n, Resid: n}
	} else {
		wqe.DMA = rxeGather(tail, wr.SGL)
	}
	switch operands := wqe.WR.WR[:]; {
	case qp.datagram:
		if ah := wr.To.AH; ah != nil {
			*abi.View[abi.RxeUD](operands) = abi.RxeUD{RemoteQPN: wr.To.QPN, RemoteQKey: wr.To.QKey, AHNum: binary.NativeEndian.Uint32(ah.av[:])}
		}
	case wr.Op == OpFetchAdd:
		*abi.View[abi.RxeAtomic](operands) = abi.RxeAtomic{RemoteAddr: wr.Remote.Addr, RKey: wr.Remote.Key, CompareAdd: wr.Operand}
	case wr.Op == OpCompareSwap:
		*abi.View[abi.RxeAtomic](operands) = abi.RxeAtomic{RemoteAddr: wr.Remote.Addr, RKey: wr.Remote.Key, CompareAdd: wr.Compare, Swap: wr.Operand}
	default:
		*abi.View[abi.RxeRDMA](operands) = abi.RxeRDMA{RemoteAddr: wr.Remote.Addr, RKey: wr.Remote.Key}
	}
}

type rxeCQ struct {
	rxeRing
	armAny, armSolicited *uverbs.Command
}

func (cq *rxeCQ) poll(wcs []WC) (int, error) {
	index := cq.header.ConsumerIndex
	n := min(len(wcs), int((atomic.LoadUint32(&cq.header.ProducerIndex)-index)&cq.mask))
	if n == 0 {
		return 0, nil
	}
	for i := range wcs[:n] {
		decodeWC(&wcs[i], abi.View[abi.WC](cq.slot(index+uint32(i))))
	}
	atomic.StoreUint32(&cq.header.ConsumerIndex, (index+uint32(n))&cq.mask)
	return n, nil
}

// The kernel's opcodes for completions.
var rxeCompletionOps = [256]Opcode{0: OpSend, 1: OpWrite, 2: OpRead, 3: OpCompareSwap, 4: OpFetchAdd, 5: OpBind, 6: OpInvalidate, 128: OpRecv, 129: OpRecvWriteImm}

func decodeWC(wc *WC, e *abi.WC) {
	const withGRH, withImm = 1, 2
	*wc = WC{
		ID: e.WRID, Status: Status(e.Status), Op: rxeCompletionOps[uint8(e.Opcode)], Len: e.ByteLen, QPN: e.QPNum,
		HasGRH: e.WCFlags&withGRH != 0, HasImm: e.WCFlags&withImm != 0, Imm: binary.BigEndian.Uint32(e.ImmData[:]),
		SrcQPN: e.SrcQP, SrcLID: e.SLID, SL: e.SL, VendorErr: e.VendorErr,
	}
}

func (cq *rxeCQ) arm(solicitedOnly bool) error {
	cmd := cq.armAny
	if solicitedOnly {
		cmd = cq.armSolicited
	}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("arm completion queue: %w", err)
	}
	return nil
}

func (cq *rxeCQ) notified() {}

// rxeFlags needs no more than Fence for Ordered, since packets are taken in order.
func rxeFlags(f SendFlags) uint32 {
	if f&Ordered != 0 {
		f = f&^Ordered | Fence
	}
	return uint32(f)
}

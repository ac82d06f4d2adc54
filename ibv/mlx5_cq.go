package ibv

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/mlx5/mlx5ib"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

type mlx5CQ struct {
	ring    mlx5hw.CompletionQueue
	device  *mlx5Device
	memory  mlx5mem.Queue
	entries int

	// backlog holds what settle took from the ring, and fault what it met there.
	backlog []WC
	fault   error
}

func (m *mlx5Device) createCQ(req *abi.CreateCQ) (resp abi.CreateCQResp, _ cqDriver, err error) {
	cq := &mlx5CQ{device: m, entries: mlx5mem.CeilPow2(int(req.CQE) + 1)}
	cq.memory, err = m.memory.Alloc(cq.entries * mlx5hw.CQESize)
	if err != nil {
		return resp, nil, err
	}
	q := mlx5ib.Queue{Buf: cq.memory.Buf.Bytes, Record: cq.memory.CQRecord(), Entries: cq.entries, Stride: mlx5hw.CQESize}
	mlx5mem.InvalidateCQ(q.Buf, q.Entries, q.Stride, 0)
	resp, number, err := m.kernel.CreateCQ(req, q, m.armUAR.ID)
	if err != nil {
		return resp, nil, errors.Join(err, cq.release())
	}
	cq.ring.Init(mlx5Ring(q), number, m.armUAR.Page)
	return resp, cq, nil
}

func mlx5Ring(q mlx5ib.Queue) mlx5hw.Ring {
	return mlx5hw.Ring{Buf: q.Buf[:q.Entries*q.Stride], Entries: q.Entries, Stride: q.Stride, Record: q.Record}
}

// mlx5CQOf returns the provider's side of a queue, or nil for nil.
func mlx5CQOf(cq *CQ) *mlx5CQ {
	if cq == nil {
		return nil
	}
	driver, _ := cq.driver.(*mlx5CQ)
	return driver
}

func (cq *mlx5CQ) release() error { return cq.device.memory.Free(cq.memory) }

func (cq *mlx5CQ) arm(solicitedOnly bool) error {
	cq.ring.Arm(solicitedOnly)
	return nil
}

func (cq *mlx5CQ) notified() { cq.ring.EventRead() }

func (cq *mlx5CQ) poll(wcs []WC) (int, error) {
	if len(cq.backlog) > 0 {
		n := copy(wcs, cq.backlog)
		cq.backlog = cq.backlog[n:]
		if len(cq.backlog) > 0 {
			return n, nil
		}
		cq.backlog = nil
		return n + cq.take(wcs[n:]), nil
	}
	if n := cq.take(wcs); n > 0 {
		return n, nil
	}
	return 0, cq.fault
}

// take moves entries from the ring to wcs. It stops for good at one that makes
// no sense.
func (cq *mlx5CQ) take(wcs []WC) (n int) {
	for n < len(wcs) && cq.fault == nil {
		cqe := cq.ring.Peek()
		if cqe == nil {
			break
		}
		if owner := cq.device.owners.find(cqe.UserIndex()); owner == nil || !owner.complete(&wcs[n], cqe) {
			cq.fault = fmt.Errorf("%w: a completion belongs to no queue: %v", ucs.ErrDevice, cqe)
			break
		}
		cq.ring.Consume()
		n++
	}
	if n > 0 {
		cq.ring.Publish()
	}
	return n
}

// settle decodes all that the ring holds, while the queues that the entries
// refer to still exist. It comes before one of them is reset or released, when
// the device has stopped adding to its entries. cq may be nil.
func (cq *mlx5CQ) settle() {
	var wcs [16]WC
	for seen := 0; cq != nil && seen < cq.entries; {
		n := cq.take(wcs[:])
		if n == 0 {
			return
		}
		cq.backlog, seen = append(cq.backlog, wcs[:n]...), seen+n
	}
}

// complete decodes an entry and frees the request that it names. It reports
// whether the owner has such a queue.
func (o *mlx5Owner) complete(wc *WC, cqe *mlx5hw.CQE) bool {
	*wc = WC{QPN: cqe.QPN()}
	if cqe.Failed() {
		wc.Status, wc.VendorErr = mlx5Status(cqe.Syndrome()), uint32(cqe.VendorSyndrome())
	}
	switch kind := cqe.Kind(); kind {
	case mlx5hw.KindSent, mlx5hw.KindSendError:
		if o.qp == nil || o.qp.sends == nil {
			return false
		}
		o.qp.completeSend(wc, cqe.Counter())
		return true
	case mlx5hw.KindReceived, mlx5hw.KindReceivedImm, mlx5hw.KindReceivedRevoke, mlx5hw.KindWriteImm:
		decodeMLX5Receive(wc, cqe)
	case mlx5hw.KindReceiveError:
		wc.Op = OpRecv
	default:
		return false
	}
	switch {
	case o.srq != nil:
		wc.ID = o.srq.complete(cqe.Counter())
	case o.qp.recv != nil:
		wc.ID = o.qp.completeRecv()
	default:
		return false
	}
	return true
}

func decodeMLX5Receive(wc *WC, cqe *mlx5hw.CQE) {
	from, kind := cqe.Source(), cqe.Kind()
	wc.Op, wc.Len = OpRecv, cqe.Length()
	wc.SrcQPN, wc.SrcLID, wc.SL, wc.HasGRH = from.QPN, from.LID, from.SL, from.GRH
	if kind == mlx5hw.KindWriteImm {
		wc.Op = OpRecvWriteImm
	}
	if kind == mlx5hw.KindWriteImm || kind == mlx5hw.KindReceivedImm {
		wc.HasImm, wc.Imm = true, cqe.Immediate()
	}
}

var mlx5Statuses = map[mlx5hw.Syndrome]Status{
	mlx5hw.SyndromeLocalLength:     StatusLocalLength,
	mlx5hw.SyndromeLocalOperation:  StatusLocalOperation,
	mlx5hw.SyndromeLocalProtection: StatusLocalProtection,
	mlx5hw.SyndromeFlushed:         StatusFlushed,
	mlx5hw.SyndromeWindowBind:      StatusWindowBind,
	mlx5hw.SyndromeBadResponse:     StatusBadResponse,
	mlx5hw.SyndromeLocalAccess:     StatusLocalAccess,
	mlx5hw.SyndromeRemoteInvalid:   StatusRemoteInvalid,
	mlx5hw.SyndromeRemoteAccess:    StatusRemoteAccess,
	mlx5hw.SyndromeRemoteOperation: StatusRemoteOperation,
	mlx5hw.SyndromeRetryExceeded:   StatusRetryExceeded,
	mlx5hw.SyndromeRNRExceeded:     StatusRNRRetryExceeded,
	mlx5hw.SyndromeRemoteAborted:   StatusRemoteAbort,
}

func mlx5Status(s mlx5hw.Syndrome) Status {
	if status, ok := mlx5Statuses[s]; ok {
		return status
	}
	return StatusGeneral
}

package mlx5

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// pollBatch is the most entries that one poll takes from a CQ.
const pollBatch = 32

func (dev *rcDevice) Poll(iface *rcproto.Interface) (n int) {
	if cqe := dev.recvCQ.Peek(); cqe != nil {
		n = dev.pollReceives(iface, cqe)
	}
	if cqe := dev.sendCQ.Peek(); cqe != nil {
		n += dev.pollSends(cqe)
	}
	return n
}

func (dev *rcDevice) pollSends(cqe *mlx5hw.CQE) (n int) {
	for ; cqe != nil && n < pollBatch; cqe, n = dev.sendCQ.Peek(), n+1 {
		dev.sendCQ.Consume()
		if q := dev.pairs.Get(cqe.QPN()); q != nil && q.number == cqe.QPN() {
			q.completed(cqe)
		}
	}
	dev.sendCQ.Publish()
	return n
}

// pollReceives makes no call for an active message.
func (dev *rcDevice) pollReceives(iface *rcproto.Interface, cqe *mlx5hw.CQE) (n int) {
	for ; cqe != nil && n < pollBatch; cqe, n = dev.recvCQ.Peek(), n+1 {
		dev.recvCQ.Consume()
		var from *rcproto.Endpoint
		if q := dev.pairs.Get(cqe.QPN()); q != nil {
			from = q.ep
		}
		if dev.tags > 0 && dev.listEvent(iface, from, cqe) {
			continue
		}
		slot := cqe.Counter()
		buffer := dev.buffers[dev.srq.Index(slot)]
		dev.srq.Free(slot)
		if cqe.HasPayload() {
			if !dev.recvCQ.Fits(cqe) {
				lost(iface, from, cqe, buffer)
				continue
			}
			cqe.CopyPayload(iface.ReceiveHead(buffer))
		}
		if dev.tags > 0 && unexpected(iface, from, cqe, buffer) {
			continue
		}
		if cqe.Kind() == mlx5hw.KindReceived {
			iface.Arrived(from, buffer, int(cqe.Length()))
		} else {
			lost(iface, from, cqe, buffer)
		}
	}
	dev.recvCQ.Publish()
	return n
}

// lost reports a receive buffer that completed without a message.
func lost(iface *rcproto.Interface, from *rcproto.Endpoint, cqe *mlx5hw.CQE, buffer int) {
	iface.Unused(buffer)
	receiveFailed(from, cqe)
}

func receiveFailed(from *rcproto.Endpoint, cqe *mlx5hw.CQE) {
	switch {
	case from == nil || from.Stopped():
	case cqe.Failed() && cqe.Syndrome() == mlx5hw.SyndromeFlushed:
		from.Suspect() // the send queue knows the cause
	default:
		from.Fail(completionError(cqe, ""))
	}
}

func (q *queuePair) completed(cqe *mlx5hw.CQE) {
	if q.broken {
		return
	}
	units, err := q.retire(cqe)
	if err == nil {
		q.ep.Retire(units)
		return
	}
	q.broken = true
	if !q.ep.Stopped() {
		q.ep.Fail(err)
	}
}

// retire moves the tail past the entry that cqe completes, and returns by how many blocks.
func (s *sender) retire(cqe *mlx5hw.CQE) (int, error) {
	counter := cqe.Counter()
	if cqe.Kind() != mlx5hw.KindSent || counter-s.tail >= s.sq.Head()-s.tail || cqe.HasPayload() {
		return 0, completionError(cqe, mlx5hw.DumpWQE(s.sq.Bytes(counter), s.addressed))
	}
	blocks := s.sq.End(counter) - s.tail
	s.tail += blocks
	return int(blocks), nil
}

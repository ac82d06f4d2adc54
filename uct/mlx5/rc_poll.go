package mlx5

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// pollBatch is the most entries that one poll takes from a CQ.
const pollBatch = 32

func (dev *rcDevice) Poll(iface *rcproto.Interface) (n int) {
	switch cqe := dev.recvCQ.Peek(); {
	case cqe == nil:
	case dev.tags > 0:
		n = dev.pollTagQueue(iface, cqe)
	default:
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

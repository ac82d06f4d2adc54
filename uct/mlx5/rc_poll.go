package mlx5

import (
	"github.com/gouct/gouct/internal/mlx5hw"
	"github.com/gouct/gouct/uct/rc"
)

// pollBatch is the most entries that one poll takes from a CQ.
const pollBatch = 32

func (dev *rcDevice) Poll(iface *rc.Interface) int {
	received, sent := 0, 0
	for ; received < pollBatch; received++ {
		cqe := dev.recvCQ.Peek()
		if cqe == nil {
			break
		}
		dev.received(iface, cqe)
		dev.recvCQ.Consume()
	}
	if received > 0 {
		dev.recvCQ.Publish()
	}
	for ; sent < pollBatch; sent++ {
		cqe := dev.sendCQ.Peek()
		if cqe == nil {
			break
		}
		if q := dev.pairs.Get(cqe.QPN()); q != nil && q.number == cqe.QPN() {
			q.completed(cqe)
		}
		dev.sendCQ.Consume()
	}
	if sent > 0 {
		dev.sendCQ.Publish()
	}
	return received + sent
}

func (dev *rcDevice) received(iface *rc.Interface, cqe *mlx5hw.CQE) {
	var from *rc.Endpoint
	if q := dev.pairs.Get(cqe.QPN()); q != nil {
		from = q.ep
	}
	if dev.tags > 0 && dev.listEvent(iface, from, cqe) {
		return
	}
	slot := cqe.Counter()
	buffer := dev.buffers[dev.srq.Index(slot)]
	unexpected := dev.tags > 0 && cqe.TagEvent() == mlx5hw.TagUnexpected
	ok := cqe.Kind() == mlx5hw.KindReceived || unexpected && cqe.Kind() == mlx5hw.KindReceivedImm
	if ok && cqe.HasPayload() {
		ok = dev.recvCQ.CopyScattered(cqe, iface.ReceiveHead(buffer))
	}
	dev.srq.Free(slot)
	switch {
	case !ok:
		iface.Unused(buffer)
		receiveFailed(from, cqe)
	case unexpected:
		event := tagEventOf(from, cqe)
		event.Kind, event.Buffer = rc.TagUnexpected, buffer
		iface.Tagged(event)
	default:
		iface.Arrived(from, buffer, int(cqe.Length()))
	}
}

func receiveFailed(from *rc.Endpoint, cqe *mlx5hw.CQE) {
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
	counter := cqe.Counter()
	ok := cqe.Kind() == mlx5hw.KindSent && counter-q.tail < q.sq.Head()-q.tail
	if ok && cqe.HasPayload() {
		var reply []byte
		reply, ok = q.dev.sendCQ.Scattered(cqe)
		ok = ok && q.sq.Scatter(counter, reply)
	}
	if !ok {
		q.broken = true
		if !q.ep.Stopped() {
			q.ep.Fail(completionError(cqe, mlx5hw.DumpWQE(q.sq.Bytes(counter), false)))
		}
		return
	}
	end := q.sq.End(counter)
	q.ep.Retire(int(end - q.tail))
	q.tail = end
}

package mlx5

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// This file is the receiving side of a reliable. rc_tag.go adds the tag list to it.

func (dev *reliable) PostReceives(iface *rcproto.Interface, buffers []int) {
	if dev.encoded == nil {
		dev.encoded = make([]mlx5hw.Segment, dev.config.ReceiveBuffers)
		for i := range dev.encoded {
			buffer := iface.ReceiveBuffer(i)
			dev.encoded[i].SetData(buffer.Addr, buffer.Length, buffer.Key)
		}
	}
	dev.srq.PostEach(buffers, dev.encoded)
	dev.srq.Ring()
}

// pollReceives starts with cqe, the oldest entry. Messages normally go straight to their
// handlers. Errors, and whatever comes while no handler may run, go through rcproto's inbox.
func (dev *reliable) pollReceives(iface *rcproto.Interface, cqe *mlx5hw.CQE) (n int) {
	if iface.CanDeliver() {
		n = dev.deliverMessages(iface, cqe)
	}
	if n > 0 {
		return n
	}
	for ; cqe != nil && n < pollBatch; cqe, n = dev.recvCQ.Peek(), n+1 {
		dev.recvCQ.Consume()
		dev.queueReceive(iface, dev.endpointOf(cqe), cqe)
	}
	dev.recvCQ.Publish()
	return n
}

// deliverMessages stops at the first entry that is no sound message. Each is handled where
// it lies, in its CQE or its buffer, and the buffer goes straight back to the shared queue.
func (dev *reliable) deliverMessages(iface *rcproto.Interface, cqe *mlx5hw.CQE) (n int) {
	defer func() { // since a handler may panic
		dev.recvCQ.Publish()
		dev.srq.Ring()
	}()
	for ; cqe != nil && cqe.Kind() == dev.messageKind && n < pollBatch; cqe, n = dev.recvCQ.Peek(), n+1 {
		var message []byte
		if cqe.HasPayload() {
			if !dev.recvCQ.Fits(cqe) {
				break
			}
			message = cqe.Payload()
		}
		slot := dev.srq.Take(cqe.Counter())
		dev.srq.Recycle(slot)
		dev.recvCQ.Consume()
		if message == nil {
			message = iface.ReceiveBytes(slot.Buffer, int(cqe.Length()))
		}
		if dev.bySeat == nil { // endpointOf is too long to inline
			iface.Deliver(dev.byQueuePair.Get(cqe.QPN()), message)
		} else {
			iface.Deliver(dev.bySeat.find(cqe.Immediate()), message)
		}
	}
	return n
}

// Withdraw implements rcproto.Recycler.
func (dev *reliable) Withdraw() int { return dev.srq.Withdraw() }

// endpointOf returns nil if the endpoint is gone. An error on DC names none, and it is the
// sender who learns of it.
func (dev *reliable) endpointOf(cqe *mlx5hw.CQE) *rcproto.Endpoint {
	switch {
	case dev.bySeat == nil:
		return dev.byQueuePair.Get(cqe.QPN())
	case cqe.Kind() == dev.messageKind && (!cqe.HasPayload() || dev.recvCQ.Fits(cqe)):
		return dev.bySeat.find(cqe.Immediate())
	}
	return nil
}

// queueReceive frees the slot that a CQE names, and reports what came of its buffer.
func (dev *reliable) queueReceive(iface *rcproto.Interface, from *rcproto.Endpoint, cqe *mlx5hw.CQE) {
	buffer := dev.srq.Take(cqe.Counter()).Buffer
	payload, ok := dev.recvCQ.Scattered(cqe)
	if !ok {
		lost(iface, from, cqe, buffer)
		return
	}
	copy(iface.ReceiveBytes(buffer, len(payload)), payload)
	dev.queueMessage(iface, from, cqe, buffer, int(cqe.Length()))
}

// queueMessage reports a receive buffer that should hold a whole message.
func (dev *reliable) queueMessage(iface *rcproto.Interface, from *rcproto.Endpoint, cqe *mlx5hw.CQE, buffer, length int) {
	switch {
	case dev.tags > 0 && isUnexpected(cqe):
		event := tagEventOf(from, cqe)
		event.Kind, event.Buffer, event.Length = rcproto.TagUnexpected, buffer, length
		iface.Tagged(event)
	case cqe.Kind() == dev.messageKind:
		iface.Arrived(from, buffer, length)
	default:
		lost(iface, from, cqe, buffer)
	}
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

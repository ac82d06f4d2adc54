package mlx5

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A multi-packet queue has several receive buffers in each slot, its strides. A message that
// no tagged receive takes fills a stride, and makes a CQE, for each of its packets. This file
// reports those packets, and rcproto puts the messages together.

const (
	stridesPerSlot = 8       // UCX's default
	strideSize     = 4 << 10 // the greatest MTU, so that it suits a port whatever becomes of it
	minSlots       = 33      // UCX never gives an XRQ fewer
)

// strideCount returns how many strides, in whole slots, take the memory of so many receive
// buffers.
func strideCount(buffers int) int {
	return max(buffers*rcproto.MaxMessage/strideSize/stridesPerSlot, minSlots) * stridesPerSlot
}

// A strideQueue is what an rcDevice knows of its multi-packet queue.
type strideQueue struct {
	slots []strideSlot
	free  []int // buffers that wait for a slot, or for enough others to fill one
	// begun has the queue pairs that are in the middle of a message. Not all firmware marks
	// a first packet.
	begun map[uint32]struct{}
}

type strideSlot struct {
	buffers [stridesPerSlot]int // or noBuffer, once reported
	left    int                 // CQEs to come
}

const noBuffer = -1

func (dev *rcDevice) PostReceives(iface *rcproto.Interface, buffers []int) {
	q := dev.strides
	if q == nil {
		dev.reliable.PostReceives(iface, buffers)
		return
	}
	q.free = append(q.free, buffers...)
	for len(q.free) >= stridesPerSlot && !dev.srq.Full() {
		rest := len(q.free) - stridesPerSlot
		slot := strideSlot{buffers: [stridesPerSlot]int(q.free[rest:]), left: stridesPerSlot}
		var list [stridesPerSlot]mlx5hw.Data
		for i, buffer := range slot.buffers {
			list[i] = mlx5hw.Data(iface.ReceiveBuffer(buffer))
		}
		q.slots[dev.srq.Post(list[:]...)], q.free = slot, q.free[:rest]
	}
	dev.srq.Ring()
}

// queuePacket is queueReceive for a multi-packet queue.
func (dev *rcDevice) queuePacket(iface *rcproto.Interface, from *rcproto.Endpoint, cqe *mlx5hw.CQE) {
	q, packet := dev.strides, cqe.Packet()
	slot := &q.slots[dev.srq.Index(cqe.Counter())]
	switch {
	case isSend(cqe) && packet.Filler:
	case isSend(cqe) && !cqe.HasPayload() && packet.Length <= strideSize && packet.Stride < stridesPerSlot && slot.buffers[packet.Stride] != noBuffer:
		dev.reportPacket(iface, from, cqe, slot.buffers[packet.Stride], packet)
		slot.buffers[packet.Stride] = noBuffer
	default:
		receiveFailed(from, cqe)
	}

	// An error or a filler uses a stride up without saying which.
	slot.left--
	if slot.left > 0 {
		return
	}
	dev.srq.Free(cqe.Counter())
	for _, buffer := range slot.buffers {
		if buffer != noBuffer {
			iface.Unused(buffer)
		}
	}
}

// reportPacket tells what kind a message is from its first packet alone.
func (dev *rcDevice) reportPacket(iface *rcproto.Interface, from *rcproto.Endpoint, cqe *mlx5hw.CQE, buffer int, packet mlx5hw.Packet) {
	begun := dev.strides.begun
	_, continues := begun[cqe.QPN()]
	if !continues && packet.Last {
		dev.queueMessage(iface, from, cqe, buffer, packet.Length)
		return
	}
	event := tagEventOf(from, cqe)
	event.Buffer, event.Length, event.Last = buffer, packet.Length, packet.Last
	switch {
	case continues:
		event.Kind = rcproto.TagNextPacket
	case isUnexpected(cqe):
		event.Kind = rcproto.TagUnexpectedStart
	default:
		event.Kind = rcproto.TagUntaggedStart
	}
	iface.Tagged(event)
	if packet.Last {
		delete(begun, cqe.QPN())
	} else {
		begun[cqe.QPN()] = struct{}{}
	}
}

package mlx5sim

import "github.com/gouct/gouct/internal/mlx5/mlx5ifc"

// A multi-packet receive queue cuts each entry's buffer into strides. A message
// that the tag list leaves to software takes a stride and a CQE for each packet,
// so it can be longer than any one buffer.

// The flags in the byte count of such a CQE.
const (
	packetOneStride = 1 << 16
	packetFirst     = 1 << 29
	packetLast      = 1 << 30
)

// loadStrides reads how a queue's entries are cut, if they are.
func (c *command) loadStrides(rq *recvQueue, wq mlx5ifc.WQ) {
	logStrides := 9 + int8(wq.LogWQENumOfStrides().Get()<<4)>>4 // four bits, with a sign
	rq.strides, rq.strideSize = 1<<logStrides, 64<<wq.LogWQEStrideSize().Get()
	c.require(c.op == mlx5ifc.OpCreateXRQ && !c.adapter.cfg.NoMultiPacket, "the adapter has no such multi-packet queue")
	c.require(logStrides >= 3, "2^%d strides in an entry", logStrides)
	c.require(rq.strideSize >= c.adapter.mtu.Bytes(), "the model needs strides as long as the MTU, not %d bytes", rq.strideSize)
}

// listFrom drops the first n bytes of a scatter list, which it may change.
func listFrom(list []byte, n int) []byte {
	for ; len(list) > 0 && be.Uint32(list[4:]) != endOfList; list = list[segmentSize:] {
		seg := parseDataSegment(list)
		if n < seg.length {
			be.PutUint32(list, uint32(seg.length-n))
			be.PutUint64(list[8:], seg.addr+uint64(n))
			break
		}
		n -= seg.length
	}
	return list
}

// hasPartOfMessage reports whether the packet at hand is one of several. Those
// never go in a CQE, since UCX relies on the room before a last packet's buffer.
func (r *receiver) hasPartOfMessage() bool {
	return r.packetFlags != 0 && r.packetFlags&(packetFirst|packetLast) != packetFirst|packetLast
}

// receiveUnmatched gives software a message of a tag-matching queue.
func (r *receiver) receiveUnmatched(what tagEvent, from *qp, msg *request) syndrome {
	if r.queue.strides > 0 {
		return r.receivePackets(what, from, msg)
	}
	var e cqe
	e.setTagEvent(what, 0)
	return r.receive(&e, from, msg)
}

// receivePackets stores as much of a message as there are strides for. Its sender
// goes on from there, and other senders' packets may come in between.
func (r *receiver) receivePackets(what tagEvent, from *qp, msg *request) syndrome {
	f := r.qp.adapter.fabric
	msg.data.skip(from.delivered)
	for {
		n, packet := min(msg.data.size, from.mtu.Bytes()), &f.packet
		packet.op, packet.solicited, packet.data = opSend, false, f.packetData.head(msg.data, n)
		r.packetFlags = packetOneStride
		if from.delivered == 0 {
			r.packetFlags |= packetFirst
		}
		if n == msg.data.size {
			r.packetFlags |= packetLast
			packet.op, packet.imm, packet.solicited = msg.op, msg.imm, msg.solicited
		}
		var e cqe
		e.setTagEvent(what, 0)
		if s := r.receive(&e, from, packet); s != success {
			return s
		}
		if r.packetFlags&packetLast != 0 {
			from.delivered = 0
			return success
		}
		from.delivered, from.retry = from.delivered+n, retryState{}
		msg.data.skip(n)
	}
}

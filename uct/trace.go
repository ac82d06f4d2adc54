package uct

import (
	"encoding/binary"
	"fmt"
)

// A Trace is an operation that was accepted, or an active message that arrived.
type Trace struct {
	// Endpoint is the sender, or nil for an arrival.
	Endpoint *Endpoint
	// Op means nothing for an arrival, unless it is OpTag.
	Op     Op
	Length int
	// Offset is where a put, get or atomic lands in the peer's region, or a tag.
	Offset uint64
	// ID and Data are those of an active message. Data is valid only during the
	// call to the tracer.
	ID   AmID
	Data []byte
}

// traceBytes is how much of a message String shows.
const traceBytes = 32

func (t Trace) String() string {
	shown := t.Data[:min(len(t.Data), traceBytes)]
	switch {
	case t.Op == OpTag && t.Endpoint == nil:
		return fmt.Sprintf("recv unexpected tag %#x len %d", t.Offset, t.Length)
	case t.Op == OpTag:
		return fmt.Sprintf("send tag %#x len %d", t.Offset, t.Length)
	case t.Endpoint == nil:
		return fmt.Sprintf("recv am id %d len %d data %x", t.ID, t.Length, shown)
	case t.Op <= OpAmZcopy:
		return fmt.Sprintf("send %v id %d len %d data %x", t.Op, t.ID, t.Length, shown)
	case t.Op == OpFence || t.Op == OpFlush:
		return "send " + t.Op.String()
	}
	return fmt.Sprintf("send %v offset %d len %d", t.Op, t.Offset, t.Length)
}

// tracer shows the user's callback a copy of each message sent, because the
// original may be on the sender's stack.
type tracer struct {
	emit func(Trace)
	copy []byte
}

func (t *tracer) receiving(id AmID, handler Handler) Handler {
	return func(m Message) {
		t.emit(Trace{ID: id, Length: len(m.Data), Data: m.Data})
		handler(m)
	}
}

func (t *tracer) sentShort(ep *Endpoint, id AmID, header uint64, payload []byte) {
	t.copy = append(binary.LittleEndian.AppendUint64(t.copy[:0], header), payload...)
	t.sent(ep, OpAmShort, id)
}

func (t *tracer) sendPacked(ep *Endpoint, op Op, id AmID, size int, pack Packer) (int, error) {
	n, err := ep.sendPacked(op, id, size, func(dst []byte) int {
		n := pack(dst)
		t.copy = append(t.copy[:0], dst[:min(max(n, 0), len(dst))]...)
		return n
	})
	if err == nil {
		t.sent(ep, op, id)
	}
	return n, err
}

func (t *tracer) sentZcopy(ep *Endpoint, id AmID, header []byte, iov []IOV) {
	t.copy = append(t.copy[:0], header...)
	for _, v := range iov {
		t.copy = append(t.copy, v.Buf...)
	}
	t.sent(ep, OpAmZcopy, id)
}

func (t *tracer) sent(ep *Endpoint, op Op, id AmID) {
	t.emit(Trace{Endpoint: ep, Op: op, ID: id, Length: len(t.copy), Data: t.copy})
}

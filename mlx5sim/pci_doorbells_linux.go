package mlx5sim

import "bytes"

// The registers of a UAR page, besides the send doorbells.
const (
	uarArmCQ    = 0x20
	uarArmEQ    = 0x40
	uarUpdateEQ = 0x48

	doorbellSize  = 8
	blueFlameHalf = 1 << (logBlueFlame - 1)
)

func (c *card) writeUAR(offset uint64, b []byte) {
	a, page := c.adapter, uint32(offset/pageSize)
	switch within := offset % pageSize; {
	case within == uarArmCQ && len(b) == doorbellSize:
		if q := a.cqs.get(be.Uint32(b[4:]) & cqCounterMask); q != nil && q.uar == page {
			q.arm(be.Uint32(b))
		} else {
			a.violate("UAR %#x has no CQ %#x to arm", page, be.Uint32(b[4:]))
		}
	case (within == uarArmEQ || within == uarUpdateEQ) && len(b) == 4:
		if q := a.eqs.get(uint32(b[0])); q != nil && q.uar == page {
			q.consumed, q.armed = be.Uint32(b)&cqCounterMask, q.armed || within == uarArmEQ
			c.interrupt(q)
		}
	case within >= sendDoorbells:
		c.writeSendRegister(offset, b)
	default:
		a.violate("a write of %d bytes at %#x of UAR %#x hits no register", len(b), within, page)
	}
}

// sendRegister follows a BlueFlame write, whose first 8 bytes are the doorbell.
// The model works from the entry in memory, and checks that the copy is the same.
type sendRegister struct {
	qp      *qp
	written int
	bytes   [blueFlameHalf]byte
	entry   []byte // as memory held it at the doorbell
	buffer  [blueFlameHalf]byte
}

func (c *card) writeSendRegister(offset uint64, b []byte) {
	a, start, at := c.adapter, offset&^(blueFlameHalf-1), int(offset%blueFlameHalf)
	r := c.registers[start]
	if r == nil {
		r = &sendRegister{}
		c.registers[start] = r
	}
	if at == 0 {
		*r = sendRegister{}
	}
	if at != r.written {
		a.violate("a send doorbell was written out of order: %d bytes at %d, after %d", len(b), at, r.written)
		return
	}
	r.written += copy(r.bytes[at:], b)
	if at < doorbellSize && r.written >= doorbellSize {
		r.ring(a, uint32(offset/pageSize))
	}
	if r.qp != nil && r.qp.kind == qpTypeEthernet {
		r.takeSignal()
	} else if n := min(r.written, len(r.entry)); !bytes.Equal(r.bytes[:n], r.entry[:n]) {
		a.violate("QP %#x: the doorbell has %x, and the send entry in memory %x", r.qp.num, r.bytes[:n], r.entry)
		r.entry = nil
	}
}

// ring fetches up to the entry that the doorbell names, and not on to the
// doorbell record as a card may: the machine's memory is ahead of its writes to
// the BAR, and later entries could send device memory that is yet to be written.
func (r *sendRegister) ring(a *Adapter, page uint32) {
	doorbell := (*control)(r.bytes[:])
	q, index := a.qps.get(doorbell.qpn()), doorbell.index()
	end := index + doorbell.blocks()
	switch {
	case q == nil || q.sq.ring.size == 0 || q.uar != page:
		a.violate("UAR %#x has no send queue %#x to ring", page, doorbell.qpn())
	case !q.fetching:
		a.violate("QP %#x was rung in state %d", q.num, q.state)
	case int16(uint16(q.sq.posted.load())-end) < 0:
		a.violate("QP %#x: entry %#x was rung before the doorbell record covered it", q.num, index)
	case int16(end-q.sq.fetched) > 0:
		q.activate()
		q.fetchUpTo(end)
		r.qp, r.entry = q, r.buffer[:min(doorbell.size(), blueFlameHalf)]
		q.sq.read(r.entry, index)
	}
}

// takeSignal lets a copy ask for a completion that the entry in memory does not.
// That is how Linux learns that BlueFlame writes arrive whole.
func (r *sendRegister) takeSignal() {
	if sq := &r.qp.sq; r.written == segmentSize && sq.issued < sq.entries.len() {
		sq.entries.at(sq.entries.len() - 1).control = control(r.bytes[:])
	}
}

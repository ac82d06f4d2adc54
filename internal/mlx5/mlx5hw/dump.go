package mlx5hw

import (
	"encoding/binary"
	"fmt"
)

// dumpBytes is how much inline data a dump shows.
const dumpBytes = 32

// DumpWQE describes a send queue entry, whatever its bytes. datagram says that
// it is from a UD queue.
func DumpWQE(wqe []byte, datagram bool) string {
	if len(wqe) < SegmentSize {
		return fmt.Sprintf("truncated WQE %x", wqe)
	}
	be := binary.BigEndian
	op, size, flags := Opcode(wqe[0])<<8|Opcode(wqe[3]), int(wqe[7]&MaxSegments), Flags(wqe[11])
	d := dumper{rest: wqe[SegmentSize:max(SegmentSize, min(len(wqe), size*SegmentSize))]}
	d.text += fmt.Sprintf("%v qp %#x index %d segments %d", op, be.Uint32(wqe[4:])>>8, be.Uint16(wqe[1:]), size)
	if flags&Signaled != 0 {
		d.text += " signaled"
	}
	if flags&Solicited != 0 {
		d.text += " solicited"
	}
	if fence := flags >> fenceShift; fence != 0 {
		d.text += fmt.Sprintf(" fence %d", fence)
	}
	if op == OpSendImm || op == OpWriteImm || op == OpSendInvalidate {
		d.text += fmt.Sprintf(" immediate %#x", be.Uint32(wqe[12:]))
	}
	if datagram && op != OpNop {
		d.address()
	}
	d.operands(op)
	for len(d.rest) >= SegmentSize {
		d.payload()
	}
	if d.short || len(wqe) < size*SegmentSize {
		d.text += " (truncated)"
	}
	return d.text
}

type dumper struct {
	text  string
	rest  []byte
	short bool
}

// take returns the next segments, or zeros where the entry ends too soon.
func (d *dumper) take(segments int) []byte {
	b := make([]byte, segments*SegmentSize)
	n := copy(b, d.rest)
	d.rest, d.short = d.rest[n:], d.short || n < len(b)
	return b
}

func (d *dumper) address() {
	be, b := binary.BigEndian, d.take(1)
	d.text += fmt.Sprintf(" [to qp %#x qkey %#x lid %d", be.Uint32(b[8:])&0xffffff, be.Uint32(b), be.Uint16(b[14:]))
	if be.Uint32(b[8:])&extendedAddress != 0 {
		b = d.take(2)
		d.text += fmt.Sprintf(" mac %x gid %x", b[4:10], b[16:])
	}
	d.text += "]"
}

func (d *dumper) operands(op Opcode) {
	be := binary.BigEndian
	var names []string
	switch op.base() {
	case OpTagList:
		b := d.take(2)
		d.text += fmt.Sprintf(" [list action %d index %d unexpected %d tag %#x mask %#x]",
			b[0]>>4, be.Uint16(b[2:]), be.Uint16(b[6:]), be.Uint64(b[16:]), be.Uint64(b[24:]))
		return
	case OpWrite, OpWriteImm, OpRead:
	case OpFetchAdd:
		names = []string{"add"}
	case OpCompareSwap:
		names = []string{"swap", "compare"}
	case OpMaskedAdd:
		names = []string{"add", "boundaries"}
	case OpMaskedSwap:
		names = []string{"swap", "compare", "swap mask", "compare mask"}
	default:
		return
	}
	b := d.take(1)
	d.text += fmt.Sprintf(" [remote %#x key %#x]", be.Uint64(b), be.Uint32(b[8:]))
	width := 8
	if op&^0xff == modifier32 {
		width = 4
	}
	b = d.take((len(names)*width + SegmentSize - 1) / SegmentSize)
	for i, name := range names {
		d.text += fmt.Sprintf(" [%s %#x]", name, b[i*width:][:width])
	}
}

func (d *dumper) payload() {
	length := binary.BigEndian.Uint32(d.rest)
	if length&inlineFlag == 0 {
		b := d.take(1)
		d.text += fmt.Sprintf(" [data %#x length %d key %#x]", binary.BigEndian.Uint64(b[8:]), length, binary.BigEndian.Uint32(b[4:]))
		return
	}
	n := int(min(length&^inlineFlag, MaxSegments*SegmentSize))
	b := d.take((InlineHeaderSize + n + SegmentSize - 1) / SegmentSize)
	d.text += fmt.Sprintf(" [inline length %d: %x]", length&^inlineFlag, b[InlineHeaderSize:][:min(n, dumpBytes)])
}

// String describes the entry, whatever its bytes.
func (c *CQE) String() string {
	if c.Kind() == KindInvalid {
		return c.Kind().String()
	}
	s := fmt.Sprintf("%v qp %#x index %d", c.Kind(), c.QPN(), c.Counter())
	if c.Kind() == KindSent || c.Kind() == KindSendError {
		s += " " + c.Opcode().String()
	}
	if c.Failed() {
		return fmt.Sprintf("%s: %v (syndrome %#x, vendor's %#x)", s, c.Syndrome(), uint8(c.Syndrome()), c.VendorSyndrome())
	}
	s += fmt.Sprintf(" length %d", c.Length())
	if k := c.Kind(); k == KindWriteImm || k == KindReceivedImm || k == KindReceivedRevoke {
		s += fmt.Sprintf(" immediate %#x", c.Immediate())
	}
	if c.HasPayload() {
		s += " inside the entry"
	}
	if e := c.TagEvent(); e != TagNoEvent {
		s += fmt.Sprintf(" [%v, tag entry %d]", e, c.TagIndex())
	}
	return s
}

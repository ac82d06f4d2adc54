package mlx5sim

import (
	"errors"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// A send entry is a run of 16-byte segments that starts on a 64-byte block.
const (
	segmentSize  = 16
	blockSize    = 64
	maxSendEntry = 1024
	maxRecvEntry = 512
)

type opcode uint8

const (
	opNOP               opcode = 0x00
	opSendInv           opcode = 0x01
	opWrite             opcode = 0x08
	opWriteImm          opcode = 0x09
	opSend              opcode = 0x0a
	opSendImm           opcode = 0x0b
	opRead              opcode = 0x10
	opCompareSwap       opcode = 0x11
	opFetchAdd          opcode = 0x12
	opMaskedCompareSwap opcode = 0x14
	opMaskedFetchAdd    opcode = 0x15
	opUMR               opcode = 0x25
	opTagList           opcode = 0x28
)

func (op opcode) isSend() bool  { return op == opSend || op == opSendImm || op == opSendInv }
func (op opcode) isWrite() bool { return op == opWrite || op == opWriteImm }

func (op opcode) isAtomic() bool {
	return op == opCompareSwap || op == opFetchAdd || op == opMaskedCompareSwap || op == opMaskedFetchAdd
}

// hasResponse reports whether the peer answers with data.
func (op opcode) hasResponse() bool { return op == opRead || op.isAtomic() }

// The fence modes.
const (
	fenceNone   = 0
	fenceSmall  = 1 // waits for earlier UMR requests, which take no time here
	fenceReads  = 2 // waits for earlier reads and atomics
	fenceStrong = 3 // waits for all earlier requests
	fenceBoth   = 4 // fenceSmall and fenceReads
)

// control is the segment that starts a send entry.
type control [segmentSize]byte

func (c *control) opmod() uint8    { return c[0] }
func (c *control) index() uint16   { return be.Uint16(c[1:]) }
func (c *control) opcode() opcode  { return opcode(c[3]) }
func (c *control) qpn() uint32     { return be.Uint32(c[4:]) >> 8 }
func (c *control) size() int       { return int(c[7]&0x3f) * segmentSize }
func (c *control) fence() uint8    { return c[11] >> 5 }
func (c *control) signaled() bool  { return c[11]&0x08 != 0 }
func (c *control) solicited() bool { return c[11]&0x02 != 0 }
func (c *control) imm() uint32     { return be.Uint32(c[12:]) }

// blocks returns how much of the ring the entry takes.
func (c *control) blocks() uint16 { return uint16(max(1, (c.size()+blockSize-1)/blockSize)) }

// dataSegment points to a buffer.
type dataSegment struct {
	length int
	key    uint32
	addr   uint64
}

// parseDataSegment decodes a segment, in which a length of 0 means 2 GiB.
func parseDataSegment(b []byte) dataSegment {
	return dataSegment{int((be.Uint32(b)-1)&^inlineFlag) + 1, be.Uint32(b[4:]), be.Uint64(b[8:])}
}

const inlineFlag = 1 << 31

// request is a decoded send entry.
type request struct {
	op        opcode
	solicited bool
	imm       uint32

	datagram   datagramAddress
	srqn       uint32 // on XRC
	remoteAddr uint64
	remoteKey  uint32
	atomic     atomicOp

	segments []byte // those not yet decoded
	data     *iovec // what they hold or point to
	raw      [maxSendEntry]byte
}

// next removes n bytes of segments, or returns nil if the entry is too short.
func (r *request) next(n int) []byte {
	if len(r.segments) < n {
		return nil
	}
	b := r.segments[:n]
	r.segments = r.segments[n:]
	return b
}

// allows reports whether the queue pair's transport has an operation.
func (q *qp) allows(op opcode) bool {
	switch {
	case op == opNOP || op == opUMR:
		return true
	case q.isDatagram():
		return op == opSend || op == opSendImm
	case q.kind == mlx5ifc.QPTypeUC:
		return op.isSend() || op.isWrite()
	case op == opTagList:
		return q.srq != nil && q.srq.tags != nil
	}
	return q.isReliable() && (op.isSend() || op.isWrite() || op.hasResponse())
}

// parse decodes the entry of size bytes in r.raw.
func (q *qp) parse(r *request, size int) syndrome {
	c := (*control)(r.raw[:])
	r.op, r.solicited, r.imm = c.opcode(), c.solicited(), c.imm()
	r.segments = r.raw[segmentSize:size]
	masked := r.op == opMaskedCompareSwap || r.op == opMaskedFetchAdd
	switch {
	case !q.allows(r.op), masked && q.adapter.cfg.NoMaskedAtomics:
		return q.malformed("opcode %#x is not valid here", r.op)
	case c.fence() > fenceBoth:
		return q.malformed("there is no fence mode %d", c.fence())
	case c.opmod() != 0 && !masked:
		return q.malformed("opcode %#x takes no modifier", r.op)
	case r.op == opNOP || r.op == opUMR || r.op == opTagList:
		return success
	case !q.parseAddress(r), r.op.isAtomic() && !r.parseAtomic(c.opmod()):
		return q.malformed("%d bytes and modifier %#x do not suit opcode %#x", size, c.opmod(), r.op)
	}
	return q.gather(r)
}

// parseAddress decodes the segments that say where a request goes.
func (q *qp) parseAddress(r *request) bool {
	if q.isDatagram() {
		return r.parseDatagramAddress(q.adapter.cfg.RoCE)
	}
	if q.isInitiator() && !r.parseDatagramAddress(q.adapter.cfg.RoCE) {
		return false
	}
	if q.kind == mlx5ifc.QPTypeXRC {
		b := r.next(segmentSize)
		if b == nil {
			return false
		}
		r.srqn = be.Uint32(b)
	}
	if r.op.isSend() {
		return true
	}
	b := r.next(segmentSize)
	if b != nil {
		r.remoteAddr, r.remoteKey = be.Uint64(b), be.Uint32(b[8:])
	}
	return b != nil
}

// gather finds the request's local data.
func (q *qp) gather(r *request) syndrome {
	r.data = q.adapter.fabric.local.reset()
	need := localRead
	if r.op.hasResponse() {
		need = localWrite
	}
	for len(r.segments) > 0 {
		if word := be.Uint32(r.segments); word&inlineFlag != 0 {
			end := 4 + int(word&^inlineFlag)
			b := r.next((end + segmentSize - 1) &^ (segmentSize - 1))
			if b == nil || need == localWrite {
				return q.malformed("%d inline bytes do not fit the entry, or stand for a response", end-4)
			}
			r.data.add(b[4:end])
			continue
		}
		seg := parseDataSegment(r.next(segmentSize))
		if r.data.size+seg.length > maxMessage {
			return q.fail(errLocalLength, "a data segment of %d bytes (0 means 2 GiB) makes the message too long", seg.length)
		}
		if err := q.translate(r.data, q.pd, need, seg.key, seg.addr, seg.length); errors.Is(err, errPageFault) {
			return awaitsPages
		} else if err != nil {
			return q.fail(errLocalProtection, "%d bytes at %#x under lkey %#x: %v", seg.length, seg.addr, seg.key, err)
		}
	}
	if r.op.isAtomic() && r.data.size != r.atomic.size {
		return q.fail(errLocalLength, "an atomic of %d bytes has a buffer of %d", r.atomic.size, r.data.size)
	}
	return success
}

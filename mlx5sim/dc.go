package mlx5sim

import "github.com/gouct/gouct/internal/mlx5/mlx5ifc"

// The dynamically connected transport splits a queue pair in two. An initiator
// (DCI) is a reliable requester whose every entry names a target. A target (DCT)
// is a responder for any number of initiators, and outlives their mistakes.

// dcTarget is what a queue pair has if it is a DCT.
type dcTarget struct {
	key           uint64
	keyViolations uint32
	sourceIndex   uint8 // of the GID that its own requests come from
}

func (q *qp) isInitiator() bool { return q.kind == mlx5ifc.QPTypeDCI }
func (q *qp) isTarget() bool    { return q.kind == mlx5ifc.QPTypeDCT }

// turnToTargetOf reports whether an initiator may start an entry. It talks to one
// target at a time, and leaves it only when nothing is under way.
func (q *qp) turnToTargetOf(e *sendEntry) bool {
	r, op := &q.adapter.fabric.request, e.control.opcode()
	q.sq.read(r.raw[:blockSize], e.index)
	r.segments = r.raw[segmentSize:blockSize]
	if op == opNOP || op == opUMR || !r.parseDatagramAddress(q.adapter.cfg.RoCE) || r.datagram == q.talksTo {
		return true
	}
	if q.sq.awaited > 0 || q.sq.detoured > 0 {
		return false
	}
	q.talksTo, q.peer = r.datagram, nil
	return true
}

// reachTarget returns the DCT that would take a request.
func (q *qp) reachTarget(d *datagramAddress) (*qp, syndrome) {
	q.remoteQPN, q.path.destination = d.qpn, d.destination
	to := q.port.route(&d.destination)
	if to == nil {
		return nil, peerGone
	}
	target := to.owner.qps.get(d.qpn)
	switch {
	case target == nil || !target.isTarget() || !target.isReceiving() || target.port != to:
		return nil, peerGone
	case target != q.peer && q.sq.awaited > 0: // the number has passed to another since
		return nil, peerGone
	case target.dc.key != d.dcKey:
		if q.retry.cause == success { // once for a request, however often it is tried
			target.dc.keyViolations++
			target.fail(errRetryExceeded, "ignored a request with the DC key %#x", d.dcKey)
		}
		return nil, peerGone
	}
	if target != q.peer {
		target.counts().dcConnections++
	}
	return target, success
}

// describeInitiator tells the receiver of a message who sent it, as for a
// datagram. On RoCE the place of the LID holds the end of the sender's MAC.
func (q *qp) describeInitiator(e *cqe, from *qp) {
	lid, network := from.port.lid, from.path.sl
	if source := from.port.source(&from.path.destination); q.adapter.cfg.RoCE {
		lid, network = be.Uint16(source.mac[4:]), source.headerKind()
	}
	e.setSource(lid, from.num, network, false)
}

// A rendezvous on DC has a third header, which names the sender's own target.
const dcHeaderSize = 16

// replyAddress returns where a target fetches the data of a rendezvous.
func (q *qp) replyAddress(from *qp, header []byte) datagramAddress {
	d := datagramAddress{qpn: be.Uint32(header) & psnMask, dcKey: be.Uint64(header[8:])}
	d.lid, d.global, d.sourceIndex = from.port.lid, from.path.global, q.dc.sourceIndex
	if source := from.port.source(&from.path.destination); d.global {
		d.gid, d.mac = source.gid, source.mac
	}
	return d
}

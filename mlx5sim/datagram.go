package mlx5sim

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

const (
	// grhSize is the room for a network header at the start of every datagram's
	// buffer, used or not.
	grhSize = 40
	// gsiQPN is the well-known number of the queue pair for management.
	gsiQPN = 1
	// ownQkey in a send entry stands for the queue pair's own key.
	ownQkey = 1 << 31
)

// The headers that a RoCE completion can report.
const (
	headerGRH  = 0
	headerIPv6 = 1
	headerIPv4 = 2
)

// datagramAddress is where one send entry goes, on UD or DC.
type datagramAddress struct {
	destination
	qpn, qkey uint32
	dcKey     uint64 // whose first half is where UD has its key
}

// parseDatagramAddress decodes an address vector: one segment, or three if it
// has a global address.
func (r *request) parseDatagramAddress(roce bool) bool {
	const extended, hasGRH = 1 << 31, 1 << 30
	b := r.next(segmentSize)
	if b == nil {
		return false
	}
	d := &r.datagram
	*d = datagramAddress{qkey: be.Uint32(b), dcKey: be.Uint64(b), qpn: be.Uint32(b[8:]) & psnMask}
	d.sl, d.lid = b[12]&0xf, be.Uint16(b[14:])
	if be.Uint32(b[8:])&extended == 0 {
		return !roce
	}
	b = r.next(2 * segmentSize)
	if b == nil {
		return false
	}
	flags := be.Uint32(b[12:])
	d.mac, d.trafficClass, d.hopLimit, d.gid = [6]byte(b[4:]), b[10], b[11], ibpath.GID(b[16:])
	d.global, d.sourceIndex, d.flowLabel = roce || flags&hasGRH != 0, uint8(flags>>20), flags&(1<<20-1)
	return true
}

func (q *qp) sendDatagram(r *request) syndrome {
	a := q.adapter
	if r.data.size > a.mtu.Bytes() {
		return q.fail(errLocalLength, "a datagram of %d bytes exceeds the MTU of %v", r.data.size, a.mtu)
	}
	if r.datagram.qkey&ownQkey != 0 {
		r.datagram.qkey = q.qkey
	}
	lost := a.faults.DatagramLoss > 0 && a.fabric.random.Float64() < a.faults.DatagramLoss
	send, counter := q.unicast, &q.port.sent.unicast
	if r.datagram.qpn == multicastQPN {
		send, counter = q.multicast, &q.port.sent.multicast
	}
	counter.add(1, r.data.size)
	if lost || !send(r) {
		a.stats.DroppedDatagrams++
	}
	return success
}

// unicast reports whether a datagram was received.
func (q *qp) unicast(r *request) bool {
	d := &r.datagram
	to := q.port.route(&d.destination)
	if to == nil {
		return false
	}
	to.received.unicast.add(1, r.data.size)
	peer := to.owner.qps.get(d.qpn)
	if d.qpn == gsiQPN {
		peer = to.owner.gsi
	}
	return peer != nil && peer.port == to && peer.takesDatagram(d, r.data.size) && peer.receiveDatagram(q, r)
}

func (q *qp) takesDatagram(d *datagramAddress, length int) bool {
	return q.isDatagram() && q.isReceiving() && q.qkey == d.qkey && length <= q.port.mtu.Bytes()
}

func (q *qp) receiveDatagram(from *qp, r *request) bool {
	to := q.receiver(q.srq)
	slot, ok := to.takeForMessage()
	if !ok {
		return false
	}
	buffer, s := to.buffer(slot.list, grhSize+r.data.size)
	if s == awaitsPages {
		to.putBack(slot)
		return false
	} else if s != success {
		to.failMessage(s, slot.counter)
		return false
	}
	d, lid, qpn, network := &r.datagram, from.port.lid, from.num, r.datagram.sl
	if d.global {
		var header [grhSize]byte
		kind := d.writeHeader(&header, from.port.source(&d.destination), r.data.size)
		buffer.write(header[:])
		if q.adapter.cfg.RoCE {
			lid, network = 0, kind
		}
	}
	buffer.skip(grhSize)
	buffer.fill(r.data)
	if from.kind == mlx5ifc.QPTypeQP1 {
		qpn = gsiQPN
	}
	var e cqe
	e.setSource(lid, qpn, network, d.global)
	to.complete(&e, e.setMessage(r, grhSize+r.data.size), slot.counter)
	return true
}

// headerKind returns the network header of the packets from a GID.
func (e *gidEntry) headerKind() uint8 {
	switch {
	case e.kind != ibpath.GIDRoCEv2:
		return headerGRH
	case e.gid.IP().Is4():
		return headerIPv4
	}
	return headerIPv6
}

// writeHeader makes the GRH or IP header of a datagram, and returns its kind.
func (d *destination) writeHeader(b *[grhSize]byte, source *gidEntry, length int) (kind uint8) {
	const (
		transportHeaders    = 12 + 8 + 4 // BTH, DETH and ICRC
		udpHeader, udp      = 8, 17
		ipv4Header, ibaNext = 20, 0x1b
	)
	length = (length+3)&^3 + transportHeaders
	kind, next := source.headerKind(), byte(ibaNext)
	if kind != headerGRH {
		next, length = udp, length+udpHeader
	}
	if kind != headerIPv4 {
		be.PutUint32(b[:], 6<<28|uint32(d.trafficClass)<<20|d.flowLabel)
		be.PutUint16(b[4:], uint16(length))
		b[6], b[7] = next, d.hopLimit
		copy(b[8:], source.gid[:])
		copy(b[24:], d.gid[:])
		return kind
	}
	ip := b[grhSize-ipv4Header:]
	ip[0], ip[1], ip[6], ip[8], ip[9] = 0x45, d.trafficClass, 0x40, d.hopLimit, udp
	be.PutUint16(ip[2:], uint16(ipv4Header+length))
	copy(ip[12:], source.gid[12:])
	copy(ip[16:], d.gid[12:])
	var sum uint32
	for i := 0; i < ipv4Header; i += 2 {
		sum += uint32(be.Uint16(ip[i:]))
	}
	sum = sum&0xffff + sum>>16
	be.PutUint16(ip[10:], ^uint16(sum+sum>>16))
	return headerIPv4
}

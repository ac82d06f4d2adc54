package mlx5sim

import "github.com/gouct/gouct/internal/mlx5/mlx5ifc"

// traffic counts packets and the bytes of their payloads.
type traffic struct{ packets, octets uint64 }

func (t *traffic) add(packets, octets int) {
	t.packets += uint64(packets)
	t.octets += uint64(octets)
}

func (t *traffic) report(c mlx5ifc.TrafficCounter) {
	c.Packets().Set(t.packets)
	c.Octets().Set(t.octets)
}

// portTraffic is one direction of a port.
type portTraffic struct{ unicast, multicast traffic }

func (p *port) countTo(peer *port, packets, octets int) {
	p.sent.unicast.add(packets, octets)
	peer.received.unicast.add(packets, octets)
}

func (a *Adapter) queryPortCounters(c *command) {
	number := max(1, int(mlx5ifc.QueryVportCounterIn(c.in).PortNum().Get()))
	p, out := a.portNumbered(number), mlx5ifc.QueryVportCounterOut(c.out)
	c.require(p != nil, "no port %d", number)
	if c.ok() {
		p.sent.unicast.report(out.TransmittedIBUnicast())
		p.sent.multicast.report(out.TransmittedIBMulticast())
		p.received.unicast.report(out.ReceivedIBUnicast())
		p.received.multicast.report(out.ReceivedIBMulticast())
	}
}

// counterSet counts for the responders that name it.
type counterSet struct {
	object
	responderCounts
}

type responderCounts struct{ writes, reads, atomics, dcConnections, outOfBuffer uint32 }

// counts returns the queue pair's counters, which nobody reads if it has none.
func (q *qp) counts() *responderCounts {
	if set := q.adapter.counters.get(q.counterSet); set != nil {
		return &set.responderCounts
	}
	return &q.adapter.uncounted
}

// countRequest records a request that peer has carried out.
func (q *qp) countRequest(peer *qp, op opcode, packets, length int) {
	counts := peer.counts()
	switch {
	case op.isWrite():
		counts.writes++
	case op == opRead:
		counts.reads++
	case op.isAtomic():
		counts.atomics++
	}
	if op.hasResponse() {
		q.port.countTo(peer.port, 1, 0)
		peer.port.countTo(q.port, packets, length)
	} else {
		q.port.countTo(peer.port, packets, length)
	}
}

func (a *Adapter) queryCounterSet(c *command) {
	in, out := mlx5ifc.QueryQCounterIn(c.in), mlx5ifc.QueryQCounterOut(c.out)
	set := a.counters.find(c, in.CounterSetID().Get())
	if !c.ok() {
		return
	}
	out.RxWriteRequests().Set(set.writes)
	out.RxReadRequests().Set(set.reads)
	out.RxAtomicRequests().Set(set.atomics)
	out.RxDCTConnect().Set(set.dcConnections)
	out.OutOfBuffer().Set(set.outOfBuffer)
	if in.Clear().Get() {
		set.responderCounts = responderCounts{}
	}
}

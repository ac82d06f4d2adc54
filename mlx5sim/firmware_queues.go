package mlx5sim

import (
	"fmt"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

func (a *Adapter) createCQ(c *command) {
	in := mlx5ifc.CreateCQIn(c.in)
	cqc := in.CQContext()
	q := &cq{
		adapter: a, uar: cqc.UARPage().Get(), ignoreOverrun: cqc.OI().Get(),
		logSize: uint8(cqc.LogCQSize().Get()), entrySize: cqeSize << (cqc.CQESz().Get() & 1),
		produced: a.cfg.CQCounter, afterSolicited: a.cfg.CQCounter - 1<<logMaxCQSize,
	}
	const padded128 = 2 // the same as 1 to software
	if cqc.CQESz().Get() == padded128 {
		q.entrySize *= 2
	}
	c.require(q.logSize <= logMaxCQSize && cqc.CQESz().Get() <= padded128, "2^%d entries of size code %d", q.logSize, cqc.CQESz().Get())
	c.require(!cqc.Cc().Get(), "the model has no collapsed CQs")
	c.useUAR(q.uar, in.CQUMEMValid().Get())
	q.eq = a.eqs.use(c, cqc.CEQNOrApuElement().Get())
	q.ring = c.ring(ringLocation{
		in.CQUMEMValid().Get(), in.CQUMEMID().Get(), in.CQUMEMOffset().Get(),
		in.PAS(), cqc.LogPageSize().Get(), cqc.PageOffset().Get(),
	}, q.entrySize<<q.logSize)
	consumer, arm := c.record(recordLocation{cqc.DBRUMEMValid().Get(), cqc.DBRUMEMID().Get(), cqc.DBRAddr().Get()})
	if !a.cqs.add(c, q) {
		return
	}
	q.consumer = consumer
	presetRecord(consumer, q.produced)
	if !a.host.trapsDoorbells() {
		q.armRecord = arm
		arm.store(armTaken)
	}
	a.watchedCQs = append(a.watchedCQs, q)
}

// presetRecord starts a doorbell record at a counter that is not the usual 0.
func presetRecord(record word, counter uint32) {
	if counter != 0 {
		record.store(counter)
	}
}

func (a *Adapter) queryCQ(c *command) {
	const statusOverflow = 9
	q := a.cqs.find(c, c.number())
	if !c.ok() {
		return
	}
	cqc := mlx5ifc.QueryCQOut(c.out).CQContext()
	cqc.LogCQSize().Set(uint32(q.logSize))
	cqc.CQESz().Set(uint32(q.entrySize/cqeSize - 1))
	cqc.UARPage().Set(q.uar)
	cqc.ProducerCounter().Set(q.produced & cqCounterMask)
	cqc.ConsumerCounter().Set(q.consumer.load() & cqCounterMask)
	if q.overrun {
		cqc.Status().Set(statusOverflow)
	}
}

// modifyCQ resizes a queue, or accepts a request to put its events off, which a
// device may ignore.
func (a *Adapter) modifyCQ(c *command) {
	const moderate, resize = 0, 1
	q, in := a.cqs.find(c, c.number()), mlx5ifc.ModifyCQIn(c.in)
	if !c.ok() || c.opMod() == moderate {
		return
	}
	c.require(c.opMod() == resize && len(in) >= mlx5ifc.ModifyCQInSize, "no such change to a CQ")
	if !c.ok() {
		return
	}
	q.drain()
	cqc := in.CQContext()
	logSize, unread := uint8(cqc.LogCQSize().Get()), (q.produced-q.consumer.load())&cqCounterMask
	c.require(!in.CQUMEMValid().Get(), "the model cannot move a CQ to a UMEM")
	c.require(logSize <= logMaxCQSize && unread < 1<<min(logSize, q.logSize), "2^%d entries for a CQ that holds %d", logSize, unread)
	ring := c.ring(ringLocation{pages: in.PAS(), logPage: cqc.LogPageSize().Get(), pageOffset: cqc.PageOffset().Get()}, q.entrySize<<logSize)
	if c.ok() {
		q.resize(ring, logSize)
	}
}

// addSRQ finishes the creation of any kind of shared receive queue.
func (a *Adapter) addSRQ(c *command, s *srq, ring ringLocation, record recordLocation) {
	s.createdBy = c.op
	minStride := uint8(4)
	if s.hasHeader {
		minStride++
	}
	c.require(s.logSize <= logMaxQueueSize && s.logStride >= minStride && 1<<s.logStride <= maxRecvEntry,
		"2^%d receive entries of 2^%d bytes", s.logSize, s.logStride)
	a.pds.use(c, s.pd)
	s.ring = c.ring(ring, 1<<(s.logSize+s.logStride))
	s.posted, _ = c.record(record)
	if a.srqs.add(c, s) {
		s.start(a.cfg.WQCounter)
		presetRecord(s.posted, uint32(s.consumed))
	}
}

func (c *command) recvQueueOf(wq mlx5ifc.WQ) recvQueue {
	kind := wq.WQType().Get()
	c.require(kind <= mlx5ifc.WQTypeCyclicStridingRQ, "the model has no queue type %d", kind)
	c.require(!wq.WQSignature().Get(), "the model has no entry signatures")
	rq := recvQueue{
		logSize: uint8(wq.LogWQSz().Get()), logStride: uint8(wq.LogWQStride().Get()), hasHeader: true, pd: wq.PD().Get(),
		linked: kind == mlx5ifc.WQTypeLinkedList || kind == mlx5ifc.WQTypeLinkedListStridingRQ,
	}
	if kind >= mlx5ifc.WQTypeLinkedListStridingRQ {
		c.loadStrides(&rq, wq)
	}
	return rq
}

func (a *Adapter) createRMP(c *command) {
	rmpc := mlx5ifc.CreateRMPIn(c.in).Ctx()
	s := &srq{recvQueue: c.recvQueueOf(rmpc.WQ())}
	s.hasHeader = s.linked || !rmpc.BasicCyclicRcvWQE().Get()
	c.require(rmpc.State().Get() == mlx5ifc.RMPStateRdy, "an RMP must start ready")
	a.addSRQ(c, s, ringOf(rmpc.WQ()), recordOf(rmpc.WQ()))
}

func (a *Adapter) createXRQ(c *command) {
	xrqc := mlx5ifc.CreateXRQIn(c.in).XRQContext()
	s := &srq{
		recvQueue: c.recvQueueOf(xrqc.WQ()), cq: a.cqs.use(c, xrqc.CQN().Get()), userIndex: xrqc.UserIndex().Get(),
		tags: &tagList{
			size:               1 << xrqc.TagMatchingTopologyContext().LogMatchingListSz().Get(),
			offloadsRendezvous: xrqc.Offload().Get() == mlx5ifc.XRQOffloadRndv,
		},
	}
	c.require(!a.cfg.NoTagMatching && xrqc.Topology().Get() == mlx5ifc.XRQTopologyTagMatching, "the adapter lacks this XRQ topology")
	a.addSRQ(c, s, ringOf(xrqc.WQ()), recordOf(xrqc.WQ()))
}

func (a *Adapter) destroyXRQ(c *command) {
	if s := a.findSRQ(c, mlx5ifc.OpCreateXRQ); s != nil {
		c.note = fmt.Sprintf(" matched=%d rendezvous=%d split=%d", s.tags.matched, s.tags.fetched, s.tags.split)
		a.srqs.destroy(c)
	}
}

func (a *Adapter) createXRCSRQ(c *command) {
	in := mlx5ifc.CreateXRCSRQIn(c.in)
	x := in.XRCSRQContextEntry()
	s := &srq{
		recvQueue: recvQueue{
			logSize: uint8(x.LogXRCSRQSize().Get()), logStride: uint8(x.LogRQStride().Get() + 4),
			linked: true, hasHeader: true, pd: x.PD().Get(),
		},
		cq: a.cqs.use(c, x.CQN().Get()), userIndex: x.UserIndex().Get(), xrcd: x.XRCD().Get(),
	}
	a.useXRCD(c, s.xrcd)
	c.require(!in.XRCSRQUMEMValid().Get(), "the model has no XRC SRQs over a UMEM")
	a.addSRQ(c, s,
		ringLocation{pages: in.PAS(), logPage: x.LogPageSize().Get(), pageOffset: x.PageOffset().Get()},
		recordLocation{addr: uint64(x.DbRecordAddrH().Get())<<32 | uint64(x.DbRecordAddrL().Get())<<2})
}

// useXRCD depends on an XRC domain, which the kernel makes and processes share.
func (a *Adapter) useXRCD(c *command, num uint32) {
	if domain := a.xrcds.get(num); domain != nil && domain.uid == kernelUID {
		c.uses = append(c.uses, domain)
	} else {
		a.xrcds.use(c, num)
	}
}

// findSRQ returns the shared queue that a command names, or nil.
func (a *Adapter) findSRQ(c *command, createdBy uint32) *srq {
	s := a.srqs.find(c, c.number())
	if c.ok() && s.createdBy != createdBy {
		c.refuse(mlx5ifc.StatusBadResErr, "shared queue %#x is of another kind", s.num)
	}
	if !c.ok() {
		return nil
	}
	return s
}

func (s *srq) report(wq mlx5ifc.WQ) {
	if !s.linked {
		wq.WQType().Set(mlx5ifc.WQTypeCyclic)
	}
	wq.LogWQSz().Set(uint32(s.logSize))
	wq.LogWQStride().Set(uint32(s.logStride))
	wq.PD().Set(s.pd)
	wq.Lwm().Set(uint32(s.limit))
	wq.HWCounter().Set(uint32(s.consumed))
	wq.SWCounter().Set(s.posted.load() & 0xffff)
}

func (a *Adapter) queryRMP(c *command) {
	if s := a.findSRQ(c, mlx5ifc.OpCreateRMP); s != nil {
		rmpc := mlx5ifc.QueryRMPOut(c.out).RMPContext()
		rmpc.State().Set(mlx5ifc.RMPStateRdy)
		s.report(rmpc.WQ())
	}
}

func (a *Adapter) queryXRQ(c *command) {
	if s := a.findSRQ(c, mlx5ifc.OpCreateXRQ); s != nil {
		xrqc := mlx5ifc.QueryXRQOut(c.out).XRQContext()
		xrqc.Topology().Set(mlx5ifc.XRQTopologyTagMatching)
		list := xrqc.TagMatchingTopologyContext()
		list.AppendNextIndex().Set(uint32(s.tags.nextIndex))
		list.HWPhaseCnt().Set(uint32(s.tags.unexpected))
		list.SWPhaseCnt().Set(uint32(s.tags.seen))
		s.report(xrqc.WQ())
	}
}

func (a *Adapter) queryXRCSRQ(c *command) {
	if s := a.findSRQ(c, mlx5ifc.OpCreateXRCSRQ); s != nil {
		x := mlx5ifc.QueryXRCSRQOut(c.out).XRCSRQContextEntry()
		x.LogXRCSRQSize().Set(uint32(s.logSize))
		x.Lwm().Set(uint32(s.limit))
	}
}

func (a *Adapter) armRMP(c *command) {
	if s := a.findSRQ(c, mlx5ifc.OpCreateRMP); s != nil {
		s.limit = uint16(mlx5ifc.ModifyRMPIn(c.in).Ctx().WQ().Lwm().Get())
	}
}

func (a *Adapter) armSRQ(c *command) {
	if s := a.srqs.find(c, c.number()); c.ok() {
		s.limit = uint16(mlx5ifc.ArmRQIn(c.in).Lwm().Get())
	}
}

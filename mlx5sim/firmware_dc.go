package mlx5sim

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

func (a *Adapter) dcCaps(c mlx5ifc.CmdHCACap) {
	if a.cfg.NoDC {
		return
	}
	c.DCT().Set(true)
	if a.cfg.Bonded {
		c.LAGDCT().Set(1)
	}
	c.DpOrderingOooRwDC().Set(c.DpOrderingOooRwRC().Get())
	setAll(logMaxReadDepth, c.LogMaxRaReqDC(), c.LogMaxRaResDC())
	c.MaxWQESzSQDC().Set(maxSendEntry)
	c.RndvOffloadDC().Set(!a.cfg.NoTagMatching)
}

// createDCT makes a target, which takes a QP number and is ready at once.
func (a *Adapter) createDCT(c *command) {
	const mostRetries = 7
	dctc := mlx5ifc.CreateDCTIn(c.in).DCTContextEntry()
	q := &qp{
		adapter: a, kind: mlx5ifc.QPTypeDCT, pd: dctc.PD().Get(), userIndex: dctc.UserIndex().Get(), polled: !a.host.trapsDoorbells(),
		srq: a.srqs.use(c, dctc.SRQNXRQN().Get()), recvCQ: a.cqs.use(c, dctc.CQN().Get()),
		offloadsRendezvous: dctc.OffloadType().Get() == mlx5ifc.QPCOffloadTypeRndv,
		dc:                 dcTarget{key: dctc.DCAccessKey().Get(), sourceIndex: uint8(dctc.MyAddrIndex().Get())},
	}
	number := int(dctc.Port().Get())
	if a.cfg.Bonded && number <= bondedLinks { // where the field names a link, or 0 for any
		number = 1
	}
	q.attributes = attributes{
		port: a.portNumbered(number), forcesOrder: dctc.DpOrderingForce().Get(),
		mtu: ibpath.MTU(dctc.MTU().Get()), counterSet: dctc.CounterSetID().Get(), atomicMode: dctc.AtomicMode().Get(),
		rnrTimer: ibpath.RNRTimer(dctc.MinRNRNak().Get()), responseDepth: 1 << logMaxReadDepth,
		retries: mostRetries, rnrRetries: endlessRNRRetry,
	}
	for what, bit := range remoteAccessOf(dctc) {
		if bit.Get() {
			q.access |= what
		}
	}
	a.pds.use(c, q.pd)
	if q.counterSet != 0 {
		a.counters.find(c, q.counterSet)
	}
	c.require(!a.cfg.NoDC, "the adapter has no DC")
	c.require(q.mtu.Valid() && q.mtu <= a.mtu, "MTU code %d on a port of %v", q.mtu, a.mtu)
	c.require(q.atomicMode <= mlx5ifc.AtomicMode8B, "atomic mode %d is for more than 8 bytes", q.atomicMode)
	c.require(q.port != nil, "no port %d", number)
	c.require(!q.forcesOrder || a.canForceOrder(), "the firmware cannot force order")
	c.require(dctc.PkeyIndex().Get() == 0, "no partition %d", dctc.PkeyIndex().Get())
	c.require(!c.ok() || !a.cfg.RoCE || q.port.source(&destination{sourceIndex: q.dc.sourceIndex}) != nil, "GID %d is not in use", q.dc.sourceIndex)
	q.messageScatter = c.scatterLimit(dctc.CSRes().Get(), mlx5ifc.ScatterResScatData32CQE, q.receiver(q.srq).cq)
	c.require(q.messageScatter != cqeSize/2, "32 bytes in a DCT's CQE would overwrite the sender's address")
	if a.qps.add(c, q) {
		q.setState(mlx5ifc.QPStateRTS) // since it sends too, for a rendezvous
		a.fabric.watch(q)
		c.agreeECE(q, dctc.ECE().Get())
	}
}

func remoteAccessOf(dctc mlx5ifc.Dctc) map[access]mlx5ifc.Flag {
	return map[access]mlx5ifc.Flag{remoteRead: dctc.RRE(), remoteWrite: dctc.RWE(), remoteAtomic: dctc.RAE()}
}

// findQP returns the queue pair or, if target is set, the DCT that a command
// names. It returns nil if the command has failed.
func (a *Adapter) findQP(c *command, target bool) *qp {
	q := a.qps.find(c, c.number())
	if c.ok() && q.isTarget() != target {
		c.refuse(mlx5ifc.StatusBadResErr, "%#x is the number of a QP of another kind", q.num)
	}
	if !c.ok() {
		return nil
	}
	return q
}

func (a *Adapter) queryDCT(c *command) {
	q := a.findQP(c, true)
	if q == nil {
		return
	}
	dctc := mlx5ifc.QueryDCTOut(c.out).DCTContextEntry()
	if !q.isReceiving() {
		dctc.State().Set(mlx5ifc.DCTStateDrained)
	}
	for what, bit := range remoteAccessOf(dctc) {
		bit.Set(q.access&what != 0)
	}
	dctc.PD().Set(q.pd)
	dctc.ECE().Set(q.ece)
	dctc.MTU().Set(uint32(q.mtu))
	dctc.Port().Set(uint32(q.port.number))
	dctc.MinRNRNak().Set(uint32(q.rnrTimer))
	dctc.MyAddrIndex().Set(uint32(q.dc.sourceIndex))
	dctc.DCAccessKey().Set(q.dc.key)
	dctc.DCAccessKeyViolationCount().Set(q.dc.keyViolations)
}

// drainDCT ends a target's service. The event says that it will write nothing
// more, to memory or to its CQ.
func (a *Adapter) drainDCT(c *command) {
	if q := a.findQP(c, true); q != nil {
		q.cancelRendezvous()
		q.reset()
		q.raise(eventDCTDrained)
	}
}

func (a *Adapter) destroyDCT(c *command) {
	if q := a.findQP(c, true); q != nil && q.isReceiving() {
		c.refuse(mlx5ifc.StatusBadResStateErr, "DCT %#x has not been drained", q.num)
	}
	a.qps.destroy(c)
}

func (a *Adapter) destroyQP(c *command) {
	a.findQP(c, false)
	a.qps.destroy(c)
}

// setXRQDCParams lets the DCTs of a tag-matching queue fetch rendezvous data.
func (a *Adapter) setXRQDCParams(c *command) {
	in := mlx5ifc.SetXRQDCParamsEntryIn(c.in)
	mtu := ibpath.MTU(in.MTU().Get())
	c.require(!a.cfg.NoDC, "the adapter has no DC")
	c.require(mtu.Valid() && mtu <= a.mtu, "MTU code %d on a port of %v", mtu, a.mtu)
	if s := a.findSRQ(c, mlx5ifc.OpCreateXRQ); s != nil {
		s.tags.fetchesOverDC, s.tags.dcTimeout = true, ibpath.AckTimeout(in.AckTimeout().Get())
	}
}

package mlx5sim

import (
	"math/bits"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/ibpath"
)

func (a *Adapter) createQP(c *command) {
	in := mlx5ifc.CreateQPIn(c.in)
	qpc := in.QPC()
	q := &qp{
		adapter: a, kind: qpc.ST().Get(), pd: qpc.PD().Get(), uar: qpc.UARPage().Get(), xrcd: qpc.XRCD().Get(),
		userIndex: qpc.UserIndex().Get(), offloadsRendezvous: qpc.OffloadType().Get() == mlx5ifc.QPCOffloadTypeRndv,
		polled: !a.host.trapsDoorbells(),
	}
	privileged := q.kind == mlx5ifc.QPTypeQP0 || q.kind == mlx5ifc.QPTypeQP1 || q.kind == mlx5ifc.QPTypeRegUMR
	c.require(q.isConnected() || q.kind == mlx5ifc.QPTypeUD || privileged && c.fromKernel(), "transport %d is not available", q.kind)
	c.require(!q.isInitiator() || !a.cfg.NoDC && qpc.LogNumDCIStreamChannels().Get() == 0, "the adapter has no DC, or no DCI streams")
	c.require(!qpc.WQSignature().Get(), "the model has no entry signatures")
	if q.kind != mlx5ifc.QPTypeRegUMR { // which learns its PD later
		a.pds.use(c, q.pd)
	}
	if q.kind == mlx5ifc.QPTypeXRC {
		a.useXRCD(c, q.xrcd)
	}
	q.attachQueues(c, in)
	q.responseScatter = c.scatterLimit(qpc.CSReq().Get(), mlx5ifc.ScatterReqScatData32CQE, q.sendCQ)
	q.messageScatter = c.scatterLimit(qpc.CSRes().Get(), mlx5ifc.ScatterResScatData32CQE, q.receiver(q.srq).cq)
	c.require(!q.offloadsRendezvous || qpc.NoSQ().Get(), "a QP that offloads rendezvous has no send queue")
	if !a.qps.add(c, q) {
		return
	}
	q.reset()
	a.fabric.watch(q)
	c.offerECE(in.ECE().Get())
	if q.kind == mlx5ifc.QPTypeQP1 {
		a.gsi = q
	}
	if q.sq.ring.size > 0 {
		presetRecord(q.sq.posted, uint32(a.cfg.WQCounter))
	}
	if q.rq != nil {
		presetRecord(q.rq.posted, uint32(a.cfg.WQCounter))
	}
}

// attachQueues finds a new queue pair's CQs and rings. Its own receive queue
// comes first in the one buffer, and the send queue right after.
func (q *qp) attachQueues(c *command, in mlx5ifc.CreateQPIn) {
	a, qpc := q.adapter, in.QPC()
	var rqSize, sqSize uint64
	switch kind := qpc.RQType().Get(); kind {
	case mlx5ifc.RQTypeNonZeroRQ:
		q.rq = &recvQueue{logSize: uint8(qpc.LogRQSize().Get()), logStride: uint8(qpc.LogRQStride().Get() + 4), pd: q.pd}
		c.require(1<<q.rq.logStride <= maxRecvEntry, "receive entries of 2^%d bytes", q.rq.logStride)
		rqSize = 1 << (q.rq.logSize + q.rq.logStride)
	case mlx5ifc.RQTypeSRQRQ:
		// XRC's requests name their own. A DCI receives nothing, and Linux gives it a dummy.
		if q.kind != mlx5ifc.QPTypeXRC && !q.isInitiator() {
			q.srq = a.srqs.use(c, qpc.SRQNRMPNXRQN().Get())
			c.require(!c.ok() || q.srq.tags == nil || q.kind == mlx5ifc.QPTypeRC, "tag matching needs RC")
		}
	default:
		c.require(kind == mlx5ifc.RQTypeZeroLenRQ, "the model has no receive queue type %d", kind)
	}
	if q.rq != nil || q.srq != nil {
		q.recvCQ = a.cqs.use(c, qpc.CQNRcv().Get())
	}
	if !qpc.NoSQ().Get() {
		q.sq.logSize = uint8(qpc.LogSQSize().Get())
		sqSize = blockSize << q.sq.logSize
		q.sendCQ = a.cqs.use(c, qpc.CQNSnd().Get())
		c.useUAR(q.uar, in.WQUMEMValid().Get())
		c.require(rqSize%blockSize == 0, "a receive queue of %d bytes misaligns the send queue", rqSize)
	}
	if rqSize+sqSize == 0 {
		return
	}
	both := c.ring(ringLocation{
		in.WQUMEMValid().Get(), in.WQUMEMID().Get(), in.WQUMEMOffset().Get(),
		in.PAS(), qpc.LogPageSize().Get(), qpc.PageOffset().Get(),
	}, rqSize+sqSize)
	received, sent := c.record(recordLocation{qpc.DBRUMEMValid().Get(), qpc.DBRUMEMID().Get(), qpc.DBRAddr().Get()})
	q.sq.ring, q.sq.posted = both.slice(rqSize, sqSize), sent
	if q.rq != nil {
		q.rq.ring, q.rq.posted = both.slice(0, rqSize), received
	}
}

// scatterLimit decodes how many bytes may go in a CQE. The code for 64 is twice
// that for 32.
func (c *command) scatterLimit(code, upTo32 uint32, to *cq) int {
	c.require(code == 0 || code == upTo32 || code == 2*upTo32, "no scatter mode %#x", code)
	limit := 32 * int(code/upTo32)
	c.require(to == nil || limit <= int(to.entrySize)/2, "scattering 64 bytes needs CQEs of 128")
	return limit
}

var changeState = handler{run: (*Adapter).modifyQP, in: mlx5ifc.Init2RTRQPInSize}

const (
	optAccess    = mlx5ifc.QPOptRRE | mlx5ifc.QPOptRAE | mlx5ifc.QPOptRWE
	optPartition = mlx5ifc.QPOptPkeyIndex | mlx5ifc.QPOptPriPort
	optMigration = mlx5ifc.QPOptAltAddrPath | mlx5ifc.QPOptPMState
	optAlways    = optAccess | mlx5ifc.QPOptQKey
)

// transition is a change of state, with the optional parameters that it takes
// and those that it sets unasked.
type transition struct{ from, to, optional, implied uint32 }

var transitions = map[uint32]transition{
	mlx5ifc.OpRST2InitQP:  {mlx5ifc.QPStateRST, mlx5ifc.QPStateInit, mlx5ifc.QPOptLAGTXAff, optAlways | optPartition},
	mlx5ifc.OpInit2InitQP: {mlx5ifc.QPStateInit, mlx5ifc.QPStateInit, optAlways | optPartition | mlx5ifc.QPOptLAGTXAff, 0},
	mlx5ifc.OpInit2RTRQP: {
		mlx5ifc.QPStateInit, mlx5ifc.QPStateRTR,
		optAlways | mlx5ifc.QPOptPkeyIndex | mlx5ifc.QPOptAltAddrPath | mlx5ifc.QPOptLAGTXAff, mlx5ifc.QPOptRNRTimeout,
	},
	mlx5ifc.OpRTR2RTSQP:   {mlx5ifc.QPStateRTR, mlx5ifc.QPStateRTS, optAlways | optMigration | mlx5ifc.QPOptRNRTimeout, 0},
	mlx5ifc.OpRTS2RTSQP:   {mlx5ifc.QPStateRTS, mlx5ifc.QPStateRTS, optAlways | optMigration | mlx5ifc.QPOptRNRTimeout, 0},
	mlx5ifc.OpSqerr2RTSQP: {mlx5ifc.QPStateSqer, mlx5ifc.QPStateRTS, optAlways | mlx5ifc.QPOptRNRTimeout, 0},
}

func (a *Adapter) modifyQP(c *command) {
	q, t, in := a.findQP(c, false), transitions[c.op], mlx5ifc.Init2RTRQPIn(c.in)
	if c.ok() && q.state != t.from {
		c.refuse(mlx5ifc.StatusBadQPStateErr, "QP %#x is in state %d, not %d", q.num, q.state, t.from)
	}
	if !c.ok() {
		return
	}
	options, next := in.OptParamMask().Get(), q.attributes
	c.require(options&^(t.optional|t.implied) == 0, "this change of state does not take the options %#x", options)
	if link := in.QPC().LAGTXPortAffinity().Get(); a.cfg.Bonded && options&mlx5ifc.QPOptLAGTXAff != 0 && link != 0 {
		c.require(link <= bondedLinks, "the bond has no link %d", link)
		a.stats.BondedQPs[(link-1)%bondedLinks]++
	}
	switch c.op {
	case mlx5ifc.OpRST2InitQP:
		next.migration, next.counterSet = mlx5ifc.MigrationMigrated, in.QPC().CounterSetID().Get()
		if next.counterSet != 0 {
			a.counters.find(c, next.counterSet)
		}
	case mlx5ifc.OpInit2RTRQP:
		q.prepareToReceive(c, &next, in.QPC())
	case mlx5ifc.OpRTR2RTSQP:
		q.prepareToSend(c, &next, in.QPC())
	}
	migrates := q.takeOptions(c, &next, in.QPC(), options|t.implied)
	if !c.ok() {
		return
	}
	q.attributes = next
	q.setState(t.to)
	c.agreeECE(q, mlx5ifc.CreateQPIn(c.in).ECE().Get())
	if migrates {
		q.migrate()
	}
	if peer := q.connectedPeer(); peer != nil {
		q.armIfAgreed(peer)
	}
}

func (q *qp) prepareToReceive(c *command, next *attributes, qpc mlx5ifc.QPC) {
	next.mtu, next.maxMessage = ibpath.MTU(qpc.MTU().Get()), 1<<qpc.LogMsgMax().Get()
	if !q.isConnected() {
		return
	}
	c.require(next.mtu.Valid() && next.mtu <= q.adapter.mtu, "MTU code %d on a port of %v", next.mtu, q.adapter.mtu)
	c.require(next.maxMessage > 1 && next.maxMessage <= maxMessage, "messages of 2^%d bytes", qpc.LogMsgMax().Get())
	next.forcesOrder = qpc.DpOrderingForce().Get()
	c.require(!next.forcesOrder || q.adapter.canForceOrder(), "the firmware cannot force order")
	if q.isInitiator() { // whose entries say where they go
		return
	}
	next.path = q.loadPath(c, qpc.PrimaryAddressPath())
	next.remoteQPN, next.recvPSN = qpc.RemoteQPN().Get(), qpc.NextRcvPSN().Get()
	next.responseDepth = c.readDepth(qpc.LogRRAMax())
}

func (q *qp) prepareToSend(c *command, next *attributes, qpc mlx5ifc.QPC) {
	next.sendPSN, next.retries, next.rnrRetries = qpc.NextSendPSN().Get(), qpc.RetryCount().Get(), qpc.RNRRetry().Get()
	next.path.timeout = ibpath.AckTimeout(qpc.PrimaryAddressPath().AckTimeout().Get())
	next.requestDepth = c.readDepth(qpc.LogSRAMax())
	// UCX recovers a DCI without clearing its record, which only a polled queue minds.
	if q.sq.ring.size > 0 && uint16(q.sq.posted.load()) != q.sq.fetched && (q.polled || !q.isInitiator()) {
		q.adapter.violate("QP %#x became ready to send with its doorbell record at %#x, not %#x", q.num, q.sq.posted.load(), q.sq.fetched)
	}
}

func (c *command) readDepth(log mlx5ifc.Field) int {
	c.require(log.Get() <= logMaxReadDepth, "2^%d reads at once", log.Get())
	return 1 << log.Get()
}

// takeOptions applies optional parameters, and reports whether they call for a
// move to the alternate path.
func (q *qp) takeOptions(c *command, next *attributes, qpc mlx5ifc.QPC, options uint32) (migrates bool) {
	has := func(option uint32) bool { return options&option != 0 }
	enable := func(option uint32, what access, bit mlx5ifc.Flag) {
		if has(option) {
			next.access &^= what
			if bit.Get() {
				next.access |= what
			}
		}
	}
	enable(mlx5ifc.QPOptRRE, remoteRead, qpc.RRE())
	enable(mlx5ifc.QPOptRWE, remoteWrite, qpc.RWE())
	enable(mlx5ifc.QPOptRAE, remoteAtomic, qpc.RAE())
	if has(mlx5ifc.QPOptRAE) {
		next.atomicMode = qpc.AtomicMode().Get()
		c.require(next.atomicMode <= mlx5ifc.AtomicMode8B, "atomic mode %d is for more than 8 bytes", next.atomicMode)
	}
	primary := qpc.PrimaryAddressPath()
	if has(mlx5ifc.QPOptPriPort) {
		next.port = q.adapter.portNumbered(int(primary.VhcaPortNum().Get()))
		c.require(next.port != nil, "no port %d", primary.VhcaPortNum().Get())
	}
	c.require(!has(mlx5ifc.QPOptPkeyIndex) || primary.PkeyIndex().Get() == 0, "no partition %d", primary.PkeyIndex().Get())
	if has(mlx5ifc.QPOptQKey) {
		next.qkey = qpc.QKey().Get()
	}
	if has(mlx5ifc.QPOptRNRTimeout) {
		next.rnrTimer = ibpath.RNRTimer(qpc.MinRNRNak().Get())
	}
	if has(mlx5ifc.QPOptAltAddrPath) {
		next.alternate = q.loadPath(c, qpc.SecondaryAddressPath())
	}
	if !has(mlx5ifc.QPOptPMState) {
		return false
	}
	want := qpc.PMState().Get()
	c.require(want == mlx5ifc.MigrationMigrated || next.alternate.loaded, "migration needs an alternate path")
	migrates = want == mlx5ifc.MigrationMigrated && next.migration == mlx5ifc.MigrationArmed
	next.migration = want
	return migrates
}

func (q *qp) loadPath(c *command, ads mlx5ifc.ADS) path {
	a := q.adapter
	p := path{loaded: true, timeout: ibpath.AckTimeout(ads.AckTimeout().Get()), context: [mlx5ifc.ADSSize]byte(ads)}
	p.destination = destination{
		lid: uint16(ads.RLID().Get()), sl: uint8(ads.SL().Get()), global: a.cfg.RoCE || ads.GRH().Get(),
		sourceIndex: uint8(ads.SrcAddrIndex().Get()), gid: ibpath.GID(ads.RGIDRip()), mac: macOf(ads.Rmac4732(), ads.Rmac310()),
	}
	c.require(ads.VhcaPortNum().Get() == uint32(q.port.number), "the QP is not on port %d", ads.VhcaPortNum().Get())
	if source := q.port.source(&p.destination); p.global {
		c.require(source != nil, "GID %d is not in use", p.sourceIndex)
		c.require(source == nil || source.kind != ibpath.GIDRoCEv2 || ads.UDPSport().Get() >= minSourcePort,
			"UDP source port %d is below %d", ads.UDPSport().Get(), minSourcePort)
	}
	return p
}

// stopQP is 2ERR_QP and 2RST_QP, which any state takes.
func (a *Adapter) stopQP(c *command) {
	q := a.findQP(c, false)
	switch {
	case !c.ok():
	case c.op == mlx5ifc.Op2ErrQP:
		q.enterError()
		if a.fabric.stepped { // software may wait for the last entry without stepping
			q.flush()
		}
	default:
		q.reset()
	}
}

func (a *Adapter) queryQP(c *command) {
	q := a.findQP(c, false)
	if !c.ok() {
		return
	}
	mlx5ifc.QueryQPOut(c.out).ECE().Set(q.ece)
	qpc := mlx5ifc.QueryQPOut(c.out).QPC()
	q.path.report(qpc.PrimaryAddressPath())
	q.alternate.report(qpc.SecondaryAddressPath())
	qpc.PrimaryAddressPath().VhcaPortNum().Set(uint32(q.port.number))
	qpc.State().Set(q.state)
	qpc.ST().Set(q.kind & 0xff)
	qpc.PD().Set(q.pd)
	qpc.UserIndex().Set(q.userIndex)
	qpc.PMState().Set(q.migration)
	qpc.MTU().Set(uint32(q.mtu))
	qpc.RemoteQPN().Set(q.remoteQPN)
	qpc.QKey().Set(q.qkey)
	qpc.CounterSetID().Set(q.counterSet)
	qpc.NextSendPSN().Set(q.sendPSN)
	qpc.NextRcvPSN().Set(q.recvPSN)
	qpc.RetryCount().Set(q.retries)
	qpc.RNRRetry().Set(q.rnrRetries)
	qpc.MinRNRNak().Set(uint32(q.rnrTimer))
	qpc.LogSRAMax().Set(uint32(bits.Len(uint(q.requestDepth >> 1))))
	qpc.LogRRAMax().Set(uint32(bits.Len(uint(q.responseDepth >> 1))))
	qpc.RRE().Set(q.access&remoteRead != 0)
	qpc.RWE().Set(q.access&remoteWrite != 0)
	qpc.RAE().Set(q.access&remoteAtomic != 0)
	qpc.AtomicMode().Set(q.atomicMode)
	q.reportCounters(qpc)
}

func (q *qp) reportCounters(qpc mlx5ifc.QPC) {
	executed := q.sq.fetched
	if q.sq.retired < q.sq.entries.len() {
		executed = q.sq.entries.at(q.sq.retired).index
	}
	qpc.HWSQWQEBBCounter().Set(uint32(executed))
	qpc.SWSQWQEBBCounter().Set(uint32(q.sq.fetched))
	if q.rq != nil {
		qpc.HWRQCounter().Set(uint32(q.rq.consumed))
		qpc.SWRQCounter().Set(q.rq.posted.load() & 0xffff)
	}
}

func (p *path) report(ads mlx5ifc.ADS) {
	copy(ads, p.context[:])
	ads.AckTimeout().Set(uint32(p.timeout))
}

package mlx5sim

import "github.com/gouct/gouct/internal/mlx5/mlx5ifc"

// Linux takes RoCE addresses from a network interface, so its Ethernet driver
// must load. The model accepts that driver's objects, completes its frames, and
// delivers none.

const (
	ethernetMTU   = 1500
	frameOverhead = 256 // more than any frame's headers
)

var numberOnly = handler{run: func(a *Adapter, c *command) {
	a.ethernetObjects++
	mlx5ifc.MboxOut(c.out).Number().Set(a.ethernetObjects & (1<<24 - 1))
}}

var ethernetHandlers = map[uint32]handler{
	mlx5ifc.OpAllocTransportDomain: numberOnly, mlx5ifc.OpDeallocTransportDomain: accept,
	mlx5ifc.OpCreateTis: numberOnly, mlx5ifc.OpDestroyTis: accept,
	mlx5ifc.OpCreateTir: numberOnly, mlx5ifc.OpModifyTir: accept, mlx5ifc.OpDestroyTir: accept,
	mlx5ifc.OpCreateRQ: numberOnly, mlx5ifc.OpModifyRQ: accept, mlx5ifc.OpDestroyRQ: accept,
	mlx5ifc.OpCreateRqt: numberOnly, mlx5ifc.OpModifyRqt: accept, mlx5ifc.OpDestroyRqt: accept,
	mlx5ifc.OpCreateFlowTable: numberOnly, mlx5ifc.OpModifyFlowTable: accept, mlx5ifc.OpDestroyFlowTable: accept,
	mlx5ifc.OpCreateFlowGroup: numberOnly, mlx5ifc.OpDestroyFlowGroup: accept, mlx5ifc.OpSetFlowTableRoot: accept,
	mlx5ifc.OpSetFlowTableEntry: accept, mlx5ifc.OpDeleteFlowTableEntry: accept,
	mlx5ifc.OpSetL2TableEntry: accept, mlx5ifc.OpDeleteL2TableEntry: accept,
}

// carriesFrames reports whether a command is for Linux's network driver alone.
// No capability says so, and a program would otherwise wait for frames in vain.
func carriesFrames(op uint32) bool {
	_, ethernet := ethernetHandlers[op]
	return op == mlx5ifc.OpCreateSQ || ethernet && op != mlx5ifc.OpAllocTransportDomain && op != mlx5ifc.OpDeallocTransportDomain
}

func ethernetCaps(c mlx5ifc.PerProtocolNetworkingOffloadCaps) {
	const inlineNotRequired = 2
	setFlags(true, c.CsumCap(), c.VlanCap(), c.SelfLbEnModifiable())
	c.MaxLsoCap().Set(18)
	c.RssIndTblCap().Set(8)
	c.WQEInlineMode().Set(inlineNotRequired)
}

func flowTableCaps(caps mlx5ifc.FlowTableNICCap) {
	c := caps.FlowTablePropertiesNICReceive()
	setFlags(true, c.FtSupport(), c.FlowModifyEn(), c.ModifyRoot(), c.IdentifiedMissTableMode(), c.FlowTableModify())
	setAll(16, c.LogMaxFtSize(), c.LogMaxFtNum(), c.LogMaxDestination(), c.LogMaxFlow())
	c.MaxFtLevel().Set(255)
}

// createSQ makes a send queue for frames. Linux also makes one on InfiniBand, to
// test write combining.
func (a *Adapter) createSQ(c *command) {
	context := mlx5ifc.CreateSQIn(c.in).Ctx()
	wq := context.WQ()
	q := &qp{adapter: a, kind: qpTypeEthernet, uar: wq.UARPage().Get(), sendCQ: a.cqs.use(c, context.CQN().Get())}
	q.sq.logSize = uint8(wq.LogWQSz().Get())
	c.require(q.sq.logSize <= logMaxQueueSize, "a send queue of 2^%d blocks", q.sq.logSize)
	q.sq.ring = c.ring(ringOf(wq), blockSize<<q.sq.logSize)
	_, q.sq.posted = c.record(recordOf(wq))
	if a.qps.add(c, q) {
		a.fabric.watch(q)
	}
}

func (a *Adapter) modifySQ(c *command) {
	const ready = 1
	q := a.qps.find(c, c.number())
	switch {
	case !c.ok():
	case mlx5ifc.ModifySQIn(c.in).Ctx().State().Get() == ready:
		q.setState(mlx5ifc.QPStateRTS)
	default:
		q.reset()
	}
}

package mlx5sim

import (
	"fmt"
	"hash/crc32"
	"syscall"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// command is one firmware command being carried out. Its first refusal sticks,
// so a handler makes its checks in a row and looks at ok before it acts.
type command struct {
	adapter *Adapter
	in, out []byte
	op      uint32
	uid     uint16
	uses    []*object
	made    *object
	refusal *refusal
	note    string // for the log
}

// refusal is why a call failed.
type refusal struct {
	call, reason string
	errno        syscall.Errno // if the kernel rather than the firmware refused
	status       uint8
	syndrome     uint32
}

// errRemoteIO is Linux's EREMOTEIO, with which it reports a firmware's refusal.
const errRemoteIO = syscall.Errno(121)

func (r *refusal) Error() string {
	return fmt.Sprintf("mlx5sim: %s: %s: %v", r.call, r.reason, r.Unwrap())
}

func (r *refusal) Unwrap() error {
	if r.errno != 0 {
		return r.errno
	}
	return errRemoteIO
}

func (c *command) ok() bool       { return c.refusal == nil }
func (c *command) number() uint32 { return mlx5ifc.MboxIn(c.in).Number().Get() }
func (c *command) opMod() uint32  { return mlx5ifc.MboxIn(c.in).OpMod().Get() }

// fromKernel reports whether the command is the kernel's own, not a context's.
func (c *command) fromKernel() bool { return c.uid == kernelUID || c.uid == sharedUID }

// refuse fails the command. As on a card, the syndrome names the check.
func (c *command) refuse(status uint8, format string, args ...any) {
	if c.ok() {
		c.refusal = &refusal{
			call: commandName(c.op), reason: fmt.Sprintf(format, args...),
			status: status, syndrome: crc32.ChecksumIEEE([]byte(format)) >> 8,
		}
	}
}

// require refuses a bad parameter.
func (c *command) require(valid bool, format string, args ...any) {
	if !valid {
		c.refuse(mlx5ifc.StatusBadParamErr, format, args...)
	}
}

func commandName(op uint32) string {
	if name, ok := mlx5ifc.OpNames[op]; ok {
		return name
	}
	return fmt.Sprintf("command %#x", op)
}

// handler carries out one opcode, given at least so many bytes in and out.
type handler struct {
	run     func(*Adapter, *command)
	in, out int
}

const headerSize = 16

// accept is for a command that changes nothing that the model has.
var accept = handler{run: func(*Adapter, *command) {}}

var handlers = map[uint32]handler{
	mlx5ifc.OpEnableHCA: accept, mlx5ifc.OpDisableHCA: accept, mlx5ifc.OpInitHCA: accept, mlx5ifc.OpTeardownHCA: accept,
	mlx5ifc.OpSetISSI: accept, mlx5ifc.OpQueryPages: accept, mlx5ifc.OpSetHCACap: accept, mlx5ifc.OpNop: accept,

	mlx5ifc.OpQueryQCounter:     {(*Adapter).queryCounterSet, mlx5ifc.QueryQCounterInSize, mlx5ifc.QueryQCounterOutSize},
	mlx5ifc.OpQueryVportCounter: {(*Adapter).queryPortCounters, mlx5ifc.QueryVportCounterInSize, mlx5ifc.QueryVportCounterOutSize},

	mlx5ifc.OpQueryISSI:    {run: (*Adapter).queryISSI, out: mlx5ifc.QueryISSIOutSize},
	mlx5ifc.OpQueryAdapter: {run: (*Adapter).queryAdapter, out: mlx5ifc.QueryAdapterOutSize},
	mlx5ifc.OpQueryHCACap:  {run: (*Adapter).queryCaps},

	mlx5ifc.OpAccessReg:             {run: (*Adapter).accessRegister},
	mlx5ifc.OpMadIfc:                {(*Adapter).echoMAD, mlx5ifc.MadIfcInSize, mlx5ifc.MadIfcOutSize},
	mlx5ifc.OpQueryHCAVportContext:  {run: (*Adapter).queryIBPort, out: mlx5ifc.QueryHCAVportContextOutSize},
	mlx5ifc.OpQueryHCAVportGID:      {run: (*Adapter).queryGID, out: mlx5ifc.QueryHCAVportGIDOutSize + 16},
	mlx5ifc.OpQueryHCAVportPkey:     {run: (*Adapter).queryPkey, out: mlx5ifc.QueryHCAVportPkeyOutSize},
	mlx5ifc.OpQueryNICVportContext:  {run: (*Adapter).queryEthernetPort, out: mlx5ifc.QueryNICVportContextOutSize},
	mlx5ifc.OpQueryLAG:              {run: (*Adapter).queryBond},
	mlx5ifc.OpQueryVportState:       {run: (*Adapter).queryPortState},
	mlx5ifc.OpSetRoceAddress:        {run: (*Adapter).setRoCEAddress, in: mlx5ifc.SetRoceAddressInSize},
	mlx5ifc.OpModifyNICVportContext: {run: (*Adapter).modifyEthernetPort, in: mlx5ifc.ModifyNICVportContextInSize},
	mlx5ifc.OpModifyHCAVportContext: accept,

	mlx5ifc.OpCreateUctx:    {run: (*Adapter).createContext},
	mlx5ifc.OpAllocPD:       {run: func(a *Adapter, c *command) { a.pds.add(c, &object{}) }},
	mlx5ifc.OpAllocXRCD:     {run: func(a *Adapter, c *command) { a.xrcds.add(c, &object{}) }},
	mlx5ifc.OpAllocQCounter: {run: func(a *Adapter, c *command) { a.counters.add(c, &counterSet{}) }},
	mlx5ifc.OpAllocUAR:      {run: func(a *Adapter, c *command) { a.uars.add(c, &object{}) }},
	mlx5ifc.OpCreateUMEM:    {run: (*Adapter).createUMEM, in: mlx5ifc.CreateUMEMInSize},
	mlx5ifc.OpCreateMkey:    {run: (*Adapter).createKey, in: mlx5ifc.CreateMkeyInSize},
	mlx5ifc.OpAllocMemic:    {run: (*Adapter).allocMemic, in: mlx5ifc.AllocMemicInSize},
	mlx5ifc.OpCreateEQ:      {run: (*Adapter).createEQ, in: mlx5ifc.CreateEQInSize},

	mlx5ifc.OpCreateCQ:     {run: (*Adapter).createCQ, in: mlx5ifc.CreateCQInSize},
	mlx5ifc.OpQueryCQ:      {run: (*Adapter).queryCQ, out: mlx5ifc.QueryCQOutSize},
	mlx5ifc.OpModifyCQ:     {run: (*Adapter).modifyCQ},
	mlx5ifc.OpCreateRMP:    {run: (*Adapter).createRMP, in: mlx5ifc.CreateRMPInSize},
	mlx5ifc.OpQueryRMP:     {run: (*Adapter).queryRMP, out: mlx5ifc.QueryRMPOutSize},
	mlx5ifc.OpModifyRMP:    {run: (*Adapter).armRMP, in: mlx5ifc.ModifyRMPInSize},
	mlx5ifc.OpCreateXRQ:    {run: (*Adapter).createXRQ, in: mlx5ifc.CreateXRQInSize},
	mlx5ifc.OpQueryXRQ:     {run: (*Adapter).queryXRQ, out: mlx5ifc.QueryXRQOutSize},
	mlx5ifc.OpCreateXRCSRQ: {run: (*Adapter).createXRCSRQ, in: mlx5ifc.CreateXRCSRQInSize},
	mlx5ifc.OpQueryXRCSRQ:  {run: (*Adapter).queryXRCSRQ, out: mlx5ifc.QueryXRCSRQOutSize},
	mlx5ifc.OpArmRQ:        {run: (*Adapter).armSRQ},
	mlx5ifc.OpArmXRCSRQ:    {run: (*Adapter).armSRQ},

	mlx5ifc.OpCreateQP:    {run: (*Adapter).createQP, in: mlx5ifc.CreateQPInSize},
	mlx5ifc.OpQueryQP:     {run: (*Adapter).queryQP, out: mlx5ifc.QueryQPOutSize},
	mlx5ifc.OpRST2InitQP:  changeState,
	mlx5ifc.OpInit2InitQP: changeState,
	mlx5ifc.OpInit2RTRQP:  changeState,
	mlx5ifc.OpRTR2RTSQP:   changeState,
	mlx5ifc.OpRTS2RTSQP:   changeState,
	mlx5ifc.OpSqerr2RTSQP: changeState,
	mlx5ifc.Op2ErrQP:      {run: (*Adapter).stopQP},
	mlx5ifc.Op2RSTQP:      {run: (*Adapter).stopQP},
	mlx5ifc.OpCreateSQ:    {run: (*Adapter).createSQ, in: mlx5ifc.CreateSQInSize},
	mlx5ifc.OpModifySQ:    {run: (*Adapter).modifySQ, in: mlx5ifc.ModifySQInSize},

	mlx5ifc.OpCreateDCT:           {run: (*Adapter).createDCT, in: mlx5ifc.CreateDCTInSize},
	mlx5ifc.OpQueryDCT:            {run: (*Adapter).queryDCT, out: mlx5ifc.QueryDCTOutSize},
	mlx5ifc.OpSetXRQDCParamsEntry: {run: (*Adapter).setXRQDCParams, in: mlx5ifc.SetXRQDCParamsEntryInSize},

	mlx5ifc.OpAttachToMcg:          {run: (*Adapter).attachToGroup, in: mlx5ifc.AttachToMcgInSize},
	mlx5ifc.OpPageFaultResume:      {run: (*Adapter).resumeCommand},
	mlx5ifc.OpQuerySpecialContexts: {run: (*Adapter).querySpecialKeys, out: mlx5ifc.QuerySpecialContextsOutSize},
}

// destroyers are the commands that free something, or must come before that.
var destroyers = map[uint32]func(*Adapter, *command){
	mlx5ifc.OpDestroyUctx:     func(a *Adapter, c *command) { a.contexts.destroy(c) },
	mlx5ifc.OpDeallocPD:       func(a *Adapter, c *command) { a.pds.destroy(c) },
	mlx5ifc.OpDeallocXRCD:     func(a *Adapter, c *command) { a.xrcds.destroy(c) },
	mlx5ifc.OpDeallocQCounter: func(a *Adapter, c *command) { a.counters.destroy(c) },
	mlx5ifc.OpDeallocUAR:      func(a *Adapter, c *command) { a.uars.destroy(c) },
	mlx5ifc.OpDestroyUMEM:     func(a *Adapter, c *command) { a.umems.destroy(c) },
	mlx5ifc.OpDestroyMkey:     func(a *Adapter, c *command) { a.mkeys.destroy(c) },
	mlx5ifc.OpDestroyEQ:       func(a *Adapter, c *command) { a.eqs.destroy(c) },
	mlx5ifc.OpDestroyCQ:       func(a *Adapter, c *command) { a.cqs.destroy(c) },
	mlx5ifc.OpDestroyRMP:      func(a *Adapter, c *command) { a.srqs.destroy(c) },
	mlx5ifc.OpDestroyXRQ:      (*Adapter).destroyXRQ,
	mlx5ifc.OpDestroyXRCSRQ:   func(a *Adapter, c *command) { a.srqs.destroy(c) },
	mlx5ifc.OpDestroyQP:       (*Adapter).destroyQP,
	mlx5ifc.OpDetachFromMcg:   (*Adapter).detachFromGroup,
	mlx5ifc.OpDrainDCT:        (*Adapter).drainDCT,
	mlx5ifc.OpDestroyDCT:      (*Adapter).destroyDCT,
	mlx5ifc.OpDestroySQ:       func(a *Adapter, c *command) { a.qps.destroy(c) },
	mlx5ifc.OpDeallocMemic:    (*Adapter).freeMemic,
}

// execute carries out a command, with the fabric's lock held. Both buffers hold
// at least a header.
func (a *Adapter) execute(in, out []byte) *command {
	header := mlx5ifc.MboxIn(in)
	c := &command{adapter: a, in: in, out: out, op: header.Opcode().Get(), uid: uint16(header.UID().Get())}
	clear(out)
	a.dispatch(c)
	if r := c.refusal; r != nil {
		clear(out)
		if r.errno == 0 || a.host.trapsDoorbells() { // where the kernel is not ours to play
			mlx5ifc.MboxOut(out).Status().Set(uint32(r.status))
			mlx5ifc.MboxOut(out).Syndrome().Set(r.syndrome)
		}
	}
	if a.cfg.Log != nil {
		a.logf("%s", c)
	}
	return c
}

func (a *Adapter) dispatch(c *command) {
	destroy, destroys := destroyers[c.op]
	c.refusal = a.injectedFailure(commandName(c.op), destroys)
	if !c.ok() {
		return
	}
	if !c.fromKernel() {
		if owner := a.contexts.get(uint32(c.uid)); owner != nil {
			c.uses = append(c.uses, owner)
		} else {
			c.refuse(mlx5ifc.StatusBadParamErr, "no context %d", c.uid)
			return
		}
	}
	h, known := handlers[c.op]
	if !known && a.cfg.RoCE {
		h, known = ethernetHandlers[c.op]
	}
	if !c.fromKernel() && carriesFrames(c.op) {
		c.refuse(mlx5ifc.StatusBadOpErr, "the model has no raw packet queues and no flow steering")
		return
	}
	switch {
	case destroys:
		destroy(a, c)
	case !known:
		c.refuse(mlx5ifc.StatusBadOpErr, "the model does not have this command")
	case len(c.in) < h.in:
		c.refuse(mlx5ifc.StatusBadInpLenErr, "the input has %d bytes of %d", len(c.in), h.in)
	case len(c.out) < h.out:
		c.refuse(mlx5ifc.StatusBadOutpLenErr, "the output has %d bytes of %d", len(c.out), h.out)
	default:
		h.run(a, c)
	}
}

// String is the command's line in the log.
func (c *command) String() string {
	line := fmt.Sprintf("%s uid=%d", commandName(c.op), c.uid)
	if r := c.refusal; r != nil {
		return fmt.Sprintf("%s REFUSED status=%#x syndrome=%#x: %s", line, r.status, r.syndrome, r.reason)
	}
	number := c.number()
	if c.made != nil {
		number = c.made.num
	}
	return fmt.Sprintf("%s number=%#x%s", line, number, c.note)
}

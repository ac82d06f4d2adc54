package ibv

import (
	"errors"
	"fmt"
	"math"

	"github.com/gouct/gouct/internal/rdma/enum"
	"github.com/gouct/gouct/ucs"
)

// SGE is a scatter-gather element: one buffer of a request, in registered memory.
// [MR.SGE] makes one.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// Remote is a place in a peer's memory region.
type Remote struct {
	Addr uint64
	Key  uint32
}

// Dest is where a datagram goes.
type Dest struct {
	AH   *AH
	QPN  uint32
	QKey uint32
}

// GRHLen is the room that a UD receive needs before the payload, for the
// packet's network header. [WC.Len] includes it.
const GRHLen = 40

// Opcode is the operation of a work request or completion.
type Opcode uint8

// The operations. Those with an immediate, and sends, consume a receive at the
// peer.
const (
	OpSend Opcode = iota
	OpSendImm
	OpWrite
	OpWriteImm
	OpRead
	OpFetchAdd
	OpCompareSwap

	// These appear only in completions. A send or write with an immediate
	// completes at the sender as OpSend or OpWrite.

	OpRecv         // a send has arrived
	OpRecvWriteImm // a write with an immediate has arrived
	OpBind         // [MW.Bind] has taken effect
	OpInvalidate   // [MW.Invalidate] has taken effect
)

func (op Opcode) String() string {
	return enum.Name(op, "opcode", "send", "send with immediate", "write", "write with immediate", "read",
		"fetch-and-add", "compare-and-swap", "receive", "received write with immediate", "bind", "invalidate")
}

func (op Opcode) atomic() bool { return op == OpFetchAdd || op == OpCompareSwap }

// SendFlags modify a [SendWR].
type SendFlags uint8

// The flags.
const (
	// Fence holds the request back until earlier reads and atomics are done.
	Fence SendFlags = 1 << iota
	// Signaled asks for a completion. Failures always have one. An unsignaled
	// request keeps its queue entry until a later completion has been polled.
	Signaled
	// Solicited wakes a receiver that is armed for solicited completions only.
	Solicited
	// Ordered is Fence, and also keeps the request behind earlier writes on a fabric
	// with adaptive routing, which may otherwise deliver it first.
	Ordered
)

// SendWR is a request for a send queue. The buffers of SGL belong to the device
// until it completes; the request itself is copied.
type SendWR struct {
	ID    uint64 // returned in the completion; any value but ReservedID
	Op    Opcode
	Flags SendFlags
	Imm   uint32 // in host order

	// SGL lists the local buffers. An atomic takes one of 8 bytes, for the old
	// value in host order.
	SGL []SGE
	// Inline takes the place of SGL in a short send or write. It need not be
	// registered, and is free as soon as it is posted.
	Inline []byte

	Remote  Remote // for writes, reads and atomics
	Operand uint64 // what an atomic adds or swaps in
	Compare uint64

	To     Dest   // for UD
	SRQNum uint32 // for XRC: the peer's [SRQ.Num]
}

// length returns the size of the message.
func (wr *SendWR) length() int { return len(wr.Inline) + sglLength(wr.SGL) }

func sglLength(sgl []SGE) (n int) {
	for i := range sgl {
		n += int(sgl[i].Length)
	}
	return n
}

// RecvWR is a request for a receive queue.
type RecvWR struct {
	ID  uint64 // returned in the completion; any value but ReservedID
	SGL []SGE
}

// WC is a work completion, the result of one request. If the request failed, only ID,
// Status, QPN and VendorErr are valid.
type WC struct {
	ID     uint64
	Status Status
	Op     Opcode
	HasImm bool
	HasGRH bool   // the first GRHLen bytes of a datagram's buffer are valid
	Len    uint32 // bytes received, read or written by the peer
	Imm    uint32 // in host order
	QPN    uint32 // the local queue pair

	// The source of a datagram.
	SrcQPN uint32
	SrcLID uint16
	SL     uint8

	VendorErr uint32
}

// Err returns nil for a success, or else the Status.
func (wc *WC) Err() error {
	if wc.Status == StatusSuccess {
		return nil
	}
	return wc.Status
}

// Status is the outcome of a work request. Any failure moves a connected queue
// pair to the error state, where its other requests end as StatusFlushed.
type Status uint8

// The statuses, with the kernel's values.
const (
	StatusSuccess          Status = 0
	StatusLocalLength      Status = 1
	StatusLocalOperation   Status = 2
	StatusLocalProtection  Status = 4
	StatusFlushed          Status = 5
	StatusWindowBind       Status = 6
	StatusBadResponse      Status = 7
	StatusLocalAccess      Status = 8
	StatusRemoteInvalid    Status = 9
	StatusRemoteAccess     Status = 10
	StatusRemoteOperation  Status = 11
	StatusRetryExceeded    Status = 12
	StatusRNRRetryExceeded Status = 13
	StatusRemoteAbort      Status = 16
	StatusFatal            Status = 19
	StatusResponseTimeout  Status = 20
	StatusGeneral          Status = 21
)

var statuses = map[Status]struct {
	text string
	is   error
}{
	StatusSuccess:          {"success", nil},
	StatusLocalLength:      {"the message does not fit the local buffer", ucs.ErrInvalid},
	StatusLocalOperation:   {"the device refused the request", ucs.ErrDevice},
	StatusLocalProtection:  {"a local buffer is outside its region, or the region lacks LocalWrite", ucs.ErrInvalid},
	StatusFlushed:          {"flushed, since the queue pair is in the error state", ucs.ErrCanceled},
	StatusWindowBind:       {"a memory window could not be bound", ucs.ErrDevice},
	StatusBadResponse:      {"the peer sent an unexpected response", ucs.ErrProtocol},
	StatusLocalAccess:      {"the peer's write broke a local region's limits", ucs.ErrProtocol},
	StatusRemoteInvalid:    {"the peer refused the request: its buffer is too small, or it does not allow the operation", ucs.ErrRemoteAccess},
	StatusRemoteAccess:     {"the peer refused the key, range or permission", ucs.ErrRemoteAccess},
	StatusRemoteOperation:  {"the peer could not carry out the request", ucs.ErrPeerFailed},
	StatusRetryExceeded:    {"the peer does not answer: it has closed or died, or the path is broken", ucs.ErrPeerFailed},
	StatusRNRRetryExceeded: {"the peer has posted no receive", ucs.ErrPeerFailed},
	StatusRemoteAbort:      {"the peer aborted the operation", ucs.ErrPeerFailed},
	StatusFatal:            {"the device failed", ucs.ErrDevice},
	StatusResponseTimeout:  {"the response timed out", ucs.ErrPeerFailed},
	StatusGeneral:          {"the device reported an error", ucs.ErrDevice},
}

func (s Status) Error() string {
	if known, ok := statuses[s]; ok {
		return known.text
	}
	return fmt.Sprintf("completion status %d", uint8(s))
}

// Unwrap returns the error of package ucs that the status is a case of.
func (s Status) Unwrap() error {
	if known, ok := statuses[s]; ok {
		return known.is
	}
	return ucs.ErrDevice
}

const (
	// ReservedID is the ID of the requests that [QP.Drain] posts.
	ReservedID = math.MaxUint64
	// maxMessage is InfiniBand's limit.
	maxMessage = 1 << 31
)

var errReservedID = invalid("the request ID math.MaxUint64 is reserved")

// lastOp is the last of the operations, in their order, that each type of queue
// pair can post.
var lastOp = [...]Opcode{RC: OpCompareSwap, XRCSend: OpCompareSwap, UC: OpWriteImm, UD: OpSendImm}

func (qp *QP) checkSend(wr *SendWR) error {
	switch {
	case wr.ID == ReservedID:
		return errReservedID
	case wr.Op > lastOp[qp.cfg.Type]:
		return invalid("cannot post %v on %v", wr.Op, qp.cfg.Type)
	case wr.Flags&^(Fence|Signaled|Solicited|Ordered) != 0:
		return invalid("unknown send flags %#x", uint8(wr.Flags))
	case len(wr.Inline) > 0 && (len(wr.SGL) > 0 || wr.Op >= OpRead):
		return invalid("Inline goes only with a send or write that has no SGL")
	case len(wr.Inline) > qp.cap.Inline:
		return &ucs.LimitError{What: "inline data", Need: len(wr.Inline), Limit: qp.cap.Inline}
	case wr.Op == OpRead && len(wr.SGL) > qp.obj.ctx.attr.MaxReadSGE:
		return &ucs.LimitError{What: "buffers in a read", Need: len(wr.SGL), Limit: qp.obj.ctx.attr.MaxReadSGE}
	case wr.Op >= OpRead && qp.noReads:
		return invalid("cannot post %v on a connection whose read depth is 0", wr.Op)
	case wr.Op.atomic():
		return qp.checkAtomic(wr)
	case qp.cfg.Type == UD:
		if err := qp.checkDatagram(wr); err != nil {
			return err
		}
	}
	return checkSGL(wr.SGL, qp.cap.SendSGE)
}

func (qp *QP) checkAtomic(wr *SendWR) error {
	switch {
	case !qp.obj.ctx.attr.Atomics:
		return fmt.Errorf("%w: the device has no atomics", errors.ErrUnsupported)
	case len(wr.SGL) != 1 || wr.SGL[0].Length != 8:
		return invalid("%v needs one buffer of 8 bytes", wr.Op)
	case wr.Remote.Addr%8 != 0:
		return invalid("%v needs an address that is a multiple of 8, not %#x", wr.Op, wr.Remote.Addr)
	}
	return nil
}

func (qp *QP) checkDatagram(wr *SendWR) error {
	ah := wr.To.AH
	switch {
	case ah == nil || ah.pd != qp.pd:
		return invalid("a datagram needs an address handle of the queue pair's protection domain")
	case wr.length() > ah.mtu:
		return &ucs.LimitError{What: "datagram size", Need: wr.length(), Limit: ah.mtu}
	case wr.To.QPN > max24:
		return check24(wr.To.QPN, 0)
	}
	return ah.obj.check()
}

func checkSGL(sgl []SGE, maxSGE int) error {
	if len(sgl) > maxSGE {
		return &ucs.LimitError{What: "buffers in a request", Need: len(sgl), Limit: maxSGE}
	}
	if n := sglLength(sgl); n > maxMessage {
		return &ucs.LimitError{What: "message size", Need: n, Limit: maxMessage}
	}
	return nil
}

func checkRecvs(wrs []RecvWR, maxSGE int) error {
	for i := range wrs {
		if wrs[i].ID == ReservedID {
			return errReservedID
		}
		if err := checkSGL(wrs[i].SGL, maxSGE); err != nil {
			return err
		}
	}
	return nil
}

// posted is the result of a post that found room for n of its requests.
func posted(n, of int) (int, error) {
	if n < of {
		return n, ucs.ErrNoResource
	}
	return n, nil
}

package ibv

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/enum"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// QPType is a queue pair's transport.
type QPType uint8

// The transports.
const (
	RC      QPType = iota // reliable and connected: every operation
	UC                    // unreliable and connected: sends and writes
	UD                    // unreliable datagrams of one packet: sends
	XRCSend               // the sending half of an XRC connection: every operation
	XRCRecv               // the receiving half, which has no queues
)

func (t QPType) String() string {
	return enum.Name(t, "queue pair type", "RC", "UC", "UD", "XRC send", "XRC receive")
}

var kernelQPTypes = [...]uint8{RC: 2, UC: 3, UD: 4, XRCSend: 9, XRCRecv: 10}

// QPCap holds the capacities of a queue pair.
type QPCap struct {
	SendWR, RecvWR   int // requests in each queue; 0 means 128
	SendSGE, RecvSGE int // buffers in a request; 0 means 1
	Inline           int // bytes of SendWR.Inline; 0 means 64
}

// QPConfig describes a queue pair.
type QPConfig struct {
	Type QPType
	// Port is from [Context.Port]. nil means the device's first usable port.
	Port *Port
	// SendCQ gets the send queue's completions, and those of the receive queue
	// unless RecvCQ is set.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, takes the place of the receive queue.
	SRQ *SRQ
	// XRCD is the domain of an XRCRecv queue pair, which takes none of the above
	// queues.
	XRCD *XRCD
	Cap  QPCap
	// SignalAll makes every send request [Signaled].
	SignalAll bool
	// Windows makes room in the send queue of an RC or UC pair for the requests of
	// memory windows: see [QP.AllocMW].
	Windows bool
	// Access limits what the peer may do. 0 leaves that to each memory region,
	// and LocalWrite alone allows nothing.
	Access Access
	// QKey is what datagrams to a UD queue pair must carry.
	QKey uint32
}

func (cfg *QPConfig) hasSendQueue() bool { return cfg.Type != XRCRecv }
func (cfg *QPConfig) hasRecvQueue() bool { return cfg.Type <= UD && cfg.SRQ == nil }

// QP is a queue pair: a send queue and a receive queue, which together are RDMA's
// equivalent of a socket.
type QP struct {
	obj    object
	driver qpDriver
	pd     *PD
	cfg    QPConfig
	cap    QPCap
	num    uint32

	// The fields below change under both locks.
	sendMu, recvMu sync.Mutex
	state          QPState // as last set: the device may have failed the pair since
	psn            uint32
	noReads        bool

	tookLastReceive atomic.Bool
}

// CreateQP makes a queue pair that is ready for receives to be posted. A UD pair
// can also send at once; the others need [QP.Connect].
func (pd *PD) CreateQP(cfg QPConfig) (*QP, error) {
	c := pd.obj.ctx
	if err := pd.completeQPConfig(&cfg); err != nil {
		return nil, err
	}
	req, parents := pd.qpRequest(&cfg)
	qp := &QP{pd: pd, cfg: cfg}
	qp.obj.subject.QP, qp.obj.locks = qp, []*sync.Mutex{&qp.sendMu, &qp.recvMu}
	qp.obj.release = func() error {
		defer lockCQs(cfg.SendCQ, cfg.RecvCQ)()
		return qp.driver.release()
	}
	if err := c.create(&qp.obj, kindQP, parents, func() error { return qp.build(&req) }); err != nil {
		return nil, err
	}
	if err := qp.obj.use(qp.start); err != nil {
		return nil, errors.Join(err, qp.Close())
	}
	return qp, nil
}

func (qp *QP) build(req *abi.CreateQP) error {
	req.UserHandle = qp.obj.id
	resp, driver, err := qp.pd.driver.createQP(req, &qp.cfg)
	if errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("%w: the device may not take the capacities %+v together", err, qp.cfg.Cap)
	} else if err != nil {
		return err
	}
	qp.obj.handle, qp.driver, qp.num = resp.QPHandle, driver, resp.QPN
	if qp.cfg.hasSendQueue() {
		qp.cap.SendWR, qp.cap.SendSGE, qp.cap.Inline = int(resp.MaxSendWR), int(resp.MaxSendSGE), int(resp.MaxInlineData)
	}
	if qp.cfg.hasRecvQueue() {
		qp.cap.RecvWR, qp.cap.RecvSGE = int(resp.MaxRecvWR), int(resp.MaxRecvSGE)
	}
	return nil
}

func (pd *PD) completeQPConfig(cfg *QPConfig) (err error) {
	c := pd.obj.ctx
	if err := cmp.Or(pd.obj.check(), pd.checkQPQueues(cfg)); err != nil {
		return err
	}
	if cfg.Type <= UD {
		cfg.RecvCQ = cmp.Or(cfg.RecvCQ, cfg.SendCQ)
	}
	if cfg.Port == nil {
		if cfg.Port, err = c.Port(0, PortOptions{}); err != nil {
			return err
		}
	}
	asked := cfg.Cap
	cfg.Cap = QPCap{}
	if cfg.hasSendQueue() {
		cfg.Cap.SendWR, cfg.Cap.SendSGE, cfg.Cap.Inline = cmp.Or(asked.SendWR, 128), cmp.Or(asked.SendSGE, 1), cmp.Or(asked.Inline, 64)
	}
	if cfg.hasRecvQueue() {
		cfg.Cap.RecvWR, cfg.Cap.RecvSGE = cmp.Or(asked.RecvWR, 128), cmp.Or(asked.RecvSGE, 1)
	}
	_, err = cfg.Access.complete()
	return cmp.Or(err,
		checkRange("send queue entries", cfg.Cap.SendWR, c.attr.MaxWR),
		checkRange("receive queue entries", cfg.Cap.RecvWR, c.attr.MaxWR),
		checkRange("buffers in a send", cfg.Cap.SendSGE, c.attr.MaxSGE),
		checkRange("buffers in a receive", cfg.Cap.RecvSGE, c.attr.MaxSGE),
		checkRange("inline data", cfg.Cap.Inline, MTU4096.Bytes()), // devices do not report their own limit
	)
}

func (pd *PD) checkQPQueues(cfg *QPConfig) error {
	switch {
	case cfg.Type > XRCRecv:
		return invalid("unknown %v", cfg.Type)
	case cfg.Type >= XRCSend && !pd.obj.ctx.attr.XRC:
		return pd.obj.ctx.errNoXRC()
	case cfg.hasSendQueue() != (cfg.SendCQ != nil):
		return invalid("every queue pair but %v needs a SendCQ, and that takes none", XRCRecv)
	case (cfg.Type == XRCRecv) != (cfg.XRCD != nil):
		return invalid("an %v queue pair needs an XRCD, and no other takes one", XRCRecv)
	case cfg.Type >= XRCSend && (cfg.RecvCQ != nil || cfg.SRQ != nil):
		return invalid("an %v queue pair takes no RecvCQ or SRQ", cfg.Type)
	case cfg.SRQ != nil && (cfg.Type == UC || cfg.SRQ.cfg.XRCD != nil):
		return invalid("SRQ takes a queue without an XRCD, and only on RC and UD")
	}
	return nil
}

func (pd *PD) qpRequest(cfg *QPConfig) (req abi.CreateQP, parents []*object) {
	use := func(o *object) uint32 {
		parents = append(parents, o)
		return o.handle
	}
	req = abi.CreateQP{
		PDHandle: use(&pd.obj), QPType: kernelQPTypes[cfg.Type], SQSigAll: uverbs.Flag(cfg.SignalAll),
		MaxSendWR: uint32(cfg.Cap.SendWR), MaxSendSGE: uint32(cfg.Cap.SendSGE), MaxInlineData: uint32(cfg.Cap.Inline),
		MaxRecvWR: uint32(cfg.Cap.RecvWR), MaxRecvSGE: uint32(cfg.Cap.RecvSGE),
	}
	if cfg.XRCD != nil {
		req.PDHandle = use(&cfg.XRCD.obj)
	}
	if cfg.SendCQ != nil {
		req.SendCQHandle = use(&cfg.SendCQ.obj)
	}
	if cfg.RecvCQ != nil {
		req.RecvCQHandle = use(&cfg.RecvCQ.obj)
	}
	if cfg.SRQ != nil {
		req.SRQHandle, req.IsSRQ = use(&cfg.SRQ.obj), 1
	}
	return req, parents
}

// lockCQs locks up to two queues, in a fixed order.
func lockCQs(a, b *CQ) (unlock func()) {
	switch {
	case a == nil:
		return func() {}
	case b == nil || a == b:
		a.mu.Lock()
		return a.mu.Unlock
	case a.obj.id > b.obj.id:
		a, b = b, a
	}
	a.mu.Lock()
	b.mu.Lock()
	return func() { b.mu.Unlock(); a.mu.Unlock() }
}

// Num returns the queue pair's number.
func (qp *QP) Num() uint32 { return qp.num }

// Cap returns the capacities that the device granted: at least those asked for.
func (qp *QP) Cap() QPCap { return qp.cap }

// Address returns what the peer needs to reach the queue pair. It changes with
// [QP.Reset].
func (qp *QP) Address() QPAddress {
	qp.sendMu.Lock()
	defer qp.sendMu.Unlock()
	return QPAddress{Port: qp.cfg.Port.Address, QPN: qp.num, PSN: qp.psn}
}

// PostSend posts requests in order, notifies the device once, and returns how many it
// posted. If any request is invalid, none is posted. If the queue fills up, the error is
// [ucs.ErrNoResource]: poll for completions, and then post the rest.
func (qp *QP) PostSend(wrs ...SendWR) (int, error) {
	qp.sendMu.Lock()
	defer qp.sendMu.Unlock()
	if err := qp.obj.check(); err != nil {
		return 0, err
	}
	switch {
	case !qp.cfg.hasSendQueue():
		return 0, invalid("an %v queue pair cannot send", qp.cfg.Type)
	case qp.state < StateReadyToSend:
		return 0, ucs.ErrNotConnected
	case len(wrs) == 0:
		return 0, nil
	}
	lent := mem.Borrow(wrs)
	for i := range lent {
		if err := qp.checkSend(&lent[i]); err != nil {
			return 0, err
		}
	}
	n, err := qp.driver.postSend(lent)
	if err != nil {
		return n, err
	}
	return posted(n, len(wrs))
}

// PostRecv posts receives in order, with results like those of [QP.PostSend].
func (qp *QP) PostRecv(wrs ...RecvWR) (int, error) {
	qp.recvMu.Lock()
	defer qp.recvMu.Unlock()
	if err := qp.obj.check(); err != nil {
		return 0, err
	}
	switch {
	case !qp.cfg.hasRecvQueue():
		return 0, invalid("the queue pair has no receive queue of its own")
	case qp.state == StateReset:
		return 0, invalid("the queue pair's last Reset failed")
	}
	if err := checkRecvs(wrs, qp.cap.RecvSGE); err != nil || len(wrs) == 0 {
		return 0, err
	}
	return posted(qp.driver.postRecv(mem.Borrow(wrs)), len(wrs))
}

// Close destroys the queue pair, after which the device touches none of its
// buffers. Completions that were not polled may be lost: to get every request
// back, call [QP.Drain] first.
func (qp *QP) Close() error { return qp.obj.close() }

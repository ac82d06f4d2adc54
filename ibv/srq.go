package ibv

import (
	"cmp"
	"sync"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	MaxWR  int // 0 means 256
	MaxSGE int // 0 means 1
	// XRCD and CQ, set together, make a queue that XRC senders name by its
	// number, and whose receives complete on CQ.
	XRCD *XRCD
	CQ   *CQ
}

// SRQ is a shared receive queue. Many queue pairs take their receive buffers from it, so
// that each does not need buffers of its own.
type SRQ struct {
	obj    object
	mu     sync.Mutex
	driver srqDriver
	pd     *PD
	cfg    SRQConfig
	num    uint32
}

// CreateSRQ makes a shared receive queue.
func (pd *PD) CreateSRQ(cfg SRQConfig) (*SRQ, error) {
	c := pd.obj.ctx
	cfg.MaxWR, cfg.MaxSGE = cmp.Or(cfg.MaxWR, 256), cmp.Or(cfg.MaxSGE, 1)
	if err := cmp.Or(
		checkRange("shared receive queue entries", cfg.MaxWR, c.attr.MaxSRQWR),
		checkRange("buffers in a shared receive", cfg.MaxSGE, c.attr.MaxSRQSGE),
	); err != nil {
		return nil, err
	}
	if (cfg.XRCD == nil) != (cfg.CQ == nil) {
		return nil, invalid("a shared receive queue takes both XRCD and CQ, or neither")
	}
	req := abi.CreateXSRQ{PDHandle: pd.obj.handle, MaxWR: uint32(cfg.MaxWR), MaxSGE: uint32(cfg.MaxSGE)}
	parents := []*object{&pd.obj}
	if cfg.XRCD != nil {
		const typeXRC = 1
		req.SRQType, req.XRCDHandle, req.CQHandle = typeXRC, cfg.XRCD.obj.handle, cfg.CQ.obj.handle
		parents = append(parents, &cfg.XRCD.obj, &cfg.CQ.obj)
	}
	srq := &SRQ{pd: pd, cfg: cfg}
	srq.obj.subject.SRQ, srq.obj.locks = srq, []*sync.Mutex{&srq.mu}
	srq.obj.release = func() error {
		defer lockCQs(cfg.CQ, nil)()
		return srq.driver.release()
	}
	return made(srq, c.create(&srq.obj, kindSRQ, parents, func() error {
		req.UserHandle = srq.obj.id
		resp, driver, err := pd.driver.createSRQ(&req, &cfg)
		srq.obj.handle, srq.driver, srq.num = resp.SRQHandle, driver, resp.SRQN
		srq.cfg.MaxWR, srq.cfg.MaxSGE = int(resp.MaxWR), int(resp.MaxSGE)
		return err
	}))
}

// Config returns the queue's configuration, with the capacities that the device
// granted.
func (srq *SRQ) Config() SRQConfig { return srq.cfg }

// Num returns the number by which XRC senders name the queue.
func (srq *SRQ) Num() uint32 { return srq.num }

// PostRecv posts receives, as [QP.PostRecv] does.
func (srq *SRQ) PostRecv(wrs ...RecvWR) (int, error) {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	if err := srq.obj.check(); err != nil {
		return 0, err
	}
	if err := checkRecvs(wrs, srq.cfg.MaxSGE); err != nil || len(wrs) == 0 {
		return 0, err
	}
	return posted(srq.driver.postRecv(mem.Borrow(wrs)), len(wrs))
}

// SetLimit asks for one [EventSRQLimit] when fewer than n receives are left.
func (srq *SRQ) SetLimit(n int) error {
	if err := checkRange("receive limit", n, srq.cfg.MaxWR); err != nil {
		return err
	}
	var data uverbs.DriverData
	if m, ok := srq.driver.(srqModifier); ok {
		data = m.modifyData()
	}
	return srq.obj.use(func() error { return srq.obj.ctx.kernel.SetSRQLimit(srq.obj.handle, uint32(n), data) })
}

// Close releases the queue. Close the queue pairs that use it first. Receives that are
// still posted get no completion.
func (srq *SRQ) Close() error { return srq.obj.close() }

package ibv

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// CQConfig describes a completion queue.
type CQConfig struct {
	// Entries must cover every request that can be outstanding on the queues
	// that report here: an overrun is fatal to them. 0 means 256.
	Entries int
	// Channel, if set, gets the queue's events, so that one goroutine can sleep
	// on many queues. Otherwise [CQ.Wait] does the sleeping.
	Channel *CompChannel
	// Vector is the interrupt vector, below [DeviceAttr.CompVectors].
	Vector int
}

// CQ is a completion queue, in which the device reports work requests that have finished.
type CQ struct {
	obj     object
	mu      sync.Mutex
	driver  cqDriver
	entries int

	// Without a shared channel, the queue has its own. Waiters take turns, since
	// one event may stand for several completions.
	events *uverbs.EventFile
	turn   chan struct{}
	desc   abi.CompEventDesc
}

// CreateCQ makes a completion queue.
func (c *Context) CreateCQ(cfg CQConfig) (*CQ, error) {
	cfg.Entries = cmp.Or(cfg.Entries, 256)
	if err := cmp.Or(
		checkRange("completion queue entries", cfg.Entries, c.attr.MaxCQEntries),
		checkRange("completion vector", cfg.Vector, c.attr.CompVectors-1),
	); err != nil {
		return nil, err
	}
	var parents []*object
	if cfg.Channel != nil {
		parents = append(parents, &cfg.Channel.obj)
	}
	cq := &CQ{turn: make(chan struct{}, 1)}
	cq.obj.subject.CQ, cq.obj.locks = cq, []*sync.Mutex{&cq.mu}
	cq.obj.release = func() error { return errors.Join(cq.driver.release(), cq.closeEvents()) }
	return made(cq, c.create(&cq.obj, kindCQ, parents, func() error { return cq.build(&cfg) }))
}

func (cq *CQ) build(cfg *CQConfig) (err error) {
	c := cq.obj.ctx
	req := abi.CreateCQ{UserHandle: cq.obj.id, CQE: uint32(cfg.Entries + drainMarkers), CompVector: uint32(cfg.Vector)}
	if cfg.Channel != nil {
		req.CompChannel = int32(cfg.Channel.Fd())
	} else {
		cq.events, err = c.kernel.CreateCompChannel()
		if err != nil {
			return err
		}
		req.CompChannel = int32(cq.events.Fd())
	}
	resp, driver, err := c.driver.createCQ(&req)
	if err != nil {
		return errors.Join(err, cq.closeEvents())
	}
	cq.obj.handle, cq.driver, cq.entries = resp.CQHandle, driver, int(resp.CQE)-drainMarkers
	return nil
}

func (cq *CQ) closeEvents() error {
	if cq.events == nil {
		return nil
	}
	return cq.events.Close()
}

// Entries returns the capacity that the device granted.
func (cq *CQ) Entries() int { return cq.entries }

// Close releases the queue. Close the queues that report to it first.
func (cq *CQ) Close() error { return cq.obj.close() }

// Poll moves completions into wcs, oldest first, and returns how many. A failed
// request is not an error of Poll: see [WC.Err].
func (cq *CQ) Poll(wcs []WC) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if err := cq.obj.check(); err != nil {
		return 0, err
	}
	return cq.driver.poll(mem.Borrow(wcs))
}

// Arm asks for one event on the queue's channel when the next completion arrives. With
// solicitedOnly, only a failure or a message that was sent with [Solicited] counts.
// Completions that are already in the queue cause no event, so poll once more before
// sleeping.
func (cq *CQ) Arm(solicitedOnly bool) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if err := cq.obj.check(); err != nil {
		return err
	}
	return cq.driver.arm(solicitedOnly)
}

func (cq *CQ) notified() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if !cq.obj.closed.Load() {
		cq.driver.notified()
	}
}

// Wait is Poll that sleeps in Go's netpoller until it has a completion or ctx
// ends. Ending ctx cancels no request: see [QP.Drain].
func (cq *CQ) Wait(ctx context.Context, wcs []WC) (int, error) {
	switch {
	case cq.events == nil:
		return 0, invalid("a completion queue with a shared channel is waited for through the channel")
	case len(wcs) == 0:
		return 0, invalid("no room for a completion")
	}
	if n, err := cq.Poll(wcs); n > 0 || err != nil {
		return n, err
	}
	select {
	case cq.turn <- struct{}{}:
		defer func() { <-cq.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	for {
		if err := cq.Arm(false); err != nil {
			return 0, err
		}
		if n, err := cq.Poll(wcs); n > 0 || err != nil {
			return n, err
		}
		if _, err := cq.events.Read(ctx, abi.Bytes(&cq.desc)); err != nil {
			return 0, err
		}
		cq.notified()
		if n, err := cq.Poll(wcs); n > 0 || err != nil {
			return n, err
		}
	}
}

// CompChannel carries the events of armed completion queues. They need no
// acknowledgement.
type CompChannel struct {
	obj  object
	mu   sync.Mutex
	file *uverbs.EventFile
	desc abi.CompEventDesc
}

// CreateCompChannel makes a completion channel.
func (c *Context) CreateCompChannel() (*CompChannel, error) {
	ch := &CompChannel{}
	ch.obj.locks = []*sync.Mutex{&ch.mu}
	ch.obj.release = func() error { return ch.file.Close() }
	return made(ch, c.create(&ch.obj, kindChannel, nil, func() (err error) {
		ch.file, err = c.kernel.CreateCompChannel()
		return err
	}))
}

// Next sleeps in Go's netpoller until a queue has an event or ctx ends, and
// returns that queue, which is no longer armed.
func (ch *CompChannel) Next(ctx context.Context) (*CQ, error) {
	for {
		var desc abi.CompEventDesc
		if _, err := ch.file.Read(ctx, abi.Bytes(&desc)); err != nil {
			return nil, err
		}
		if cq := ch.deliver(desc.CQHandle); cq != nil {
			return cq, nil
		}
	}
}

// TryNext is Next that returns nil rather than sleep.
func (ch *CompChannel) TryNext() (*CQ, error) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	for {
		if n, err := ch.file.TryRead(abi.Bytes(&ch.desc)); n == 0 {
			return nil, err
		}
		if cq := ch.deliver(ch.desc.CQHandle); cq != nil {
			return cq, nil
		}
	}
}

// deliver returns nil if the queue has been closed since the event.
func (ch *CompChannel) deliver(id uint64) *CQ {
	cq := ch.obj.ctx.subjectOf(id).CQ
	if cq != nil {
		cq.notified()
	}
	return cq
}

// Fd returns a descriptor that is readable while TryNext has an event, for use
// in another poller. It is valid until Close.
func (ch *CompChannel) Fd() int { return ch.file.Fd() }

// Close releases the channel, which no open queue may use.
func (ch *CompChannel) Close() error { return ch.obj.close() }

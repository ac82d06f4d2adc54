package mlx5

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/rdma/iova"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A binder binds and frees a domain's memory windows, one request at a time. It has a queue
// pair for that alone, so that a window belongs to no worker and serves every endpoint.
type binder struct {
	mu    sync.Mutex
	queue *binderQueue // nil until needed, and after a failure
	spare []*window

	failure error // the last, which stands until retryAt
	retryAt time.Time
}

type binderQueue struct {
	sq      mlx5hw.SendQueue
	cq      mlx5hw.CompletionQueue
	objects []io.Closer // in the order made
}

// A window is the handle of a region that uct.Region.Window has made.
type window struct {
	domain *domain
	object *devx.Window
	key    uint32
}

const (
	maxSpareWindows = 64
	// A card does a request in microseconds. It is polled for bindSpin and then more slowly,
	// and given up after bindTimeout.
	bindSpin    = 200 * time.Microsecond
	bindTimeout = time.Second
	// binderRest keeps a card that cannot bind from being asked for each window.
	binderRest = 10 * time.Second
)

// HasWindows implements seam.Binder.
func (d *domain) HasWindows() bool { return d.device.CheckWindows() == nil }

// Bind implements seam.Binder.
func (d *domain) Bind(region, parent *uct.Region) (driver.Registration, error) {
	buf, access, under := region.Bytes(), region.Access(), &driver.RegionOf(parent).Registration
	if uint64(len(buf)) >= 1<<31 {
		return driver.Registration{}, fmt.Errorf("a memory window must be under 2 GiB: %w", errors.ErrUnsupported)
	}
	b := &d.binder
	b.mu.Lock()
	defer b.mu.Unlock()
	w, err := d.takeWindow()
	if err != nil {
		return driver.Registration{}, err
	}
	bound := mlx5hw.Window{
		Key: w.key&^0xff | (w.key+1)&0xff, Addr: iova.Random(mem.Addr(buf), uint64(len(buf))), QPN: devx.AnyQP,
		Target: mlx5hw.Data{Addr: mem.Addr(buf) + under.Shift, Length: uint32(len(buf)), Key: under.LocalKey},
		Read:   access&uct.RemoteRead != 0, Write: access&uct.RemoteWrite != 0, Atomic: access&uct.RemoteAtomic != 0,
	}
	request := b.queue.sq.Begin()
	request.Bind(bound)
	if err := b.run(&request, w.key); err != nil {
		return driver.Registration{}, errors.Join(err, w.object.Close())
	}
	w.key = bound.Key
	return rcproto.NewRegistration(region, w.key, rcproto.Remote{Addr: bound.Addr, Key: w.key}, w), nil
}

// takeWindow returns a free window, and readies the queue. It needs the binder's lock.
func (d *domain) takeWindow() (*window, error) {
	b := &d.binder
	if b.queue == nil {
		if time.Now().Before(b.retryAt) {
			return nil, b.failure
		}
		b.queue = new(binderQueue)
		if err := b.queue.open(d); err != nil {
			return nil, b.fail(err)
		}
	}
	if last := len(b.spare) - 1; last >= 0 {
		w := b.spare[last]
		b.spare = b.spare[:last]
		return w, nil
	}
	object, err := d.pd.AllocWindow()
	if err != nil {
		return nil, err
	}
	return &window{d, object, object.Key()}, nil
}

// Close frees the window for the next Bind. If the queue cannot, the firmware destroys it.
func (w *window) Close() error {
	b := &w.domain.binder
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.queue != nil && len(b.spare) < maxSpareWindows {
		request := b.queue.sq.Begin()
		request.Invalidate(w.key)
		if b.run(&request, w.key) == nil {
			b.spare = append(b.spare, w)
			return nil
		}
	}
	return w.object.Close()
}

// run posts a request about a window's key, and waits for its completion.
func (b *binder) run(request *mlx5hw.WQE, key uint32) error {
	q := b.queue
	request.Commit(mlx5hw.OpUMR, mlx5hw.Signaled, key)
	q.sq.RingBatch()
	cqe := q.cq.Peek()
	for start := time.Now(); cqe == nil && time.Since(start) < bindSpin; cqe = q.cq.Peek() {
		runtime.Gosched()
	}
	// The sleeps are added up, so that a time in which the process was stopped does not count.
	for slept := bindSpin; cqe == nil && slept < bindTimeout; cqe, slept = q.cq.Peek(), slept+slept/4 {
		time.Sleep(slept / 4)
	}
	if cqe == nil {
		return b.fail(fmt.Errorf("%w: it has not changed a memory window within %v", ucs.ErrDevice, bindTimeout))
	}
	if cqe.Kind() != mlx5hw.KindSent {
		return b.fail(completionError(cqe, ""))
	}
	q.cq.Consume()
	q.cq.Publish()
	return nil
}

// fail closes the queue, and returns why.
func (b *binder) fail(err error) error {
	for _, object := range slices.Backward(b.queue.objects) {
		err = errors.Join(err, object.Close())
	}
	b.queue, b.failure, b.retryAt = nil, err, time.Now().Add(binderRest)
	return err
}

// open leaves what it has made in objects, even if it fails.
func (q *binderQueue) open(d *domain) error {
	local, err := d.live.Current()
	if err != nil {
		return err
	}
	uar, err := d.device.AllocUAR(devx.NonCached)
	if err != nil {
		return err
	}
	q.objects = append(q.objects, uar)
	cq, err := d.device.CreateCQ(devx.CQConfig{Entries: 2, UAR: uar})
	if err != nil {
		return err
	}
	q.objects = append(q.objects, cq)
	qp, err := d.pd.CreateLoopbackQP(devx.QPConfig{Local: local, UAR: uar, SendCQ: cq, RecvCQ: cq, SendBlocks: 4 * mlx5hw.BindBlocks})
	if err != nil {
		return err
	}
	q.objects = append(q.objects, qp)
	q.cq.Init(mlx5hw.Ring(cq.Ring), cq.Number(), uar.Page)
	q.sq.Init(mlx5hw.Ring(qp.Send), qp.Number(), mlx5hw.NewRegister(uar.Page[mlx5hw.RegisterOffset:], uar.BlueFlameSize))
	return nil
}

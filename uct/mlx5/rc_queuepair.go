package mlx5

import (
	"context"
	"errors"
	"time"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/rc"
)

// A queuePair is the rc.QueuePair of an rc_mlx5 endpoint, and its uct.FastPath.
type queuePair struct {
	sq          mlx5hw.SendQueue
	ep          *rc.Endpoint
	host        *uct.EndpointHost
	tail        uint16 // the counter of the oldest entry that has not completed
	broken      bool   // an error has completed, so what follows is only flushed
	batching    bool
	direct      bool // not batching, and the register takes mlx5hw.RingDirect
	maxTransfer uint
	hasAdd      bool // the device has 64-bit fetch-and-add

	dev     *rcDevice
	object  *devx.QP
	serial  uint64 // zero until connected
	drained bool
}

// rc's flags are the device's own.
var _ = [1]struct{}{}[(rc.Signal^rc.Flags(mlx5hw.Signaled))|(rc.Fence^rc.Flags(mlx5hw.Fenced))]

func (dev *rcDevice) NewQueuePair(ep *rc.Endpoint) (rc.QueuePair, error) {
	object, err := dev.pd.CreateRC(devx.QPConfig{
		Local: dev.local, UAR: dev.uar, SendCQ: dev.sendCQ.object, RecvCQ: dev.recvCQ.object,
		SendBlocks: dev.config.SendQueue, SRQ: dev.srqObject,
		ScatterRecv: dev.caps.ScatterToCQE, ScatterSend: dev.caps.ScatterToCQE,
	})
	if err != nil {
		return nil, err
	}
	q := &queuePair{ep: ep, host: ep.Host(), dev: dev, object: object, hasAdd: dev.caps.Atomics.Plain, maxTransfer: uint(dev.caps.MaxMessage)}
	q.sq.Init(mlx5hw.Ring(object.Send), object.Number(), dev.register)
	q.tail, q.direct = q.sq.Head(), dev.register.Direct()
	dev.pairs.Set(object.Number(), q)
	q.host.UseFastPath(q)
	return q, nil
}

func (q *queuePair) Number() uint32 { return q.object.Number() }

func (q *queuePair) Connect(peer rc.Peer) error {
	dev := q.dev
	// A failure can come at any time after the connection, so subscribe before.
	dev.serial++
	if err := dev.drained.SubscribeQP(q.object, devx.EventLastWQE, dev.serial); err != nil {
		return err
	}
	if err := q.object.Connect(devx.Peer(peer)); err != nil {
		return err
	}
	q.serial, dev.serials[dev.serial] = dev.serial, q
	return nil
}

func (q *queuePair) Send(flags rc.Flags, head, inline []byte, gather []rc.Segment) int {
	w := q.sq.Begin()
	w.Inline(head, inline)
	return commit(&w, mlx5hw.OpSend, mlx5hw.Flags(flags)|mlx5hw.Solicited, gather)
}

func (q *queuePair) Write(flags rc.Flags, to rc.Remote, inline []byte, gather []rc.Segment) int {
	w := q.sq.Begin()
	w.Remote(to.Addr, to.Key)
	w.Inline(inline)
	return commit(&w, mlx5hw.OpWrite, mlx5hw.Flags(flags), gather)
}

func (q *queuePair) Read(flags rc.Flags, from rc.Remote, scatter []rc.Segment) int {
	w := q.sq.Begin()
	w.Remote(from.Addr, from.Key)
	return commit(&w, mlx5hw.OpRead, mlx5hw.Flags(flags), scatter)
}

func (q *queuePair) Atomic(flags rc.Flags, at rc.Remote, a uct.Atomic, reply rc.Segment) int {
	w := q.sq.Begin()
	w.Remote(at.Addr, at.Key)
	op := appendAtomic(&w, a)
	w.Data(mlx5hw.Data(reply))
	return w.Commit(op, mlx5hw.Flags(flags), 0)
}

// Nop is fenced so that it cannot complete before a read that is under way.
func (q *queuePair) Nop(flags rc.Flags) int {
	w := q.sq.Begin()
	return w.Commit(mlx5hw.OpNop, mlx5hw.Flags(flags)|mlx5hw.Fenced, 0)
}

func commit(w *mlx5hw.WQE, op mlx5hw.Opcode, flags mlx5hw.Flags, data []rc.Segment) int {
	for _, d := range data {
		w.Data(mlx5hw.Data(d))
	}
	return w.Commit(op, flags, 0)
}

func (q *queuePair) Ring(batch bool) {
	if batch {
		q.sq.RingBatch()
	} else {
		q.sq.Ring()
	}
}

// drainTimeout is far more than a device needs to report its last WQE. Past it,
// the worst outcome is the loss of one receive buffer.
const drainTimeout = time.Second

func (q *queuePair) Stop() error {
	if q.serial == 0 {
		return nil
	}
	if err := q.object.Fail(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	for !q.drained {
		serial, err := q.dev.drained.Wait(ctx)
		if errors.Is(err, context.DeadlineExceeded) {
			return nil
		} else if err != nil {
			return err
		}
		if other := q.dev.serials[serial]; other != nil {
			other.drained = true
		}
	}
	return nil
}

func (q *queuePair) Close() error {
	delete(q.dev.serials, q.serial)
	q.dev.pairs.Set(q.Number(), nil)
	return q.object.Close()
}

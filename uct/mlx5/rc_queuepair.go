package mlx5

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A queuePair is the rcproto.QueuePair of an rc_mlx5 endpoint.
type queuePair struct {
	sender

	dev    *rcDevice
	number uint32
	// objects is the queue pair and, with tag offload, the device's own beside it.
	objects []*devx.QP
	// draining has the serial numbers of those that are connected, and may still
	// take from the shared queue.
	draining []uint64
}

var _ interface {
	rcproto.ConnectedQueuePair
	rcproto.NopQueuePair
} = (*queuePair)(nil)

// rc's flags are the device's own.
var _ = [1]struct{}{}[(rcproto.Signal^rcproto.Flags(mlx5hw.Signaled))|(rcproto.Fence^rcproto.Flags(mlx5hw.Fenced))|
	(rcproto.Ordered^rcproto.Flags(mlx5hw.Ordered))]

func (dev *rcDevice) NewQueuePair(ep *rcproto.Endpoint) (rcproto.QueuePair, error) {
	q := &queuePair{sender: sender{ep: ep, host: ep.Host()}, dev: dev}
	err := q.create(ep.SendQueue())
	if err == nil && dev.tags > 0 {
		err = q.create(0)
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	q.number = q.objects[0].Number()
	q.attach(mlx5hw.Ring(q.objects[0].Send), q.number, dev.register, dev.Limits())
	q.serve(ep, mlx5hw.OpSend, 0, 0)
	return q, nil
}

func (q *queuePair) create(sendBlocks int) error {
	dev := q.dev
	config := devx.QPConfig{
		Local: q.ep.Local(), UAR: dev.uar, SendCQ: dev.sendCQ.object, RecvCQ: dev.recvCQ.object,
		SendBlocks: sendBlocks, SRQ: dev.srqObject,
		// Not ScatterSend: the byte order of an atomic's reply would be in doubt.
		// A packet inside its CQE would overwrite the number of its stride.
		ScatterRecv:     dev.caps.ScatterToCQE && dev.strides == nil,
		AdaptiveRouting: q.host.Config().AdaptiveRouting,
	}
	var object *devx.QP
	err := q.host.Command(func() (err error) {
		object, err = dev.pd.CreateRC(config)
		return err
	})
	if err == nil {
		q.objects = append(q.objects, object)
		dev.pairs.Set(object.Number(), q)
		dev.byQueuePair.Set(object.Number(), q.ep)
		if dev.strides != nil { // the last to have the number may have died in mid-message
			delete(dev.strides.begun, object.Number())
		}
	}
	return err
}

func (q *queuePair) Number() uint32 { return q.number }

func (q *queuePair) Connect(peer rcproto.Peer) error { return q.connect(q.objects[0], peer) }

func (q *queuePair) connect(object *devx.QP, peer rcproto.Peer) error {
	dev := q.dev
	// A failure can come at any time after the connection, so subscribe before.
	dev.serial++
	serial := dev.serial
	if err := q.host.Command(func() error { return dev.drained.SubscribeQP(object, devx.EventLastWQE, serial) }); err != nil {
		return err
	}
	if err := q.ep.Connecting(func() error { return object.Connect(devx.Peer(peer)) }); err != nil {
		return err
	}
	q.draining, dev.serials[serial] = append(q.draining, serial), q
	return nil
}

func (q *queuePair) Send(flags rcproto.Flags, head, inline []byte, gather []rcproto.Segment) int {
	if len(head)+len(inline) == 0 && len(gather) == 1 {
		b := q.sq.Claim(mlx5hw.OpSend, 2*mlx5hw.SegmentSize, mlx5hw.Flags(flags)|mlx5hw.Solicited)
		b[1].SetData(gather[0].Addr, gather[0].Length, gather[0].Key)
		return 1
	}
	w := q.sq.Begin()
	w.Inline(head, inline)
	return commit(&w, mlx5hw.OpSend, mlx5hw.Flags(flags)|mlx5hw.Solicited, gather)
}

func (q *queuePair) Write(flags rcproto.Flags, to rcproto.Remote, inline []byte, gather []rcproto.Segment) int {
	return q.transfer(mlx5hw.OpWrite, flags, to, inline, gather)
}

func (q *queuePair) Read(flags rcproto.Flags, from rcproto.Remote, scatter []rcproto.Segment) int {
	return q.transfer(mlx5hw.OpRead, flags, from, nil, scatter)
}

func (q *queuePair) transfer(op mlx5hw.Opcode, flags rcproto.Flags, remote rcproto.Remote, inline []byte, data []rcproto.Segment) int {
	if len(data) == 1 {
		b := q.sq.Claim(op, 3*mlx5hw.SegmentSize, mlx5hw.Flags(flags))
		b[1].SetRemote(remote.Addr, remote.Key)
		b[2].SetData(data[0].Addr, data[0].Length, data[0].Key)
		return 1
	}
	w := q.sq.Begin()
	w.Remote(remote.Addr, remote.Key)
	w.Inline(inline)
	return commit(&w, op, mlx5hw.Flags(flags), data)
}

func (q *queuePair) Atomic(flags rcproto.Flags, at rcproto.Remote, a uct.Atomic, reply rcproto.Segment) int {
	w := q.sq.Begin()
	return commitAtomic(&w, mlx5hw.Flags(flags), at, a, reply)
}

func commitAtomic(w *mlx5hw.WQE, flags mlx5hw.Flags, at rcproto.Remote, a uct.Atomic, reply rcproto.Segment) int {
	w.Remote(at.Addr, at.Key)
	op := appendAtomic(w, a)
	w.Data(mlx5hw.Data(reply))
	return w.Commit(op, flags, 0)
}

// Nop is fenced so that it cannot complete before a read that is under way.
func (q *queuePair) Nop(flags rcproto.Flags) int {
	if flags&rcproto.Ordered == 0 {
		flags |= rcproto.Fence
	}
	w := q.sq.Begin()
	return w.Commit(mlx5hw.OpNop, mlx5hw.Flags(flags), 0)
}

func commit(w *mlx5hw.WQE, op mlx5hw.Opcode, flags mlx5hw.Flags, data []rcproto.Segment) int {
	appendData(w, data)
	return w.Commit(op, flags, 0)
}

func appendData(w *mlx5hw.WQE, data []rcproto.Segment) {
	for _, d := range data {
		w.Data(mlx5hw.Data(d))
	}
}

func (q *queuePair) Ring(batch bool) {
	if batch {
		q.sq.RingBatch()
	} else {
		q.sq.Ring()
	}
}

// Hold turns the fast path off, since that rings its own doorbells.
func (q *queuePair) Hold(hold bool) { q.useFastPath(!hold) }

// drainTimeout is far more than a device needs to report its last WQE. Past it,
// the worst outcome is the loss of one receive buffer.
const drainTimeout = time.Second

func (q *queuePair) Stop() error {
	for _, object := range q.objects {
		if err := q.host.Command(object.Fail); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	for len(q.draining) > 0 {
		var serial uint64
		err := q.host.Command(func() (err error) {
			serial, err = q.dev.drained.Wait(ctx)
			return err
		})
		if errors.Is(err, context.DeadlineExceeded) {
			return nil
		} else if err != nil {
			return err
		}
		if other := q.dev.serials[serial]; other != nil {
			other.draining = slices.DeleteFunc(other.draining, func(s uint64) bool { return s == serial })
			delete(q.dev.serials, serial)
		}
	}
	return nil
}

func (q *queuePair) Close() error {
	for _, serial := range q.draining {
		delete(q.dev.serials, serial)
	}
	var errs []error
	for _, object := range q.objects {
		q.dev.pairs.Set(object.Number(), nil)
		q.dev.byQueuePair.Set(object.Number(), nil)
		errs = append(errs, q.host.Command(object.Close))
	}
	return errors.Join(errs...)
}

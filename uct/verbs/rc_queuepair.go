package verbs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A queuePair is the rcproto.QueuePair of an rc_verbs endpoint. A unit is one work
// request.
type queuePair struct {
	dev             *rcDevice
	ep              *rcproto.Endpoint
	qp              *ibv.QP
	posted, retired uint64
	connected       bool
	past            uint64 // it fills no buffer up to this place in the ledger

	holding bool
	held    []ibv.SendWR // copies of what was posted meanwhile
}

func (dev *rcDevice) NewQueuePair(ep *rcproto.Endpoint) (rcproto.QueuePair, error) {
	config := ibv.QPConfig{
		Port: ep.Local(), SendCQ: dev.cq, SRQ: dev.srq,
		Cap: ibv.QPCap{SendWR: ep.SendQueue(), SendSGE: dev.Limits().MaxGather, Inline: maxInline},
	}
	var qp *ibv.QP
	err := ep.Host().Command(func() (err error) {
		qp, err = dev.pd.CreateQP(config)
		return err
	})
	if err != nil {
		return nil, err
	}
	q := &queuePair{dev: dev, ep: ep, qp: qp}
	if dev.ledger != nil {
		q.past = dev.ledger.newest
	}
	dev.pairs.Set(qp.Num(), q)
	dev.open[q] = struct{}{}
	return q, nil
}

func (q *queuePair) Number() uint32 { return q.qp.Num() }

func (q *queuePair) Connect(peer rcproto.Peer) error {
	if err := q.ep.Connecting(func() error { return q.qp.ReadyToReceive(peer.Path, peer.QPN, peer.RecvPSN) }); err != nil {
		return err
	}
	q.connected = true
	return q.ep.Connecting(func() error { return q.qp.ReadyToSend(peer.Path, peer.SendPSN) })
}

func (q *queuePair) fail(err error) {
	if !q.ep.Stopped() {
		q.ep.Fail(err)
	}
}

// outboxSize is the most requests under one doorbell.
const outboxSize = 32

// An outbox holds one queue pair's requests until their doorbell, since verbs
// posts and rings in one call.
type outbox struct {
	owner  *queuePair
	count  int
	wrs    [outboxSize]ibv.SendWR
	sgl    [outboxSize][maxGather]ibv.SGE
	inline [outboxSize][maxInline]byte
}

// add returns a new request, for the caller to finish.
func (q *queuePair) add(op ibv.Opcode, flags rcproto.Flags, head, inline []byte, segments []rcproto.Segment) *ibv.SendWR {
	box := &q.dev.outbox
	if box.owner != q || box.count == outboxSize {
		box.post()
		box.owner = q
	}
	i := box.count
	box.count++
	q.posted++
	wr := &box.wrs[i]
	*wr = ibv.SendWR{ID: q.posted, Op: op, SGL: box.sgl[i][:len(segments)], Inline: append(append(box.inline[i][:0], head...), inline...)}
	for j, s := range segments {
		wr.SGL[j] = sge(s)
	}
	if flags&rcproto.Signal != 0 {
		wr.Flags |= ibv.Signaled
	}
	if flags&rcproto.Fence != 0 {
		wr.Flags |= ibv.Fence
	}
	if flags&rcproto.Ordered != 0 {
		wr.Flags |= ibv.Ordered
	}
	return wr
}

func (box *outbox) post() {
	if box.count == 0 {
		return
	}
	box.owner.post(box.wrs[:box.count])
	box.count = 0
}

func (q *queuePair) post(wrs []ibv.SendWR) {
	if q.holding {
		for _, wr := range wrs {
			wr.SGL, wr.Inline = slices.Clone(wr.SGL), slices.Clone(wr.Inline)
			q.held = append(q.held, wr)
		}
	} else if _, err := q.qp.PostSend(wrs...); err != nil {
		// The cause is not wrapped: ErrNoResource must not reach the user from here.
		q.fail(fmt.Errorf("%w: post a send: %s", ucs.ErrDevice, err.Error()))
	}
}

func (q *queuePair) Hold(hold bool) {
	q.dev.outbox.post()
	q.holding = hold
	if len(q.held) > 0 {
		q.post(q.held)
		q.held = nil
	}
}

func (q *queuePair) Send(flags rcproto.Flags, head, inline []byte, gather []rcproto.Segment) int {
	q.add(ibv.OpSend, flags, head, inline, gather)
	return 1
}

func (q *queuePair) Write(flags rcproto.Flags, to rcproto.Remote, inline []byte, gather []rcproto.Segment) int {
	q.add(ibv.OpWrite, flags, nil, inline, gather).Remote = ibv.Remote(to)
	return 1
}

func (q *queuePair) Read(flags rcproto.Flags, from rcproto.Remote, scatter []rcproto.Segment) int {
	q.add(ibv.OpRead, flags, nil, nil, scatter).Remote = ibv.Remote(from)
	return 1
}

func (q *queuePair) Atomic(flags rcproto.Flags, at rcproto.Remote, a uct.Atomic, reply rcproto.Segment) int {
	op := ibv.OpFetchAdd
	if a.Op == uct.AtomicCompareSwap {
		op = ibv.OpCompareSwap
	}
	wr := q.add(op, flags, nil, nil, []rcproto.Segment{reply})
	wr.Remote, wr.Operand, wr.Compare = ibv.Remote(at), a.Value, a.Compare
	return 1
}

func (q *queuePair) Ring(bool) { q.dev.outbox.post() }

// drainTimeout bounds the wait for a device that does not answer.
const drainTimeout = time.Second

func (q *queuePair) Stop() error {
	if !q.connected {
		return nil
	}
	q.dev.outbox.post()
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	if err := q.ep.Host().Command(func() error { return q.qp.StopReceiving(ctx) }); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return nil
}

func (q *queuePair) Close() error {
	dev := q.dev
	dev.pairs.Set(q.Number(), nil)
	if err := q.ep.Host().Command(q.qp.Close); err != nil {
		return err
	}
	if dev.ledger == nil {
		delete(dev.open, q)
		return nil
	}
	// What the pair did complete must be counted before the rest is called lost.
	for dev.Poll(dev.iface) > 0 {
	}
	delete(dev.open, q)
	dev.reclaim()
	return nil
}

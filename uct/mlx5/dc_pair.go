package mlx5

import (
	"errors"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A dcPair is the rcproto.QueuePair of a dc_mlx5 endpoint. Its entries go straight to an
// initiator during its turn on one, and otherwise wait as drafts.
type dcPair struct {
	vector      mlx5hw.AddressVector
	ep          *rcproto.Endpoint
	dev         *dcDevice
	target      *dcTarget // the interface's, or its own
	seat        *seat
	initiator   *initiator // or nil
	first, last *draft
	number      uint32 // in our roster
	peer        uint32 // in the peer's
}

var _ rcproto.DynamicQueuePair = (*dcPair)(nil)

const globalAddressSize = len(mlx5hw.AddressVector{}) * mlx5hw.SegmentSize

func (q *dcPair) Number() uint32 { return q.target.Number() }

func (q *dcPair) Target() rcproto.Target {
	return rcproto.Target{Number: q.Number(), Key: q.target.key, Endpoint: q.number, Word: q.dev.roster.locate(q.number)}
}

func (q *dcPair) Echo() rcproto.Segment {
	at := q.dev.roster.locate(q.number)
	return rcproto.Segment{Addr: at.Addr + seatWordSize, Length: seatWordSize, Key: at.Key}
}

func (q *dcPair) Aim(peer rcproto.Target, path ibpath.Path) (err error) {
	q.vector, err = q.dev.addressVector(path, q.ep.Local().GID.Type)
	if err != nil {
		return err
	}
	q.vector.SetDCTarget(peer.Number, peer.Key)
	q.peer = peer.Endpoint
	atomic.StoreUint32(q.seat.echo(), peer.Endpoint)
	return nil
}

// begin starts an entry, wherever it can go now.
func (q *dcPair) begin() mlx5hw.WQE {
	w := q.dev.pool.queueFor(q).Begin()
	w.Address(&q.vector)
	return w
}

// Every entry is signaled, so that an initiator is known to be free as soon as it is.
func dcFlags(flags rcproto.Flags) mlx5hw.Flags { return mlx5hw.Flags(flags) | mlx5hw.Signaled }

func (q *dcPair) Send(flags rcproto.Flags, head, inline []byte, gather []rcproto.Segment) int {
	w := q.begin()
	w.Inline(head, inline)
	appendData(&w, gather)
	return w.Commit(mlx5hw.OpSendImm, dcFlags(flags)|mlx5hw.Solicited, q.peer)
}

func (q *dcPair) Write(flags rcproto.Flags, to rcproto.Remote, inline []byte, gather []rcproto.Segment) int {
	w := q.begin()
	w.Remote(to.Addr, to.Key)
	w.Inline(inline)
	return commit(&w, mlx5hw.OpWrite, dcFlags(flags), gather)
}

func (q *dcPair) Read(flags rcproto.Flags, from rcproto.Remote, scatter []rcproto.Segment) int {
	w := q.begin()
	w.Remote(from.Addr, from.Key)
	return commit(&w, mlx5hw.OpRead, dcFlags(flags), scatter)
}

func (q *dcPair) Atomic(flags rcproto.Flags, at rcproto.Remote, a uct.Atomic, reply rcproto.Segment) int {
	w := q.begin()
	return commitAtomic(&w, dcFlags(flags), at, a, reply)
}

func (q *dcPair) Ring(batch bool) {
	switch in := q.initiator; {
	case in == nil || !in.open: // the drafts are rung when their turn comes
	case batch:
		in.sq.RingBatch()
	default:
		in.sq.Ring()
	}
}

func (q *dcPair) Stop() error { return errors.Join(q.dev.pool.stop(q), q.closeTarget()) }

// closeTarget destroys a target of the pair's own. The device first finishes the requests
// that it has begun, and takes no more.
func (q *dcPair) closeTarget() error {
	if q.target == q.dev.target {
		return nil
	}
	err := q.ep.Host().Command(q.target.Close)
	if err != nil {
		q.dev.own(q.target) // for another try
	}
	return err
}

func (q *dcPair) Close() error {
	q.dev.roster.remove(q)
	q.dev.pool.leave(q)
	return q.dev.pool.shrinkFor(q.dev.roster.count, q.ep.Host())
}

package mlx5

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5hw"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/rc"
)

// This file is the uct.FastPath: operations whose WQE is one block go from the
// user to the doorbell in one call frame. It decides nothing itself. The checks
// are uct's, the credits rc's and the encoders mlx5hw's, all inlined, and
// whatever they do not allow takes the general path.

// Where the caller's bytes start in a block.
const (
	amPayloadOffset = mlx5hw.SegmentSize + mlx5hw.InlineHeaderSize + rc.HeaderSize + uct.AmHeaderSize
	putDataOffset   = 2*mlx5hw.SegmentSize + mlx5hw.InlineHeaderSize
)

func (q *queuePair) AmShort(id uct.AmID, header uint64, payload []byte) error {
	ep, flags := q.ep, mlx5hw.Solicited
	if id >= uct.NumAmIDs || len(payload) > mlx5hw.BlockSize-amPayloadOffset || !ep.HasCredit() {
		return q.host.General().AmShort(id, header, payload)
	}
	if !ep.Quiet() {
		if !ep.SignalNext(nil) {
			return q.host.General().AmShort(id, header, payload)
		}
		flags |= mlx5hw.Signaled
	}
	ep.Posted(1)
	q.host.Count(uct.OpAmShort, uct.AmHeaderSize+len(payload))
	b := q.sq.Next()
	b[1].SetInline(rc.HeaderSize+uct.AmHeaderSize+len(payload), ep.NextHeader(id))
	b[1][1] = header
	q.sq.CommitBlock(b, mlx5hw.ControlOf(mlx5hw.OpSend, amPayloadOffset+len(payload)), flags)
	b.Fill(amPayloadOffset, payload)
	q.ring(b)
	return nil
}

func (q *queuePair) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	ep, flags := q.ep, mlx5hw.Flags(0)
	if uint(len(data)-1) >= mlx5hw.BlockSize-putDataOffset || !q.host.CanPut(key, offset, len(data)) {
		return q.host.General().PutShort(data, key, offset)
	}
	if !ep.Quiet() {
		if !ep.SignalNext(nil) {
			return q.host.General().PutShort(data, key, offset)
		}
		flags = mlx5hw.Signaled
	}
	ep.Posted(1)
	q.host.Count(uct.OpPutShort, len(data))
	b := q.sq.Next()
	setRemote(b, key, offset)
	b[2].SetInline(len(data), 0)
	q.sq.CommitBlock(b, mlx5hw.ControlOf(mlx5hw.OpWrite, putDataOffset+len(data)), flags)
	b.Fill(putDataOffset, data)
	q.ring(b)
	return nil
}

func (q *queuePair) PutZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep, flags := q.ep, mlx5hw.Flags(0)
	if uint(len(buf)-1) >= q.maxTransfer || !q.host.CanPut(key, offset, len(buf)) || !q.host.CanSend(buf, region) {
		return q.host.General().PutZcopy(buf, region, key, offset, comp)
	}
	if comp != nil || !ep.Quiet() {
		if !ep.SignalNext(comp) {
			return q.host.General().PutZcopy(buf, region, key, offset, comp)
		}
		flags = mlx5hw.Signaled
	}
	ep.Posted(1)
	q.host.Count(uct.OpPutZcopy, len(buf))
	b := q.sq.Next()
	setRemote(b, key, offset)
	b[2].SetData(mem.Addr(buf), uint32(len(buf)), region.Registration().LocalKey)
	q.sq.CommitBlock(b, mlx5hw.ControlOf(mlx5hw.OpWrite, 3*mlx5hw.SegmentSize), flags)
	q.ring(b)
	return nil
}

func (q *queuePair) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	const size = 8
	ep := q.ep
	// An atomic is always signaled, because its reply may come inside the CQE.
	if op != uct.AtomicAdd || !q.hasAdd || !q.host.CanAtomic(key, offset, size) || !ep.SignalQuiet() && !ep.SignalNext(nil) {
		return q.host.General().AtomicPost64(op, value, key, offset)
	}
	ep.Posted(1)
	q.host.Count(uct.OpAtomicPost, size)
	b, sink := q.sq.Next(), ep.Sink()
	setRemote(b, key, offset)
	b[2].SetOperands(value, 0)
	b[3].SetData(sink.Addr, size, sink.Key)
	q.sq.CommitBlock(b, mlx5hw.ControlOf(mlx5hw.OpFetchAdd, mlx5hw.BlockSize), mlx5hw.Signaled)
	q.ring(b)
	return nil
}

func setRemote(b *mlx5hw.Block, key *uct.RemoteKey, offset uint64) {
	to := rc.RemoteAt(key, offset)
	b[1].SetRemote(to.Addr, to.Key)
}

func (q *queuePair) ring(b *mlx5hw.Block) {
	if !q.batching {
		q.sq.RingBlock(b)
	}
}

func (q *queuePair) PostBatch(ops []uct.BatchOp) (n int, err error) {
	q.ep.BeginBatch()
	q.batching = true
	for ; n < len(ops); n++ {
		switch op := &ops[n]; {
		case op.Op == uct.OpAmShort:
			err = q.AmShort(op.ID, op.Header, op.Data)
		case op.Op == uct.OpPutShort:
			err = q.PutShort(op.Data, op.Key, op.Offset)
		case op.Op == uct.OpPutZcopy:
			err = q.PutZcopy(op.Data, op.Region, op.Key, op.Offset, nil)
		case op.Op == uct.OpAtomicPost && op.Atomic.Size == 8:
			err = q.AtomicPost64(op.Atomic.Op, op.Atomic.Value, op.Key, op.Offset)
		default:
			err = q.host.Post(op)
		}
		if err != nil {
			break
		}
	}
	q.batching = false
	q.ep.EndBatch()
	return n, err
}

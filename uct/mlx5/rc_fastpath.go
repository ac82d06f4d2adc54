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
// are uct's, the credits rc's and the encoders mlx5hw's, and whatever they do
// not allow takes the general path.
//
// Its shape follows the compiler. Each helper is small enough to inline, and any
// real call comes last, where no register needs saving. After a change here, run
// test/instructions.

// Where the caller's bytes start in a block.
const (
	amPayloadOffset = mlx5hw.SegmentSize + mlx5hw.InlineHeaderSize + rc.HeaderSize + uct.AmHeaderSize
	putDataOffset   = 2*mlx5hw.SegmentSize + mlx5hw.InlineHeaderSize
)

func (q *queuePair) takesAm(id uct.AmID, payload []byte) bool {
	return id < uct.NumAmIDs && len(payload) <= mlx5hw.BlockSize-amPayloadOffset && q.ep.HasCredit()
}

func (q *queuePair) takesPut(data []byte, key *uct.RemoteKey, offset uint64) bool {
	return uint(len(data)-1) < mlx5hw.BlockSize-putDataOffset && q.host.CanPut(key, offset, len(data))
}

//go:nosplit
func (q *queuePair) AmShort(id uct.AmID, header uint64, payload []byte) error {
	if !q.takesAm(id, payload) || !q.ep.Ready() {
		return q.host.General().AmShort(id, header, payload)
	}
	q.host.Count(uct.OpAmShort, uct.AmHeaderSize+len(payload))
	q.ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpSend, amPayloadOffset+len(payload), mlx5hw.Solicited)
	b[1].SetInline(rc.HeaderSize+uct.AmHeaderSize+len(payload), q.ep.NextHeader(id))
	b[1][1] = header
	b.Fill(amPayloadOffset, payload)
	if q.ep.SignalDue() || !q.direct {
		return q.finish(b, nil)
	}
	mlx5hw.RingDirect(&q.sq, b)
	return nil
}

//go:nosplit
func (q *queuePair) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	if !q.takesPut(data, key, offset) || !q.ep.Ready() {
		return q.host.General().PutShort(data, key, offset)
	}
	q.host.Count(uct.OpPutShort, len(data))
	q.ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpWrite, putDataOffset+len(data), 0)
	b[1].SetRemote(key.Binding().Base+offset, key.Binding().Key)
	b[2].SetInline(len(data), 0)
	b.Fill(putDataOffset, data)
	if q.ep.SignalDue() || !q.direct {
		return q.finish(b, nil)
	}
	mlx5hw.RingDirect(&q.sq, b)
	return nil
}

//go:nosplit
func (q *queuePair) PutZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	if !q.ep.Ready() || !q.host.CanSend(buf, region) || uint(len(buf)-1) >= q.maxTransfer || !q.host.CanPut(key, offset, len(buf)) {
		return q.host.General().PutZcopy(buf, region, key, offset, comp)
	}
	q.host.Count(uct.OpPutZcopy, len(buf))
	q.ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpWrite, 3*mlx5hw.SegmentSize, 0)
	b[1].SetRemote(key.Binding().Base+offset, key.Binding().Key)
	b[2].SetData(mem.Addr(buf), uint32(len(buf)), region.Registration().LocalKey)
	if q.ep.SignalDue() || !q.direct || comp != nil {
		return q.finish(b, comp)
	}
	mlx5hw.RingDirect(&q.sq, b)
	return nil
}

// AtomicPost64 always signals, because the reply may come inside the CQE.
//
//go:nosplit
func (q *queuePair) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	const size = 8
	if op != uct.AtomicAdd || !q.hasAdd || !q.host.CanAtomic(key, offset, size) || !q.ep.Ready() {
		return q.host.General().AtomicPost64(op, value, key, offset)
	}
	q.host.Count(uct.OpAtomicPost, size)
	q.ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpFetchAdd, mlx5hw.BlockSize, mlx5hw.Signaled)
	b[1].SetRemote(key.Binding().Base+offset, key.Binding().Key)
	b[2].SetOperands(value, 0)
	b[3].SetData(q.ep.Sink().Addr, size, q.ep.Sink().Key)
	q.ep.SignaledEarly()
	if q.ep.SignalDue() || !q.direct {
		return q.finish(b, nil)
	}
	mlx5hw.RingDirect(&q.sq, b)
	return nil
}

// finish ends a post that needs a signal, or another doorbell than BlueFlame.
func (q *queuePair) finish(b *mlx5hw.Block, comp *ucs.Completion) error {
	signal := comp != nil || q.ep.SignalDue()
	if signal {
		b.Signal()
	}
	if q.direct {
		mlx5hw.RingDirect(&q.sq, b)
	} else if !q.batching {
		q.sq.Ring()
	}
	if signal {
		q.ep.Signaled(comp)
	}
	return nil
}

func (q *queuePair) PostBatch(ops []uct.BatchOp) (n int, err error) {
	direct := q.direct
	q.batching, q.direct = true, false
	q.ep.BeginBatch()
	for n < len(ops) && err == nil {
		run, posted := ops[n:min(len(ops), n+max(q.ep.Run(), 0))], 0
		switch ops[n].Op {
		case uct.OpAmShort:
			posted = q.encodeAms(run)
		case uct.OpPutShort:
			posted = q.encodePuts(run)
		}
		if posted == 0 {
			if err = q.postOne(&ops[n]); err == nil {
				n++
			}
			continue
		}
		n += posted
		q.ep.Posted(posted)
		if q.ep.SignalDue() {
			q.sq.Newest().Signal()
			q.ep.Signaled(nil)
		}
	}
	q.batching, q.direct = false, direct
	q.ep.EndBatch()
	return n, err
}

func (q *queuePair) postOne(op *uct.BatchOp) error {
	switch {
	case op.Op == uct.OpPutZcopy:
		return q.PutZcopy(op.Data, op.Region, op.Key, op.Offset, nil)
	case op.Op == uct.OpAtomicPost && op.Atomic.Size == 8:
		return q.AtomicPost64(op.Atomic.Op, op.Atomic.Value, op.Key, op.Offset)
	}
	return q.host.Post(op)
}

// encodeAms encodes the leading operations that AmShort would, and returns how
// many.
func (q *queuePair) encodeAms(ops []uct.BatchOp) (n int) {
	bytes := 0
	for ; n < len(ops); n++ {
		op := &ops[n]
		payload := op.Data
		if op.Op != uct.OpAmShort || !q.takesAm(op.ID, payload) {
			break
		}
		bytes += len(payload)
		b := q.sq.Claim(mlx5hw.OpSend, amPayloadOffset+len(payload), mlx5hw.Solicited)
		b[1].SetInline(rc.HeaderSize+uct.AmHeaderSize+len(payload), q.ep.NextHeader(op.ID))
		b[1][1] = op.Header
		b.Fill(amPayloadOffset, payload)
	}
	q.host.CountAll(uct.OpAmShort, n, n*uct.AmHeaderSize+bytes)
	return n
}

// encodePuts is encodeAms for PutShort.
func (q *queuePair) encodePuts(ops []uct.BatchOp) (n int) {
	bytes := 0
	for ; n < len(ops); n++ {
		op := &ops[n]
		data, key, offset := op.Data, op.Key, op.Offset
		if op.Op != uct.OpPutShort || !q.takesPut(data, key, offset) {
			break
		}
		bytes += len(data)
		b := q.sq.Claim(mlx5hw.OpWrite, putDataOffset+len(data), 0)
		b[1].SetRemote(key.Binding().Base+offset, key.Binding().Key)
		b[2].SetInline(len(data), 0)
		b.Fill(putDataOffset, data)
	}
	q.host.CountAll(uct.OpPutShort, n, bytes)
	return n
}

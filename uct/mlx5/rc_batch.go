package mlx5

import (
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// PostBatch encodes each run of short operations in a loop that makes no call,
// and accounts for the run at once. The loops repeat the encoding lines of
// AmShort and PutShort because together those are too long to inline.
func (q *queuePair) PostBatch(ops []uct.BatchOp) (n int, err error) {
	direct := q.direct
	q.batching, q.direct = true, false
	q.ep.DeferRings()
	for n < len(ops) && err == nil {
		run, posted := ops[n:min(len(ops), n+max(q.ep.Run(), 0))], 0
		switch ops[n].Op {
		case uct.OpAmShort:
			posted = q.encodeAms(run)
		case uct.OpPutShort:
			posted = q.encodePuts(run)
		}
		if posted == 0 {
			err = q.postOne(&ops[n])
			if err == nil {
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
	q.ep.RingDeferred()
	return n, err
}

func (q *queuePair) postOne(op *uct.BatchOp) error {
	switch {
	case op.Op == uct.OpAmShort:
		return q.AmShort(op.ID, op.Header, op.Data)
	case op.Op == uct.OpPutShort:
		return q.PutShort(op.Data, op.Key, op.Offset)
	case op.Op == uct.OpGetZcopy:
		return q.GetZcopy(op.Data, op.Region, op.Key, op.Offset, nil)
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
		b[1].SetInline(rcproto.HeaderSize+uct.AmHeaderSize+len(payload), q.ep.NextHeader(op.ID))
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
		b[1].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
		b[2].SetInline(len(data), 0)
		b.Fill(putDataOffset, data)
	}
	q.host.CountAll(uct.OpPutShort, n, bytes)
	return n
}

package mlx5

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// PostBatch encodes each run of like operations in a loop that makes no call,
// and accounts for the run at once. The loops repeat the encoding lines of
// the single operations because together those are too long to inline.
func (q *queuePair) PostBatch(ops []uct.BatchOp) (n int, err error) {
	direct := q.direct
	q.batching, q.direct = true, false
	q.ep.DeferRings()
	for n < len(ops) && err == nil {
		run, posted, bytes := ops[n:min(len(ops), n+max(q.ep.Run(), 0))], 0, 0
		switch ops[n].Op {
		case uct.OpAmShort:
			posted = q.encodeAms(run)
		case uct.OpPutShort:
			posted = q.encodePuts(run)
		case uct.OpPutZcopy, uct.OpGetZcopy:
			posted, bytes = q.encodeTransfers(run)
		}
		if posted == 0 {
			err = q.postOne(&ops[n])
			if err == nil {
				n++
			}
			continue
		}
		gets := ops[n].Op == uct.OpGetZcopy
		n += posted
		q.ep.Posted(posted)
		if q.ep.SignalDue() || gets {
			q.sq.Newest().Signal()
			q.ep.Signaled(nil)
		}
		if gets {
			q.ep.Reading(bytes, nil)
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

// encodeTransfers is encodeAms for PutZcopy or GetZcopy, whichever comes first, with the
// first one's region and key. It also returns their bytes.
func (q *queuePair) encodeTransfers(ops []uct.BatchOp) (n, bytes int) {
	if len(ops) == 0 {
		return 0, 0
	}
	first, opcode := &ops[0], mlx5hw.OpWrite
	buf, region, key := first.Data, first.Region, first.Key
	allowed := q.host.CanSend(buf, region) && q.host.CanPut(key, first.Offset, len(buf))
	if first.Op == uct.OpGetZcopy {
		allowed, opcode = q.ep.CanRead() && q.host.CanReceive(buf, region) && q.host.CanGet(key, first.Offset, len(buf)), mlx5hw.OpRead
	}
	if !allowed || len(buf) == 0 {
		return 0, 0
	}
	// Only the bounds are left to check for each.
	local, remote := driver.RegionOf(region), &driver.KeyOf(key).Binding
	size := uint64(key.Len())
	for ; n < len(ops); n++ {
		op := &ops[n]
		at, length, offset := mem.Addr(op.Data), uint64(len(op.Data)), op.Offset
		if op.Op != first.Op || op.Region != first.Region || op.Key != first.Key || uint(length-1) >= q.maxTransfer ||
			at < local.Start || at+length > local.End || offset > size || offset+length > size {
			break
		}
		bytes += int(length)
		b := q.sq.Claim(opcode, 3*mlx5hw.SegmentSize, 0)
		b[1].SetSwappedRemote(remote.Base+offset, remote.SwappedKey)
		b[2].SetSwappedData(at+local.Registration.Shift, uint32(length), local.Registration.SwappedKey)
	}
	q.host.CountAll(first.Op, n, bytes)
	return n, bytes
}

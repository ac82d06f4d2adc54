package mlx5

import (
	"encoding/binary"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// This file is the driver.FastPath: the commonest operations go from the user to the
// doorbell in one call frame, or two if their WQE is longer than a block. It decides nothing itself. The checks
// are uct's, the credits rc's and the encoders mlx5hw's, and whatever they do
// not allow takes the general path.
//
// Its shape follows the compiler. Each helper is small enough to inline, and any
// real call comes last, where no register needs saving. After a change here, run
// test/instructions.

// Where the caller's bytes start in a block.
const (
	amPayloadOffset = mlx5hw.SegmentSize + mlx5hw.InlineHeaderSize + rcproto.HeaderSize + uct.AmHeaderSize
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
	ep := q.ep
	if !q.takesAm(id, payload) || !ep.Ready() {
		return q.longAmShort(id, header, payload)
	}
	q.host.Count(uct.OpAmShort, uct.AmHeaderSize+len(payload))
	ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpSend, amPayloadOffset+len(payload), mlx5hw.Solicited)
	b[1].SetInline(rcproto.HeaderSize+uct.AmHeaderSize+len(payload), ep.NextHeader(id))
	b[1][1] = header
	b.Fill(amPayloadOffset, payload)
	if ep.SignalDue() || !q.direct {
		return q.finish(b, nil)
	}
	mlx5hw.RingDirect(&q.sq, b)
	return nil
}

//go:nosplit
func (q *queuePair) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	ep := q.ep
	if !q.takesPut(data, key, offset) || !ep.Ready() {
		return q.longPutShort(data, key, offset)
	}
	q.host.Count(uct.OpPutShort, len(data))
	ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpWrite, putDataOffset+len(data), 0)
	b[1].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[2].SetInline(len(data), 0)
	b.Fill(putDataOffset, data)
	if ep.SignalDue() || !q.direct {
		return q.finish(b, nil)
	}
	mlx5hw.RingDirect(&q.sq, b)
	return nil
}

//go:nosplit
func (q *queuePair) PutZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep := q.ep
	if !ep.Ready() || !q.host.CanSend(buf, region) || uint(len(buf)-1) >= q.maxTransfer || !q.host.CanPut(key, offset, len(buf)) {
		return q.general.PutZcopy(buf, region, key, offset, comp)
	}
	q.host.Count(uct.OpPutZcopy, len(buf))
	ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpWrite, 3*mlx5hw.SegmentSize, 0)
	b[1].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	local := &driver.RegionOf(region).Registration
	b[2].SetSwappedData(mem.Addr(buf)+local.Shift, uint32(len(buf)), local.SwappedKey)
	if ep.SignalDue() || !q.direct || comp != nil {
		return q.finish(b, comp)
	}
	mlx5hw.RingDirect(&q.sq, b)
	return nil
}

func (q *queuePair) GetZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep := q.ep
	if !ep.Ready() || !ep.CanRead() || !q.host.CanReceive(buf, region) || !q.host.CanGet(key, offset, len(buf)) ||
		uint(len(buf)-1) >= q.maxTransfer {
		return q.general.GetZcopy(buf, region, key, offset, comp)
	}
	q.host.Count(uct.OpGetZcopy, len(buf))
	ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpRead, 3*mlx5hw.SegmentSize, mlx5hw.Signaled)
	b[1].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	local := &driver.RegionOf(region).Registration
	b[2].SetSwappedData(mem.Addr(buf)+local.Shift, uint32(len(buf)), local.SwappedKey)
	ep.SignaledEarly()
	if ep.SignalDue() || !q.direct {
		_ = q.finish(b, nil)
	} else {
		mlx5hw.RingDirect(&q.sq, b)
	}
	ep.Reading(len(buf), comp)
	return nil
}

//go:nosplit
func (q *queuePair) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	ep := q.ep
	const size = 8
	if op != uct.AtomicAdd || !q.hasAdd || !q.host.CanAtomic(key, offset, size) || !ep.Ready() {
		return q.general.AtomicPost64(op, value, key, offset)
	}
	q.host.Count(uct.OpAtomicPost, size)
	ep.Posted(1)
	b := q.sq.Claim(mlx5hw.OpFetchAdd, mlx5hw.BlockSize, 0)
	b[1].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[2].SetOperands(value, 0)
	b[3].SetData(ep.Sink().Addr, size, ep.Sink().Key)
	if ep.SignalDue() || !q.direct {
		return q.finish(b, nil)
	}
	mlx5hw.RingDirect(&q.sq, b)
	return nil
}

// AtomicFetch64 waits a round trip anyway, so it takes the general path.
func (q *queuePair) AtomicFetch64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	return q.general.AtomicFetch64(op, value, key, offset, result, comp)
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

// takesLong reports whether an inline WQE of size bytes may go unsignaled.
func (q *queuePair) takesLong(size int) bool {
	return size <= maxBlocks*mlx5hw.BlockSize && q.ep.Run() > maxBlocks
}

func (q *queuePair) longAmShort(id uct.AmID, header uint64, payload []byte) error {
	if !q.takesAm(id, nil) || !q.takesLong(amPayloadOffset+len(payload)) {
		return q.general.AmShort(id, header, payload)
	}
	b, blocks := q.sq.ClaimInline(mlx5hw.OpSend, amPayloadOffset, payload, mlx5hw.Solicited)
	b[1].SetInline(rcproto.HeaderSize+uct.AmHeaderSize+len(payload), q.ep.NextHeader(id))
	b[1][1] = header
	q.host.Count(uct.OpAmShort, uct.AmHeaderSize+len(payload))
	return q.finishLong(blocks)
}

func (q *queuePair) longPutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	const lead = 4 // the bytes that share a word with the inline length
	if len(data) < lead || !q.host.CanPut(key, offset, len(data)) || !q.takesLong(putDataOffset+len(data)) {
		return q.general.PutShort(data, key, offset)
	}
	b, blocks := q.sq.ClaimInline(mlx5hw.OpWrite, putDataOffset+lead, data[lead:], 0)
	b[1].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[2].SetInline(len(data), binary.LittleEndian.Uint32(data))
	q.host.Count(uct.OpPutShort, len(data))
	return q.finishLong(blocks)
}

func (q *queuePair) finishLong(blocks int) error {
	q.ep.Posted(blocks)
	if !q.batching {
		q.sq.Ring()
	}
	return nil
}

package mlx5

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A globalPath is an initiator's driver.FastPath towards a global address, as all are on
// RoCE. That fills an entry's first block, and the operation has the second. The lines
// of dc_fastpath.go are repeated, because a choice between the two would not inline.
type globalPath initiator

// Where the caller's bytes start in the second block.
const (
	globalAmOffset  = amPayloadOffset - mlx5hw.SegmentSize
	globalPutOffset = putDataOffset - mlx5hw.SegmentSize
)

//go:nosplit
func (in *globalPath) AmShort(id uct.AmID, header uint64, payload []byte) error {
	ep := in.ep
	if id >= uct.NumAmIDs || len(payload) > mlx5hw.BlockSize-globalAmOffset || !ep.HasCredit() || !ep.Ready() {
		return in.general.AmShort(id, header, payload)
	}
	in.host.Count(uct.OpAmShort, uct.AmHeaderSize+len(payload))
	ep.Posted(2)
	first := in.sq.Claim(mlx5hw.OpSendImm, mlx5hw.BlockSize+globalAmOffset+len(payload), dcSendFlags)
	first.SetImmediate(in.peer)
	first.SetAddress(&in.vector)
	b := in.sq.ClaimSecond()
	b[0].SetInline(rcproto.HeaderSize+uct.AmHeaderSize+len(payload), ep.NextHeader(id))
	b[0][1] = header
	b.Fill(globalAmOffset, payload)
	mlx5hw.RingTwo(&in.sq, first, b)
	return nil
}

//go:nosplit
func (in *globalPath) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	ep := in.ep
	if uint(len(data)-1) >= mlx5hw.BlockSize-globalPutOffset || !in.host.CanPut(key, offset, len(data)) || !ep.Ready() {
		return in.general.PutShort(data, key, offset)
	}
	in.host.Count(uct.OpPutShort, len(data))
	ep.Posted(2)
	first := in.sq.Claim(mlx5hw.OpWrite, mlx5hw.BlockSize+globalPutOffset+len(data), mlx5hw.Signaled)
	first.SetAddress(&in.vector)
	b := in.sq.ClaimSecond()
	b[0].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[1].SetInline(len(data), 0)
	b.Fill(globalPutOffset, data)
	mlx5hw.RingTwo(&in.sq, first, b)
	return nil
}

//go:nosplit
func (in *globalPath) PutZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep := in.ep
	if !ep.Ready() || !in.host.CanSend(buf, region) || uint(len(buf)-1) >= in.maxTransfer || !in.host.CanPut(key, offset, len(buf)) {
		return in.general.PutZcopy(buf, region, key, offset, comp)
	}
	in.host.Count(uct.OpPutZcopy, len(buf))
	ep.Posted(2)
	first := in.sq.Claim(mlx5hw.OpWrite, mlx5hw.BlockSize+2*mlx5hw.SegmentSize, mlx5hw.Signaled)
	first.SetAddress(&in.vector)
	b := in.sq.ClaimSecond()
	b[0].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	local := &driver.RegionOf(region).Registration
	b[1].SetSwappedData(mem.Addr(buf)+local.Shift, uint32(len(buf)), local.SwappedKey)
	if comp != nil {
		return in.finish(first, b, comp)
	}
	mlx5hw.RingTwo(&in.sq, first, b)
	return nil
}

// finish rings for a post that ends comp.
func (in *globalPath) finish(first, second *mlx5hw.Block, comp *ucs.Completion) error {
	mlx5hw.RingTwo(&in.sq, first, second)
	in.ep.Signaled(comp)
	return nil
}

func (in *globalPath) GetZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep := in.ep
	if !ep.Ready() || !ep.CanRead() || !in.host.CanReceive(buf, region) || !in.host.CanGet(key, offset, len(buf)) ||
		uint(len(buf)-1) >= in.maxTransfer {
		return in.general.GetZcopy(buf, region, key, offset, comp)
	}
	in.host.Count(uct.OpGetZcopy, len(buf))
	ep.Posted(2)
	first := in.sq.Claim(mlx5hw.OpRead, mlx5hw.BlockSize+2*mlx5hw.SegmentSize, mlx5hw.Signaled)
	first.SetAddress(&in.vector)
	b := in.sq.ClaimSecond()
	b[0].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	local := &driver.RegionOf(region).Registration
	b[1].SetSwappedData(mem.Addr(buf)+local.Shift, uint32(len(buf)), local.SwappedKey)
	mlx5hw.RingTwo(&in.sq, first, b)
	ep.Reading(len(buf), comp)
	return nil
}

//go:nosplit
func (in *globalPath) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	ep := in.ep
	const size = 8
	if op != uct.AtomicAdd || !in.hasAdd || !in.host.CanAtomic(key, offset, size) || !ep.Ready() {
		return in.general.AtomicPost64(op, value, key, offset)
	}
	in.host.Count(uct.OpAtomicPost, size)
	ep.Posted(2)
	first := in.sq.Claim(mlx5hw.OpFetchAdd, mlx5hw.BlockSize+3*mlx5hw.SegmentSize, mlx5hw.Signaled)
	first.SetAddress(&in.vector)
	b := in.sq.ClaimSecond()
	b[0].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[1].SetOperands(value, 0)
	b[2].SetData(ep.Sink().Addr, size, ep.Sink().Key)
	mlx5hw.RingTwo(&in.sq, first, b)
	return nil
}

func (in *globalPath) AtomicFetch64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	return in.general.AtomicFetch64(op, value, key, offset, result, comp)
}

func (in *globalPath) PostBatch(ops []uct.BatchOp) (int, error) { return in.general.PostBatch(ops) }

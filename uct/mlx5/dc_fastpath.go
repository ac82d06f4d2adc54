package mlx5

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// This file is the driver.FastPath of an endpoint during its turn on an initiator. It is
// shaped as rc_fastpath.go, for the same reasons. With a compact address an entry is
// one segment longer than on RC. dc_globalpath.go has the longer addresses.

// Where the caller's bytes start in a block, after a compact address.
const (
	dcAmOffset  = amPayloadOffset + mlx5hw.SegmentSize
	dcPutOffset = putDataOffset + mlx5hw.SegmentSize
)

const dcSendFlags = mlx5hw.Signaled | mlx5hw.Solicited

// fastPath returns the one for the owner's address, or nil.
func (in *initiator) fastPath() driver.FastPath {
	switch {
	case !in.pool.dev.register.Direct():
		return nil
	case in.vector.Compact():
		return in
	}
	return (*globalPath)(in)
}

//go:nosplit
func (in *initiator) AmShort(id uct.AmID, header uint64, payload []byte) error {
	ep := in.ep
	if id >= uct.NumAmIDs || len(payload) > mlx5hw.BlockSize-dcAmOffset || !ep.HasCredit() || !ep.Ready() {
		return in.general.AmShort(id, header, payload)
	}
	in.host.Count(uct.OpAmShort, uct.AmHeaderSize+len(payload))
	ep.Posted(1)
	b := in.sq.Claim(mlx5hw.OpSendImm, dcAmOffset+len(payload), dcSendFlags)
	b.SetImmediate(in.peer)
	b[1] = in.vector[0]
	b[2].SetInline(rcproto.HeaderSize+uct.AmHeaderSize+len(payload), ep.NextHeader(id))
	b[2][1] = header
	b.Fill(dcAmOffset, payload)
	mlx5hw.RingDirect(&in.sq, b)
	return nil
}

//go:nosplit
func (in *initiator) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	ep := in.ep
	if uint(len(data)-1) >= mlx5hw.BlockSize-dcPutOffset || !in.host.CanPut(key, offset, len(data)) || !ep.Ready() {
		return in.general.PutShort(data, key, offset)
	}
	in.host.Count(uct.OpPutShort, len(data))
	ep.Posted(1)
	b := in.sq.Claim(mlx5hw.OpWrite, dcPutOffset+len(data), mlx5hw.Signaled)
	b[1] = in.vector[0]
	b[2].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[3].SetInline(len(data), 0)
	b.Fill(dcPutOffset, data)
	mlx5hw.RingDirect(&in.sq, b)
	return nil
}

//go:nosplit
func (in *initiator) PutZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep := in.ep
	if !ep.Ready() || !in.host.CanSend(buf, region) || uint(len(buf)-1) >= in.maxTransfer || !in.host.CanPut(key, offset, len(buf)) {
		return in.general.PutZcopy(buf, region, key, offset, comp)
	}
	in.host.Count(uct.OpPutZcopy, len(buf))
	ep.Posted(1)
	b := in.sq.Claim(mlx5hw.OpWrite, mlx5hw.BlockSize, mlx5hw.Signaled)
	b[1] = in.vector[0]
	b[2].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	local := &driver.RegionOf(region).Registration
	b[3].SetSwappedData(mem.Addr(buf)+local.Shift, uint32(len(buf)), local.SwappedKey)
	if comp != nil {
		return in.finish(comp)
	}
	mlx5hw.RingDirect(&in.sq, b)
	return nil
}

// finish rings for a post that ends comp.
func (in *initiator) finish(comp *ucs.Completion) error {
	in.sq.Ring()
	in.ep.Signaled(comp)
	return nil
}

func (in *initiator) GetZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep := in.ep
	if !ep.Ready() || !ep.CanRead() || !in.host.CanReceive(buf, region) || !in.host.CanGet(key, offset, len(buf)) ||
		uint(len(buf)-1) >= in.maxTransfer {
		return in.general.GetZcopy(buf, region, key, offset, comp)
	}
	in.host.Count(uct.OpGetZcopy, len(buf))
	ep.Posted(1)
	b := in.sq.Claim(mlx5hw.OpRead, mlx5hw.BlockSize, mlx5hw.Signaled)
	b[1] = in.vector[0]
	b[2].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	local := &driver.RegionOf(region).Registration
	b[3].SetSwappedData(mem.Addr(buf)+local.Shift, uint32(len(buf)), local.SwappedKey)
	mlx5hw.RingDirect(&in.sq, b)
	ep.Reading(len(buf), comp)
	return nil
}

//go:nosplit
func (in *initiator) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	ep := in.ep
	const size = 8
	if op != uct.AtomicAdd || !in.hasAdd || !in.host.CanAtomic(key, offset, size) || !ep.Ready() {
		return in.general.AtomicPost64(op, value, key, offset)
	}
	in.host.Count(uct.OpAtomicPost, size)
	ep.Posted(2)
	first := in.sq.Claim(mlx5hw.OpFetchAdd, mlx5hw.BlockSize+mlx5hw.SegmentSize, mlx5hw.Signaled)
	first[1] = in.vector[0]
	first[2].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	first[3].SetOperands(value, 0)
	b := in.sq.ClaimSecond()
	b[0].SetData(ep.Sink().Addr, size, ep.Sink().Key)
	mlx5hw.RingTwo(&in.sq, first, b)
	return nil
}

func (in *initiator) AtomicFetch64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	return in.general.AtomicFetch64(op, value, key, offset, result, comp)
}

func (in *initiator) PostBatch(ops []uct.BatchOp) (int, error) { return in.general.PostBatch(ops) }

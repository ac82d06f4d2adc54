package mlx5

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// PostBatch rings one doorbell for all. Where entries have no address, a run of like
// operations that take a block each is encoded straight into the ring, in a loop that
// makes no call, and is accounted for at once.
func (s *sender) PostBatch(ops []uct.BatchOp) (n int, err error) {
	s.sq.DeferRings(true)
	s.ep.DeferRings()
	for n < len(ops) && err == nil {
		run, posted, bytes := ops[n:min(len(ops), n+max(s.ep.Run(), 0))], 0, 0
		switch op := ops[n].Op; {
		case s.addressed:
		case op == uct.OpAmShort:
			posted = s.encodeAms(run)
		case op == uct.OpPutShort:
			posted = s.encodePuts(run)
		case op == uct.OpPutZcopy || op == uct.OpGetZcopy:
			posted, bytes = s.encodeTransfers(run)
		}
		if posted == 0 {
			err = s.postOne(&ops[n])
			if err == nil {
				n++
			}
			continue
		}
		s.endRun(ops[n].Op, posted, bytes)
		n += posted
	}
	s.sq.DeferRings(false)
	s.ep.RingDeferred()
	return n, err
}

// endRun accounts for a run of operations that have been encoded.
func (s *sender) endRun(op uct.Op, posted, bytes int) {
	s.ep.Posted(posted)
	if s.ep.SignalDue() || op == uct.OpGetZcopy {
		s.sq.Newest().Signal()
		s.ep.Signaled(nil)
	}
	if op == uct.OpGetZcopy {
		s.ep.Reading(bytes, nil)
	}
}

func (s *sender) postOne(op *uct.BatchOp) error {
	switch {
	case op.Op == uct.OpAmShort:
		return s.AmShort(op.ID, op.Header, op.Data)
	case op.Op == uct.OpPutShort:
		return s.PutShort(op.Data, op.Key, op.Offset)
	case op.Op == uct.OpGetZcopy:
		return s.GetZcopy(op.Data, op.Region, op.Key, op.Offset, nil)
	case op.Op == uct.OpPutZcopy:
		return s.PutZcopy(op.Data, op.Region, op.Key, op.Offset, nil)
	case op.Op == uct.OpAtomicPost && op.Atomic.Size == 8:
		return s.AtomicPost64(op.Atomic.Op, op.Atomic.Value, op.Key, op.Offset)
	}
	return s.host.Post(op)
}

// Where the caller's bytes start in a block whose entry has no address.
const (
	amBlockOffset  = mlx5hw.SegmentSize + amPayloadOffset
	putBlockOffset = mlx5hw.SegmentSize + putDataOffset
)

// encodeAms encodes the leading operations that AmShort would post in one block, and
// returns how many.
func (s *sender) encodeAms(ops []uct.BatchOp) (n int) {
	bytes := 0
	for ; n < len(ops); n++ {
		op := &ops[n]
		payload := op.Data
		if op.Op != uct.OpAmShort || op.ID >= uct.NumAmIDs || len(payload) > mlx5hw.BlockSize-amBlockOffset || !s.ep.HasCredit() {
			break
		}
		bytes += len(payload)
		b := s.sq.Claim(mlx5hw.OpSend, amBlockOffset+len(payload), mlx5hw.Solicited)
		b[1].SetInline(rcproto.HeaderSize+uct.AmHeaderSize+len(payload), s.ep.NextHeader(op.ID))
		b[1][1] = op.Header
		b.Fill(amBlockOffset, payload)
	}
	s.host.CountAll(uct.OpAmShort, n, n*uct.AmHeaderSize+bytes)
	return n
}

// encodePuts is encodeAms for PutShort.
func (s *sender) encodePuts(ops []uct.BatchOp) (n int) {
	bytes := 0
	for ; n < len(ops); n++ {
		op := &ops[n]
		data, key, offset := op.Data, op.Key, op.Offset
		if op.Op != uct.OpPutShort || uint(len(data)-1) >= mlx5hw.BlockSize-putBlockOffset || !s.host.CanPut(key, offset, len(data)) {
			break
		}
		bytes += len(data)
		b := s.sq.Claim(mlx5hw.OpWrite, putBlockOffset+len(data), 0)
		b[1].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
		b[2].SetInlineLength(len(data))
		b.Fill(putBlockOffset, data)
	}
	s.host.CountAll(uct.OpPutShort, n, bytes)
	return n
}

// admitTransfer reports whether a PutZcopy or GetZcopy can start a run, and with what opcode.
func (s *sender) admitTransfer(op *uct.BatchOp) (_ mlx5hw.Opcode, allowed bool) {
	n := len(op.Data)
	if op.Op == uct.OpGetZcopy {
		return mlx5hw.OpRead, n > 0 && s.ep.CanRead() && s.host.CanReceive(op.Data, op.Region) && s.host.CanGet(op.Key, op.Offset, n)
	}
	return mlx5hw.OpWrite, n > 0 && s.host.CanSend(op.Data, op.Region) && s.host.CanPut(op.Key, op.Offset, n)
}

// encodeTransfers is encodeAms for PutZcopy or GetZcopy, whichever comes first, with the
// first one's region and key. It also returns their bytes.
func (s *sender) encodeTransfers(ops []uct.BatchOp) (n, bytes int) {
	if len(ops) == 0 {
		return 0, 0
	}
	first := &ops[0]
	region, key := first.Region, first.Key
	opcode, allowed := s.admitTransfer(first)
	if !allowed {
		return 0, 0
	}
	// Only the bounds are left to check for each.
	local, remote := driver.RegionOf(region), &driver.KeyOf(key).Binding
	size := uint64(key.Len())
	for ; n < len(ops); n++ {
		op := &ops[n]
		at, length, offset := mem.Addr(op.Data), uint64(len(op.Data)), op.Offset
		if op.Op != first.Op || op.Region != first.Region || op.Key != first.Key || uint(length-1) >= s.maxTransfer ||
			at < local.Start || at+length > local.End || offset > size || offset+length > size {
			break
		}
		bytes += int(length)
		b := s.sq.Claim(opcode, 3*mlx5hw.SegmentSize, 0)
		b[1].SetSwappedRemote(remote.Base+offset, remote.SwappedKey)
		b[2].SetSwappedData(at+local.Registration.Shift, uint32(length), local.Registration.SwappedKey)
	}
	s.host.CountAll(first.Op, n, bytes)
	return n, bytes
}

package mlx5

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A sender is a send queue, and the driver.FastPath of the endpoint that it serves: an RC
// endpoint for good, or a DC endpoint during its turn. The commonest operations go from the
// user to the doorbell in one call frame. It decides nothing itself. The checks are uct's,
// the credits rc's and the encoders mlx5hw's, and whatever they do not allow takes the
// general path.
//
// Its shape follows the compiler. Each helper is small enough to inline, and any
// real call comes last, where no register needs saving. After a change here, run
// test/instructions.
type sender struct {
	sq      mlx5hw.TemplateQueue
	ep      *rcproto.Endpoint
	host    *driver.EndpointHost
	general driver.CopyPath

	amShort, putShort, putZcopy, getZcopy, add mlx5hw.Form
	sink                                       mlx5hw.Segment // where the reply to an add goes

	maxAmPayload        int
	maxPut, maxTransfer uint
	hasAdd              bool // the device has 64-bit fetch-and-add
	addressed           bool // the entries have an address vector, as on DC

	tail   uint16 // the counter of the oldest entry that has not completed
	broken bool   // an error has completed, so what follows is only flushed
}

// Where the caller's bytes start in the body of an entry.
const (
	amPayloadOffset = mlx5hw.InlineHeaderSize + rcproto.HeaderSize + uct.AmHeaderSize
	putDataOffset   = mlx5hw.SegmentSize + mlx5hw.InlineHeaderSize
)

// attach takes over a queue that is new, or as good as new.
func (s *sender) attach(ring mlx5hw.Ring, number uint32, register *mlx5hw.Register, limits rcproto.Limits) {
	s.sq.Init(ring, number, register)
	s.tail, s.broken, s.addressed = s.sq.Head(), false, limits.Dynamic
	s.maxAmPayload = limits.MaxInlineSend - rcproto.HeaderSize - uct.AmHeaderSize
	s.maxPut, s.maxTransfer = uint(limits.MaxInlineWrite), uint(limits.MaxTransfer)
	s.hasAdd = limits.Atomic64&(1<<uct.AtomicAdd) != 0
}

// serve makes s the fast path of ep. Its messages go by the opcode send with the immediate
// imm, and all its entries have flags.
func (s *sender) serve(ep *rcproto.Endpoint, send mlx5hw.Opcode, imm uint32, flags mlx5hw.Flags) {
	s.ep, s.host, s.general = ep, ep.Host(), ep.Host().General()
	s.amShort = s.sq.Form(send, flags|mlx5hw.Solicited, imm, amPayloadOffset)
	s.putShort = s.sq.Form(mlx5hw.OpWrite, flags, 0, putDataOffset)
	s.putZcopy = s.sq.Form(mlx5hw.OpWrite, flags, 0, 2*mlx5hw.SegmentSize)
	s.getZcopy = s.sq.Form(mlx5hw.OpRead, mlx5hw.Signaled, 0, 2*mlx5hw.SegmentSize)
	s.add = s.sq.Form(mlx5hw.OpFetchAdd, flags, 0, 3*mlx5hw.SegmentSize)
	s.sink.SetData(ep.Sink().Addr, ep.Sink().Length, ep.Sink().Key)
	s.useFastPath(true)
}

func (s *sender) useFastPath(use bool) {
	if use && mlx5hw.CanPost() {
		s.host.UseFastPath(s)
	} else {
		s.host.UseFastPath(nil)
	}
}

//go:nosplit
func (s *sender) AmShort(id uct.AmID, header uint64, payload []byte) error {
	ep := s.ep
	if len(payload) > s.maxAmPayload || id >= uct.NumAmIDs || !ep.HasCredit() || !ep.Ready() {
		return s.general.AmShort(id, header, payload)
	}
	b := s.sq.Start(&s.amShort)
	ep.Posted(s.sq.Extend(&s.amShort, len(payload)))
	s.host.Count(uct.OpAmShort, uct.AmHeaderSize+len(payload))
	b[0].SetInline(rcproto.HeaderSize+uct.AmHeaderSize+len(payload), ep.NextHeader(id))
	b[0][1] = header
	if ep.SignalDue() || len(payload) >= mlx5hw.LongData {
		return s.postInline(b, amPayloadOffset, payload)
	}
	b.Fill(amPayloadOffset, payload)
	mlx5hw.Post(&s.sq)
	return nil
}

//go:nosplit
func (s *sender) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	ep := s.ep
	if uint(len(data)-1) >= s.maxPut || !s.host.CanPut(key, offset, len(data)) || !ep.Ready() {
		return s.general.PutShort(data, key, offset)
	}
	s.host.Count(uct.OpPutShort, len(data))
	b := s.sq.Start(&s.putShort)
	ep.Posted(s.sq.Extend(&s.putShort, len(data)))
	b[0].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[1].SetInlineLength(len(data))
	if ep.SignalDue() || len(data) >= mlx5hw.LongData {
		return s.postInline(b, putDataOffset, data)
	}
	b.Fill(putDataOffset, data)
	mlx5hw.Post(&s.sq)
	return nil
}

//go:nosplit
func (s *sender) PutZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep := s.ep
	if !s.host.CanSend(buf, region) || uint(len(buf)-1) >= s.maxTransfer || !s.host.CanPut(key, offset, len(buf)) || !ep.Ready() {
		return s.general.PutZcopy(buf, region, key, offset, comp)
	}
	s.host.Count(uct.OpPutZcopy, len(buf))
	ep.Posted(s.putZcopy.Blocks)
	b, local := s.sq.Start(&s.putZcopy), &driver.RegionOf(region).Registration
	b[0].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[1].SetSwappedData(mem.Addr(buf)+local.Shift, uint32(len(buf)), local.SwappedKey)
	if ep.SignalDue() || comp != nil {
		return s.postSignaled(comp)
	}
	mlx5hw.Post(&s.sq)
	return nil
}

func (s *sender) GetZcopy(buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	ep := s.ep
	if !ep.Ready() || !ep.CanRead() || !s.host.CanReceive(buf, region) || !s.host.CanGet(key, offset, len(buf)) ||
		uint(len(buf)-1) >= s.maxTransfer {
		return s.general.GetZcopy(buf, region, key, offset, comp)
	}
	s.host.Count(uct.OpGetZcopy, len(buf))
	ep.Posted(s.getZcopy.Blocks)
	b, local := s.sq.Start(&s.getZcopy), &driver.RegionOf(region).Registration
	b[0].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[1].SetSwappedData(mem.Addr(buf)+local.Shift, uint32(len(buf)), local.SwappedKey)
	ep.SignaledEarly()
	if ep.SignalDue() {
		_ = s.postSignaled(nil)
	} else {
		mlx5hw.Post(&s.sq)
	}
	ep.Reading(len(buf), comp)
	return nil
}

//go:nosplit
func (s *sender) AtomicPost64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64) error {
	ep := s.ep
	const size = 8
	if op != uct.AtomicAdd || !s.hasAdd || !s.host.CanAtomic(key, offset, size) || !ep.Ready() {
		return s.general.AtomicPost64(op, value, key, offset)
	}
	s.host.Count(uct.OpAtomicPost, size)
	ep.Posted(s.add.Blocks)
	b := s.sq.Start(&s.add)
	b[0].SetSwappedRemote(driver.KeyOf(key).Binding.Base+offset, driver.KeyOf(key).Binding.SwappedKey)
	b[1].SetOperands(value, 0)
	b[2] = s.sink
	if ep.SignalDue() {
		return s.postSignaled(nil)
	}
	mlx5hw.Post(&s.sq)
	return nil
}

// AtomicFetch64 waits a round trip anyway, so it takes the general path.
func (s *sender) AtomicFetch64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	return s.general.AtomicFetch64(op, value, key, offset, result, comp)
}

// postInline ends a short operation that needs a signal, or whose data is long.
//
//go:nosplit
func (s *sender) postInline(b *mlx5hw.Block, offset int, data []byte) error {
	if s.ep.SignalDue() {
		b.Fill(offset, data)
		return s.postSignaled(nil)
	}
	mlx5hw.PostLong(&s.sq, b.At(offset), data)
	return nil
}

// postSignaled posts the template's entry with a signal, which ends comp.
func (s *sender) postSignaled(comp *ucs.Completion) error {
	s.sq.Signal()
	mlx5hw.Post(&s.sq)
	s.ep.Signaled(comp)
	return nil
}

package devx

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
)

// SRQConfig describes a receive queue that QPs share.
type SRQConfig struct {
	// Entries is rounded up to a power of two, and to at least 2. One entry
	// stays unposted, as the tail of the list.
	Entries int
	// Buffers is how many one receive may scatter to; 0 means 1.
	Buffers int
	// Cyclic makes the device take entries in the order of the ring, rather than
	// follow the link in each. They still start with the link's 16 bytes, and
	// can still complete out of order.
	Cyclic bool
	// PacketSize, if not zero, makes an XRQ a multi-packet queue. Each entry then has 8 or
	// 16 Buffers of this size, a power of two from the MTU to 4096. A message that matches
	// no tag takes one of them, and one CQE, for each of its packets.
	PacketSize int
}

// SRQ is a shared receive queue. The firmware calls a plain one an RMP (receive memory
// pool), and one that also matches tags an XRQ. Its entries start out zeroed, with no
// links.
type SRQ struct {
	object
	Ring
	// Tags is the length of an XRQ's tag list, and 0 for an RMP. One entry stays
	// free, as the tail.
	Tags int

	cq *CQ
}

// Number returns the queue's number.
func (s *SRQ) Number() uint32 { return s.number }

// CreateRMP makes a shared receive queue.
func (pd *PD) CreateRMP(cfg SRQConfig) (*SRQ, error) {
	if cfg.PacketSize != 0 {
		return nil, invalid("only an XRQ can be a multi-packet queue")
	}
	s := new(SRQ)
	return orNil(s, pd.dev.build(&s.object, "RMP", []*object{&pd.object}, func() error {
		in := mlx5ifc.CreateRMPIn(newCommand(mlx5ifc.OpCreateRMP, mlx5ifc.CreateRMPInSize))
		in.Ctx().State().Set(mlx5ifc.RMPStateRdy)
		return s.setUp(pd, cfg, in, in.Ctx().WQ())
	}))
}

// CreateXRQ makes a shared receive queue that matches up to tags receives in
// the device and fetches rendezvous data by itself. Matches and the results of
// list operations go to cq.
//
// The list is changed through [PD.CreateCommandQP]. Each connection also needs
// a QP with no send queue, on which tagged messages arrive: see
// [QPConfig.SendBlocks].
func (pd *PD) CreateXRQ(cfg SRQConfig, tags int, cq *CQ) (*SRQ, error) {
	switch caps := &pd.dev.caps; {
	case caps.MaxTags == 0 || !caps.Rendezvous:
		return nil, invalid("this device does not match tags")
	case tags < 1 || tags > caps.MaxTags:
		return nil, invalid("%d tags; this device takes 1 to %d", tags, caps.MaxTags)
	case cq == nil:
		return nil, invalid("an XRQ needs a CQ")
	case cfg.PacketSize == 0:
	case !caps.MultiPacket:
		return nil, fmt.Errorf("devx: the device's firmware has no multi-packet receive queues: %w", errors.ErrUnsupported)
	case cfg.Buffers != 8 && cfg.Buffers != 16:
		return nil, invalid("%d buffers in an entry of a multi-packet queue, which takes 8 or 16", cfg.Buffers)
	case cfg.PacketSize < 256 || cfg.PacketSize > 4096 || cfg.PacketSize&(cfg.PacketSize-1) != 0:
		return nil, invalid("a PacketSize of %d, which is no power of two from 256 to 4096", cfg.PacketSize)
	}
	s := &SRQ{Tags: mlx5mem.CeilPow2(tags + 1), cq: cq}
	return orNil(s, pd.dev.build(&s.object, "XRQ", []*object{&pd.object, &cq.object}, func() error {
		in := mlx5ifc.CreateXRQIn(newCommand(mlx5ifc.OpCreateXRQ, mlx5ifc.CreateXRQInSize))
		c := in.XRQContext()
		c.Topology().Set(mlx5ifc.XRQTopologyTagMatching)
		c.Offload().Set(mlx5ifc.XRQOffloadRndv)
		c.TagMatchingTopologyContext().LogMatchingListSz().Set(log2(s.Tags))
		c.CQN().Set(cq.number)
		return s.setUp(pd, cfg, in, c.WQ())
	}))
}

// setUp allocates the ring, describes it in wq, and runs the command that wq is
// part of.
func (s *SRQ) setUp(pd *PD, cfg SRQConfig, in []byte, wq mlx5ifc.WQ) error {
	entries, err := ringEntries("shared receive entries", cfg.Entries, s.dev.caps.MaxSRQEntries)
	if err != nil {
		return err
	}
	entries = max(entries, 2)
	stride, err := s.dev.caps.recvStride(mlx5mem.LinkSize, cfg.Buffers)
	if err != nil {
		return err
	}
	m, err := s.allocQueue(entries * stride)
	if err != nil {
		return err
	}
	s.Ring = newRing(m.Buf.Bytes, entries, stride, m.RecvRecord(), uint32(s.dev.wqStart))

	if cfg.Cyclic {
		wq.WQType().Set(mlx5ifc.WQTypeCyclic)
	}
	if cfg.PacketSize != 0 {
		wq.WQType().Set(wq.WQType().Get() | mlx5ifc.WQTypeLinkedListStridingRQ)
		wq.LogWQENumOfStrides().Set((log2(cfg.Buffers) - 9) & 0xf) // four bits with a sign, counted from 512
		wq.LogWQEStrideSize().Set(log2(cfg.PacketSize) - 6)
	}
	wq.PD().Set(pd.number)
	wq.LogWQSz().Set(log2(entries))
	wq.LogWQStride().Set(log2(stride))
	wq.WQUMEMID().Set(m.Buf.ID)
	wq.WQUMEMOffset().Set(m.Buf.Offset)
	wq.DBRUMEMID().Set(m.Record.ID)
	wq.DBRAddr().Set(m.Record.Offset)
	return s.create(in)
}

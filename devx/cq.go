package devx

import (
	"cmp"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
)

// CQConfig describes a completion queue.
type CQConfig struct {
	// Entries is rounded up to a power of two, and to at least 2. A CQ that
	// overruns fails, along with its QPs.
	Entries int
	// EntrySize is 64 or 128 bytes; 0 means 64. The CQE proper is the last 64.
	EntrySize int
	// UAR is the page through which the CQ is armed.
	UAR *UAR
	// Vector chooses the interrupt that reports completions.
	Vector int
}

// CQ is a completion queue. Its entries start out invalid and owned by the
// device.
type CQ struct {
	object
	Ring
}

// Number returns the CQ's number, which arming needs.
func (cq *CQ) Number() uint32 { return cq.number }

// CreateCQ makes a completion queue.
func (d *Device) CreateCQ(cfg CQConfig) (*CQ, error) {
	entries, err := ringEntries("CQ entries", cfg.Entries, d.caps.MaxCQEntries)
	stride := cmp.Or(cfg.EntrySize, 64)
	switch {
	case err != nil:
		return nil, err
	case stride != 64 && stride != 128:
		return nil, invalid("CQ entries of %d bytes; they have 64 or 128", stride)
	case cfg.UAR == nil:
		return nil, invalid("a CQ needs a UAR")
	case cfg.Vector < 0:
		return nil, invalid("negative completion vector %d", cfg.Vector)
	}
	cq := new(CQ)
	return orNil(cq, d.build(&cq.object, "CQ", []*object{&cfg.UAR.object}, func() error {
		return cq.setUp(max(entries, 2), stride, cfg)
	}))
}

func (cq *CQ) setUp(entries, stride int, cfg CQConfig) error {
	eqn, err := cq.dev.driver.EQN(cfg.Vector)
	if err != nil {
		return stepError("query EQ number", err)
	}
	m, err := cq.allocQueue(entries * stride)
	if err != nil {
		return err
	}
	cq.Ring = newRing(m.Buf.Bytes, entries, stride, m.CQRecord(), cq.dev.cqStart)
	mlx5mem.InvalidateCQ(cq.Buf, cq.Entries, cq.Stride, cq.Start)

	in := mlx5ifc.CreateCQIn(newCommand(mlx5ifc.OpCreateCQ, mlx5ifc.CreateCQInSize))
	in.CQUMEMID().Set(m.Buf.ID)
	in.CQUMEMOffset().Set(m.Buf.Offset)
	c := in.CQContext()
	c.DBRUMEMID().Set(m.Record.ID)
	c.DBRAddr().Set(m.Record.Offset)
	c.LogCQSize().Set(log2(entries))
	c.CQESz().Set(log2(stride / 64))
	c.UARPage().Set(cfg.UAR.number)
	c.CEQNOrApuElement().Set(eqn)
	return cq.create(in)
}

package mlx5sim

import "github.com/gouct/gouct/internal/mlx5/mlx5ifc"

// eq is an event queue. In process it is only a number.
type eq struct {
	object
	ring    region
	logSize uint8
	uar     uint32
	vector  int
	wanted  uint64 // a bit for each type of event besides completions

	produced, consumed uint32
	armed              bool
}

const eqeSize = 64

func (a *Adapter) createEQ(c *command) {
	in := mlx5ifc.CreateEQIn(c.in)
	eqc := in.EQContextEntry()
	q := &eq{
		logSize: uint8(eqc.LogEQSize().Get()), uar: eqc.UARPage().Get(),
		vector: int(eqc.Intr().Get()), wanted: be.Uint64(in.EventBitmask()),
	}
	c.require(q.logSize <= logMaxCQSize && q.vector < interruptVectors, "2^%d events on vector %d", q.logSize, q.vector)
	a.uars.use(c, q.uar)
	q.ring = c.ring(ringLocation{pages: in.PAS(), logPage: eqc.LogPageSize().Get()}, eqeSize<<q.logSize)
	a.eqs.add(c, q)
}

const interruptVectors = 16

package mlx5sim

import (
	"fmt"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// Enhanced connection establishment (ECE) lets two ends agree on options of the
// vendor's. Software carries a word between them without looking inside: a version
// in the top four bits, and a bit for each option. The options concern packets,
// which the model does not have, so agreeing on them is all that it does.
const (
	eceVersionShift = 28
	eceOptions      = 1<<eceVersionShift - 1
	defaultECE      = 3<<eceVersionShift | 0x2
)

// supportedECE is 0 if the adapter has no ECE.
func (a *Adapter) supportedECE() uint32 {
	switch {
	case a.cfg.NoECE:
		return 0
	case a.cfg.ECE != 0:
		return a.cfg.ECE
	}
	return defaultECE
}

// offerECE answers a new queue pair, if it asks, with all that the adapter has.
func (c *command) offerECE(asked uint32) {
	if asked != 0 {
		mlx5ifc.CreateQPOut(c.out).ECE().Set(c.adapter.supportedECE())
	}
}

// agreeECE gives a queue pair what the adapter has of the options that it asks
// for, and answers with those. Asking for nothing changes nothing.
func (c *command) agreeECE(q *qp, asked uint32) {
	if ours := c.adapter.supportedECE(); asked != 0 && ours != 0 {
		q.ece = min(asked>>eceVersionShift, ours>>eceVersionShift)<<eceVersionShift | asked&ours&eceOptions
		c.note = fmt.Sprintf(" ece=%#x", q.ece)
	}
	mlx5ifc.CreateQPOut(c.out).ECE().Set(q.ece)
}

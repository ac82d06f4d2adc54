package rcproto

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/rc"
)

const (
	// MaxMessage is the size limit of active messages and bcopy operations.
	MaxMessage = 8 << 10
	// bufferSize has room for headers, in whole cache lines.
	bufferSize = MaxMessage + 64

	defaultKeepalive = 5 * time.Second
	minQueue         = 16
	maxQueue         = 1 << 14 // so that 16-bit counters compare safely
)

// Complete returns the configuration with its defaults filled in.
func Complete(c rc.Config) (rc.Config, error) {
	c.SendQueue = cmp.Or(c.SendQueue, 128)
	c.SendCQ = cmp.Or(c.SendCQ, 4096)
	c.SendBuffers = cmp.Or(c.SendBuffers, 64)
	c.ReceiveBuffers = cmp.Or(c.ReceiveBuffers, 255)
	c.Window = cmp.Or(c.Window, (c.ReceiveBuffers+1)/2)
	c.ReadBytes = cmp.Or(c.ReadBytes, 64<<20)
	for _, field := range []struct {
		name            string
		value, min, max int
	}{
		{"SendQueue", c.SendQueue, minQueue, maxQueue},
		{"SendCQ", c.SendCQ, minQueue, 1 << 22},
		{"SendBuffers", c.SendBuffers, 1, 1 << 16},
		{"ReceiveBuffers", c.ReceiveBuffers, 1, 1<<15 - 1},
		{"Window", c.Window, 1, math.MaxInt32},
		{"ReadBytes", c.ReadBytes, 1, math.MaxInt},
	} {
		if field.value < field.min || field.value > field.max {
			return c, fmt.Errorf("%w: rc.Config.%s is %d, outside %d to %d", ucs.ErrInvalid, field.name, field.value, field.min, field.max)
		}
	}
	c.SendQueue, c.SendCQ = 1<<bits.Len(uint(c.SendQueue-1)), 1<<bits.Len(uint(c.SendCQ-1))
	return c, nil
}

package rc

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"time"

	"github.com/gouct/gouct/ucs"
)

// Config sizes an interface. The zero value is right, and locks under 3.5 MiB
// of memory for an interface and, on mlx5, 8 KiB for each endpoint.
type Config struct {
	// SendQueue is the length of each endpoint's send queue, in units, rounded
	// up to a power of two. The default is 128.
	SendQueue int
	// SendCQ is the number of units that all endpoints together may have posted,
	// rounded up to a power of two. The default is 4096.
	SendCQ int
	// SendBuffers is the number of 8 KiB buffers for bcopy operations. The
	// default is 64.
	SendBuffers int
	// ReceiveBuffers is the number of 8 KiB buffers that all endpoints receive
	// into. The default is 255.
	ReceiveBuffers int
	// Window is the number of unhandled active messages that each peer may
	// have. When peers together exceed the receive buffers, their devices wait
	// and retry. The default is half of ReceiveBuffers.
	Window int
	// ReadBytes stops new gets while that many bytes of them are unfinished, so
	// that replies cannot flood the link. The default is 64 MiB.
	ReadBytes int
}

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
func (c Config) Complete() (Config, error) {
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

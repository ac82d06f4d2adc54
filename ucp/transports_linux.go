package ucp

import (
	"maps"
	"slices"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/shm"
	"github.com/gouct/gouct/uct/tcp"
	"github.com/gouct/gouct/uct/verbs"
)

// DefaultTransports returns the transports of a Config that names none, best first.
func DefaultTransports() []uct.Transport {
	queues := fabric.Queues()
	return []uct.Transport{shm.Transport{}, mlx5.Transport{RC: queues}, verbs.Transport{RC: queues}, tcp.Transport{}}
}

// preferDC sets the default transports with dc_mlx5 before rc_mlx5, and gives it what the
// settings say of that.
func (c *Config) preferDC() {
	rc, dc := mlx5.Transport{}.Name(), mlx5.DC{RC: fabric.Queues()}
	c.Transports = DefaultTransports()
	i := slices.IndexFunc(c.Transports, func(t uct.Transport) bool { return t.Name() == rc })
	c.Transports = slices.Insert(c.Transports, i, uct.Transport(dc))
	if devices := c.Devices[rc]; devices != "" && c.Devices[dc.Name()] == "" {
		c.Devices = maps.Clone(c.Devices)
		c.Devices[dc.Name()] = devices
	}
	if slices.Contains(c.Unencrypted, rc) {
		c.Unencrypted = append(slices.Clip(c.Unencrypted), dc.Name())
	}
}

package ucp

import (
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

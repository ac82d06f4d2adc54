package ucp

import (
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
	"github.com/gouct/gouct/uct/shm"
	"github.com/gouct/gouct/uct/tcp"
	"github.com/gouct/gouct/uct/verbs"
)

func defaultTransports() []uct.Transport {
	// Short send queues let a thousand connections fit the usual limit on locked memory.
	queues := rc.Config{SendQueue: 64}
	return []uct.Transport{shm.Transport{}, mlx5.Transport{RC: queues}, verbs.Transport{RC: queues}, tcp.Transport{}}
}

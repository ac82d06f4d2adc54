package ucp

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"time"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// Config holds the settings of a Listener, Dialer or Mesh. The zero value is
// right, and the two ends of a connection need not agree.
type Config struct {
	// Transports are tried in the dialer's order, and TCP ends the search. Nil
	// means shm, rc_mlx5, rc_verbs and tcp.
	Transports []uct.Transport
	// Devices names the device of a transport, by the transport's name. The others
	// take their best one.
	Devices map[string]string
	// Handlers receive active messages, by id. Others are dropped and counted.
	Handlers map[uint16]Handler

	// Window is the most that is held for a peer, in bytes, of each of tagged
	// messages, active messages and the stream. Zero means 1 MiB.
	Window int
	// MaxActive is the longest active message that peers may send. Zero means
	// 16 MiB.
	MaxActive int
	// NoEagerRings keeps busy RDMA peers from putting their short messages into
	// memory that this side polls.
	NoEagerRings bool

	// Workers is how many cores at a time may move the data of a Listener's or
	// Dialer's shm and tcp connections. Zero means GOMAXPROCS, up to 16.
	Workers int

	// Keepalive is how often quiet peers are checked on. Zero is the transport's
	// default, and a negative value turns the checks off.
	Keepalive time.Duration
	// ConnectTimeout bounds setting up a connection. Zero means 20 seconds. A
	// transport gets a fifth of it before the next is tried.
	ConnectTimeout time.Duration
	// CloseTimeout is how long Close waits for the peer to hold everything that was
	// sent. Zero means 10 seconds.
	CloseTimeout time.Duration
	// CancelTimeout is how long a call whose context has ended waits for a peer
	// or device that is using its buffer. After that it breaks the connection to
	// get the buffer back. Zero means 2 seconds.
	CancelTimeout time.Duration

	// Logger, if set, is told of connections made, refused and closed.
	Logger *slog.Logger
}

const (
	tcpName = "tcp"
	// maxWorkers bounds the buffers that a node keeps by default, some MiB for each.
	maxWorkers = 16
)

// spreads reports whether connections over a transport gain from workers of their
// own. On RDMA the device does the copying, and each worker would lock megabytes.
func spreads(transport string) bool { return transport == tcpName || transport == "shm" }

func (c *Config) workers() int { return cmp.Or(c.Workers, min(runtime.GOMAXPROCS(0), maxWorkers)) }

func (c Config) withDefaults() (Config, error) {
	if min(c.ConnectTimeout, c.CloseTimeout, c.CancelTimeout) < 0 {
		return c, fmt.Errorf("%w: a timeout cannot be negative", ucs.ErrInvalid)
	}
	if c.Workers < 0 {
		return c, fmt.Errorf("%w: Workers is %d, but cannot be negative", ucs.ErrInvalid, c.Workers)
	}
	c.Handlers = maps.Clone(c.Handlers)
	c.ConnectTimeout = cmp.Or(c.ConnectTimeout, 20*time.Second)
	c.CloseTimeout = cmp.Or(c.CloseTimeout, 10*time.Second)
	c.CancelTimeout = cmp.Or(c.CancelTimeout, 2*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	if c.Transports = slices.Clone(c.Transports); c.Transports == nil {
		c.Transports = defaultTransports()
	}
	if len(c.Transports) == 0 || slices.Contains(c.Transports, nil) {
		return c, fmt.Errorf("%w: Transports is empty or holds a nil: leave it nil for the defaults", ucs.ErrInvalid)
	}
	for name := range c.Devices {
		if !slices.ContainsFunc(c.Transports, func(t uct.Transport) bool { return t.Name() == name }) {
			return c, fmt.Errorf("%w: Devices names %q, which is not among the transports", ucs.ErrInvalid, name)
		}
	}
	return c, nil
}

func (c *Config) core() core.Config {
	config := core.Config{
		Window: c.Window, MaxActive: c.MaxActive, NoEagerRings: c.NoEagerRings,
		Interface: uct.InterfaceConfig{Keepalive: c.Keepalive},
	}
	for _, t := range c.Transports {
		config.Transports = append(config.Transports, core.OnDevice(withoutListener(t), c.Devices[t.Name()]))
	}
	return config
}

// withoutListener keeps TCP to the socket that set the connection up.
func withoutListener(t uct.Transport) uct.Transport {
	if pointer, ok := t.(*tcp.Transport); ok {
		t = *pointer
	}
	if settings, ok := t.(tcp.Transport); ok {
		settings.NoListener = true
		return settings
	}
	return t
}

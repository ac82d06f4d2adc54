package ucp

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"time"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Config holds the settings of a Listener, Dialer or Mesh. The zero value has the
// defaults. The two ends of a connection need not have the same settings, except that
// both or neither must use TLS.
type Config struct {
	// Transports are tried in the dialer's order, and any after TCP are never reached. Nil
	// means shm, rc_mlx5, rc_verbs and tcp.
	Transports []uct.Transport
	// Devices maps a transport's name to the device that it should use. By default a
	// transport picks the device that best reaches each peer. If you list several, as in
	// "eth0,eth1", long transfers are spread over all of them; each is then called a rail.
	// For RDMA, every device is a rail by default.
	Devices map[string]string

	// Handlers receive active messages, by ID. Messages with any other ID are dropped and
	// counted.
	Handlers map[uint16]Handler
	// Calls answer the peer's Conn.Call, by id.
	Calls map[uint16]CallHandler
	// MaxCalls is how many of one connection's calls are answered at a time. The others
	// wait. Zero means 256.
	MaxCalls int
	// MaxActive is the longest active message or request that peers may send. Zero means
	// 16 MiB.
	MaxActive int
	// Window is how many bytes a peer may send that this side has not received yet. It
	// applies separately to the stream, tagged messages, active messages and calls. Zero
	// means 1 MiB for a nearby peer, growing to as much as 128 MiB if the round trip is
	// long.
	Window int

	// TLS, if set, authenticates peers before anything else is exchanged, and encrypts all
	// that goes over TCP. Shared memory stays in use. A dialer's ServerName defaults to the
	// host that it dials.
	TLS *tls.Config
	// Unencrypted names the RDMA transports that may be used in spite of TLS, although they
	// carry everything in clear text.
	Unencrypted []string

	// NoSpin makes a blocked call sleep at once. By default it first polls for some
	// microseconds, as long as recent waits have been that short.
	NoSpin bool
	// NoEagerRings disables an optimization on RDMA, in which a peer that sends many short
	// messages writes them directly into a ring buffer that this side polls.
	NoEagerRings bool
	// Workers is how many cores at a time may drive one RDMA device. Zero means GOMAXPROCS,
	// up to 16.
	Workers int

	// Keepalive is how often a quiet peer's host is checked on. Zero means 5 seconds, and a
	// negative value turns the checks off.
	Keepalive time.Duration
	// ConnectTimeout bounds setting up a connection. Zero means 20 seconds. A transport gets
	// a fifth of it before the next is tried.
	ConnectTimeout time.Duration
	// CloseTimeout is how long a closed connection waits, in the background, for the peer to
	// take what was sent. After that the kernel delivers the rest. Zero means 10 seconds.
	CloseTimeout time.Duration
	// CancelTimeout is how long a canceled transfer waits for writes that have left already.
	// Zero means 2 seconds.
	CancelTimeout time.Duration

	// Logger, if set, logs connections that are made, refused or closed, and handlers that
	// panic.
	Logger *slog.Logger
}

const (
	defaultKeepalive = 5 * time.Second
	// maxWorkers bounds the locked memory that a device takes by default, some MiB for each.
	maxWorkers = 16
	// maxTransports bounds what a dialer can make a listener try.
	maxTransports = 16
)

func (c *Config) window() int { return cmp.Or(c.Window, defaultWindow) }

func (c *Config) keepalive() time.Duration { return cmp.Or(c.Keepalive, defaultKeepalive) }

// checkInterval is how often a link that is in use is checked.
func (c *Config) checkInterval() time.Duration {
	if c.Keepalive > 0 {
		return c.Keepalive
	}
	return defaultKeepalive
}

func (c *Config) transport(name string) uct.Transport {
	if i := slices.IndexFunc(c.Transports, func(t uct.Transport) bool { return t.Name() == name }); i >= 0 {
		return c.Transports[i]
	}
	return nil
}

func (c Config) withDefaults() (Config, error) {
	c.Transports = slices.Clone(c.Transports)
	if c.Transports == nil {
		c.Transports = DefaultTransports()
	}
	if err := c.check(); err != nil {
		return c, err
	}
	c.Devices, c.Handlers, c.Calls, c.Unencrypted = maps.Clone(c.Devices), maps.Clone(c.Handlers), maps.Clone(c.Calls), slices.Clone(c.Unencrypted)
	c.MaxCalls = cmp.Or(c.MaxCalls, 256)
	c.MaxActive = cmp.Or(c.MaxActive, 16<<20)
	c.Workers = cmp.Or(c.Workers, min(runtime.GOMAXPROCS(0), maxWorkers))
	c.ConnectTimeout = cmp.Or(c.ConnectTimeout, 20*time.Second)
	c.CloseTimeout = cmp.Or(c.CloseTimeout, 10*time.Second)
	c.CancelTimeout = cmp.Or(c.CancelTimeout, 2*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	return c, nil
}

func (c *Config) check() error {
	invalid := func(format string, args ...any) error {
		return fmt.Errorf("%w: %s", ucs.ErrInvalid, fmt.Sprintf(format, args...))
	}
	switch {
	case runtime.GOOS != "linux":
		return fmt.Errorf("%w: ucp runs only on Linux", errors.ErrUnsupported)
	case min(c.ConnectTimeout, c.CloseTimeout, c.CancelTimeout) < 0:
		return invalid("a timeout cannot be negative")
	case c.Workers < 0:
		return invalid("Workers is %d, but cannot be negative", c.Workers)
	case c.MaxCalls < 0:
		return invalid("MaxCalls is %d, but cannot be negative", c.MaxCalls)
	case c.MaxActive < 0:
		return invalid("MaxActive is %d, but cannot be negative", c.MaxActive)
	case c.Window != 0 && (c.Window < minWindow || c.Window > maxFixedWindow):
		return invalid("Window is %d, but must be between %d and %d", c.Window, minWindow, maxFixedWindow)
	case len(c.Transports) == 0 || slices.Contains(c.Transports, nil):
		return invalid("Transports is empty or holds a nil: leave it nil for the defaults")
	case len(c.Transports) > maxTransports:
		return invalid("there are more than %d Transports", maxTransports)
	}
	for i, t := range c.Transports {
		if slices.ContainsFunc(c.Transports[:i], func(earlier uct.Transport) bool { return earlier.Name() == t.Name() }) {
			return invalid("transport %q is listed twice", t.Name())
		}
	}
	for name, devices := range c.Devices {
		t := c.transport(name)
		if t == nil {
			return invalid("Devices names %q, which is not among the transports", name)
		}
		if c.TLS != nil && t.Capabilities().Medium == uct.Sockets && len(fabric.SplitNames(devices)) > 1 && !slices.Contains(c.Unencrypted, name) {
			return invalid("the rails %q cannot be encrypted, and Unencrypted does not name %q", devices, name)
		}
	}
	for _, name := range c.Unencrypted {
		if c.transport(name) == nil {
			return invalid("Unencrypted names %q, which is not among the transports", name)
		}
	}
	return nil
}

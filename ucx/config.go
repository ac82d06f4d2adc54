package ucx

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"time"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ucs"
)

// Config holds a Worker's settings. The zero value is ready to use.
type Config struct {
	// Interfaces names the network interfaces that the worker's address offers, as
	// UCX_NET_DEVICES does. Empty means all that are up.
	Interfaces []string
	// Cards names the RDMA ports to use, as "mlx5_0" or "mlx5_0:1". Empty means all
	// that are active.
	Cards []string
	// Port overrides the choice of GID, traffic class and the like on those ports.
	Port ibv.PortOptions
	// NoRDMA keeps all traffic on TCP.
	NoRDMA bool

	// PeerErrorMode makes Connect and Dial ask for UCP_ERR_HANDLING_MODE_PEER. If the
	// peer creates its own endpoint to us, the two must agree.
	PeerErrorMode bool
	// Handlers are given the active messages, by id.
	Handlers map[uint16]Handler

	// EagerLimit is the longest message that is sent without waiting for its
	// receiver. The default is 256 KiB.
	EagerLimit int
	// MaxActive is the longest active message accepted. The default is 16 MiB.
	MaxActive int
	// Window bounds what a socket may deliver before the program takes it. Past it
	// the socket is not read. The default is 64 MiB.
	Window int
	// MaxSockets bounds the sockets that peers may have open to the worker. A
	// connection takes one to three. The default is 8,192.
	MaxSockets int

	// ConnectTimeout bounds each set-up of a connection. The default is 20 s.
	ConnectTimeout time.Duration
	// CloseTimeout bounds Close's wait for the peer. The default is 10 s.
	CloseTimeout time.Duration
	// CancelTimeout is how long a receive whose context has ended goes on waiting
	// for a message that has begun to arrive. The default is 2 s.
	CancelTimeout time.Duration

	// Logger, if set, is told of peers that are refused or cut off, and why.
	Logger *slog.Logger
}

func (c Config) withDefaults() (Config, error) {
	if min(c.EagerLimit, c.MaxActive, c.Window, c.MaxSockets) < 0 || min(c.ConnectTimeout, c.CloseTimeout, c.CancelTimeout) < 0 {
		return c, fmt.Errorf("%w: a size or timeout in ucx.Config is negative", ucs.ErrInvalid)
	}
	c.Handlers = maps.Clone(c.Handlers)
	c.EagerLimit = cmp.Or(c.EagerLimit, 256<<10)
	c.MaxActive = cmp.Or(c.MaxActive, 16<<20)
	c.Window = cmp.Or(c.Window, 64<<20)
	c.MaxSockets = cmp.Or(c.MaxSockets, 8192)
	c.ConnectTimeout = cmp.Or(c.ConnectTimeout, 20*time.Second)
	c.CloseTimeout = cmp.Or(c.CloseTimeout, 10*time.Second)
	c.CancelTimeout = cmp.Or(c.CancelTimeout, 2*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	return c, nil
}

var (
	// ErrClosed means that this side closed. It matches net.ErrClosed and ucs.ErrClosed.
	ErrClosed error = &endError{"ucx: use after close", []error{net.ErrClosed, ucs.ErrClosed}}
	// ErrPeerClosed means that the peer closed its endpoint in good order. It matches
	// io.EOF and ucs.ErrPeerFailed. A peer that dies, or closes by force, gives
	// ucs.ErrPeerFailed alone.
	ErrPeerClosed error = &endError{"ucx: the peer closed the connection", []error{io.EOF, ucs.ErrPeerFailed}}
)

type endError struct {
	text  string
	kinds []error
}

func (e *endError) Error() string   { return e.text }
func (e *endError) Unwrap() []error { return e.kinds }

// peerFailed hides its cause from errors.Is, since that may be io.EOF.
func peerFailed(cause error) error { return fmt.Errorf("%w: %s", ucs.ErrPeerFailed, cause.Error()) }

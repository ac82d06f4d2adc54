package ucp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/ring"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A node is what the connections of one Listener, Dialer or Mesh share.
type node struct {
	config  Config
	rings   map[string]*ring.Node // by the name of their transport
	fabric  *fabric.Node
	ledger  ledger
	timeout error
}

// A lazyNode is the node of a type whose zero value is ready.
type lazyNode struct {
	mu   sync.Mutex
	node atomic.Pointer[node]
}

func (l *lazyNode) get(config *Config) (*node, error) {
	if n := l.node.Load(); n != nil {
		return n, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.node.Load() == nil {
		n, err := newNode(*config)
		if err != nil {
			return nil, err
		}
		l.node.Store(n)
	}
	return l.node.Load(), nil
}

func (l *lazyNode) totals() Totals {
	if n := l.node.Load(); n != nil {
		return n.totals()
	}
	return new(ledger).totals()
}

func newNode(config Config) (*node, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	n := &node{config: config, rings: map[string]*ring.Node{}}
	n.timeout = fmt.Errorf("connecting took more than %v: %w", config.ConnectTimeout, context.DeadlineExceeded)
	var fabrics []uct.Transport
	for _, t := range config.Transports {
		switch can := t.Capabilities(); can.Medium {
		case uct.SharedMemory:
			// Under TLS, each link must lead to the process that has just been authenticated.
			n.rings[t.Name()] = ring.NewNode(ring.Config{Directory: can.Directory, AnyUser: can.AnyUser, NoReuse: config.TLS != nil})
		default: // TCP too, for its rails
			fabrics = append(fabrics, t)
		}
	}
	n.fabric = fabric.NewNode(fabric.Config{
		Transports: fabrics, Devices: config.Devices, Workers: config.Workers,
		Keepalive: config.Keepalive, Patience: config.ConnectTimeout / 5, NoEagerRings: config.NoEagerRings, NoSpin: config.NoSpin,
	})
	return n, nil
}

var errClearText = fmt.Errorf("%w: it cannot be encrypted, and Config.Unencrypted does not name it", ucs.ErrUnreachable)

// forbids returns why a transport may not be used, or nil.
func (n *node) forbids(t uct.Transport) error {
	if n.config.TLS != nil && t.Capabilities().Medium == uct.Fabric && !slices.Contains(n.config.Unencrypted, t.Name()) {
		return errClearText
	}
	return nil
}

func (n *node) settings() wire.Settings {
	return wire.Settings{Process: thisProcess(), Window: uint64(n.config.window()), MaxActive: uint64(n.config.MaxActive)}
}

func (n *node) connectContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, n.config.ConnectTimeout, n.timeout)
}

// close releases all but the connections that are open.
func (n *node) close() error {
	err := n.fabric.Close()
	for _, rings := range n.rings {
		err = errors.Join(err, rings.Close())
	}
	return err
}

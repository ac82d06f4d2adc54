package ucp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucs"
)

// A node is what the connections and memory of a Listener, Dialer or Mesh have
// in common. It closes with the last of them.
type node struct {
	config   Config
	tooSlow  error        // the cause when ConnectTimeout passes
	home     *shard       // the first, and the only one that RDMA devices lock memory for
	services atomic.Int32 // handlers and shared memories, which peers use without a call here

	mu     sync.Mutex // taken before any shard's
	shards []*shard
	users  int // zero once closed
}

// ErrClosed is returned by calls on, or interrupted by the closing of, a Conn,
// Listener or Mesh. It matches net.ErrClosed and ucs.ErrClosed.
var ErrClosed error = closedError{}

type closedError struct{}

func (closedError) Error() string   { return net.ErrClosed.Error() }
func (closedError) Unwrap() []error { return []error{net.ErrClosed, ucs.ErrClosed} }

// ErrPeerClosed is returned once the peer has closed a connection, and all that
// it sent has been received. It matches io.EOF and ucs.ErrPeerFailed.
var ErrPeerClosed = core.ErrPeerClosed

// newNode returns a node with one user.
func newNode(config Config) (*node, error) {
	if runtime.GOOS != "linux" {
		return nil, fmt.Errorf("gouct runs on Linux only, not on %s: %w", runtime.GOOS, errors.ErrUnsupported)
	}
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	worker, err := core.NewWorker(config.core())
	if err != nil {
		return nil, err
	}
	n := &node{config: config, users: 1}
	n.services.Store(int32(len(config.Handlers)))
	n.tooSlow = fmt.Errorf("not connected within %v: %w", config.ConnectTimeout, context.DeadlineExceeded)
	n.home = n.addShard(worker)
	return n, nil
}

func (n *node) addShard(worker *core.Worker) *shard {
	s := newShard(n, worker)
	if n.shards = append(n.shards, s); n.home != nil {
		s.sibling.Store(n.home.sibling.Load())
		n.home.sibling.Store(s)
	}
	go s.keep()
	return s
}

// seat counts a new connection as a user, and returns its shard: the first, unless
// it may spread. Then it gets one to itself if it can, and else the least crowded.
func (n *node) seat(spread bool) (*shard, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.users == 0 {
		return nil, ErrClosed
	}
	s := n.home
	if spread {
		s = slices.MinFunc(n.shards, func(a, b *shard) int { return int(a.conns.Load() - b.conns.Load()) })
		if s.conns.Load() > 0 && len(n.shards) < n.config.workers() {
			n.lockShards()
			worker, err := n.home.worker.Fork()
			if n.unlockShards(); err == nil { // or it shares, as when descriptors are short
				s = n.addShard(worker)
			}
		}
	}
	n.users++
	s.conns.Add(1)
	return s, nil
}

// lockShards stills all workers, for a change to what they share. n.mu is held.
func (n *node) lockShards() {
	for _, s := range n.shards {
		s.lock()
	}
}

func (n *node) unlockShards() {
	for _, s := range n.shards {
		s.mu.Unlock()
	}
}

// retain adds a user, unless the node has closed.
func (n *node) retain() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.users > 0 {
		n.users++
	}
	return n.users > 0
}

// release drops a user.
func (n *node) release() (err error) {
	n.mu.Lock()
	n.users--
	last := n.users == 0
	n.mu.Unlock()
	if !last {
		return nil
	}
	for _, s := range n.shards {
		s.stop()
	}
	n.lockShards()
	defer n.unlockShards()
	for _, s := range n.shards {
		err = errors.Join(err, s.worker.Close())
	}
	return err
}

func (n *node) connectContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, n.config.ConnectTimeout, n.tooSlow)
}

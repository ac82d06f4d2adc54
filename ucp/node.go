package ucp

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/internal/spin"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucs"
)

// A node is one core.Worker, shared under a lock by all the connections and
// memory of a Listener, Dialer or Mesh. It closes with the last of them.
type node struct {
	mu         sync.Mutex
	contenders atomic.Int32 // goroutines that want mu, which a poller must let in
	worker     *core.Worker

	// Who makes progress: see wait.go.
	poller, sleeper *waiter
	parked, readied int
	spawned         bool      // a handler's goroutine was started, and may need this thread
	roused          bool      // the sleeper has been woken
	turnStart       time.Time // when a caller last gave its thread up
	policy          spin.Policy
	keeper          keeper
	spare           []*waiter

	config Config
	users  int
	shared int // memories that peers may access
	closed bool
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
	config.Handlers = maps.Clone(config.Handlers)
	n := &node{config: config, users: 1}
	if n.worker, err = core.NewWorker(config.core()); err != nil {
		return nil, err
	}
	n.keeper = keeper{nudge: make(chan struct{}, 1), gone: make(chan struct{}), tick: time.NewTimer(tickTime), ticking: true}
	go n.keep()
	return n, nil
}

func (n *node) lock() {
	if !n.mu.TryLock() {
		n.contend()
	}
}

func (n *node) contend() {
	n.contenders.Add(1)
	n.mu.Lock()
	n.contenders.Add(-1)
}

// unlock ends a use of the worker, and sees to it that progress goes on.
func (n *node) unlock() {
	switch {
	case n.poller != nil:
	case n.sleeper != nil:
		n.rouse() // what it armed may not cover what was just posted
	case n.readied > 0:
	case !n.keeper.ticking || !n.keeper.trusting && n.urgent():
		n.callKeeper()
	}
	n.mu.Unlock()
}

// locked runs a call that is not on the data path.
func (n *node) locked(call func() error) error {
	n.lock()
	defer n.unlock()
	return call()
}

// retain adds a user, unless the node has closed.
func (n *node) retain() error {
	return n.locked(func() error {
		if n.closed {
			return ErrClosed
		}
		n.users++
		return nil
	})
}

// release drops a user.
func (n *node) release() error {
	n.lock()
	if n.users--; n.users > 0 {
		n.unlock()
		return nil
	}
	n.closed = true
	n.worker.Wake()
	signal(n.keeper.nudge)
	n.mu.Unlock()
	<-n.keeper.gone

	n.lock()
	defer n.mu.Unlock()
	for n.sleeper != nil { // its request has ended, but it has yet to run
		n.worker.Wake()
		n.unlocked(runtime.Gosched)
	}
	return n.worker.Close()
}

// unlocked lets go of the lock during a call.
func (n *node) unlocked(call func()) {
	n.mu.Unlock()
	call()
	n.lock()
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

package ucttest

import (
	"encoding/gob"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gouct/gouct/uct"
)

// A Peer is the Node at the far end of a test. In a child process it makes
// progress by itself. In this process it does so inside Pair.Until, which keeps
// a test on one goroutine.
type Peer struct {
	t     testing.TB
	node  *Node // nil for a child
	child *child
	awake bool // node makes progress in the background
}

// StartPeer starts a target, which is closed when the test ends.
func StartPeer(t testing.TB, s Subject, keepalive time.Duration) *Peer {
	p := &Peer{t: t}
	if s.Process != nil {
		p.child = startChild(t, s.Process, keepalive)
	} else {
		p.node = newNode(t, func() (*uct.Domain, error) { return s.Open(Target) }, uct.InterfaceConfig{Keepalive: keepalive})
	}
	t.Cleanup(p.Close)
	return p
}

// None is the argument or result of a Remote function that has none.
type None struct{}

// remotes is the same list in parent and child, since they are one program.
var remotes []func(*Node, *gob.Decoder) any

// Remote returns a function that runs fn on a peer's Node, between two calls to
// its Progress. Call Remote only to initialize a package-level variable. A and R
// travel as gobs.
func Remote[A, R any](fn func(*Node, A) R) func(*Peer, A) R {
	index := len(remotes)
	remotes = append(remotes, func(n *Node, in *gob.Decoder) any {
		var arg A
		if err := in.Decode(&arg); err != nil {
			panic(err)
		}
		return fn(n, arg)
	})
	return func(p *Peer, arg A) (result R) {
		p.t.Helper()
		if p.child != nil {
			p.child.call(p.t, index, arg, &result)
			return result
		}
		p.node.foreground()
		result = fn(p.node, arg)
		if p.awake {
			p.node.background()
		}
		return result
	}
}

var setPaused = Remote(func(n *Node, paused bool) None {
	n.paused = paused
	return None{}
})

// Pause keeps the peer from making progress until Resume.
func (p *Peer) Pause() { setPaused(p, true) }

// Resume undoes Pause.
func (p *Peer) Resume() { setPaused(p, false) }

// Detach lets a peer in this process make progress by itself, so that the test may sleep.
func (p *Peer) Detach() {
	if p.node != nil {
		p.awake = true
		p.node.background()
	}
}

func (p *Peer) step() int {
	if p.node == nil || p.awake || p.node.paused {
		return 0
	}
	return p.node.Worker.Progress()
}

// Close closes the peer's worker and domain, and ends its process. Any goroutine
// may call it.
func (p *Peer) Close() {
	if p.child != nil {
		assert.NoError(p.t, p.child.close(), "the peer process")
	} else {
		assert.NoError(p.t, p.node.close(), "closing the peer")
	}
}

// Kill sends a child SIGKILL and waits for its end. It closes a peer that is in
// this process.
func (p *Peer) Kill() {
	if p.child != nil {
		p.child.kill()
	}
	p.Close()
}

// Stop sends a child SIGSTOP, and waits until it has stopped.
func (p *Peer) Stop() { assert.NoError(p.t, p.child.stop()) }

// Continue undoes Stop.
func (p *Peer) Continue() { assert.NoError(p.t, p.child.resume()) }

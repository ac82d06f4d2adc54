package ucttest

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Pair is a local Node that is connected to a Peer.
type Pair struct {
	*Node
	Peer *Peer
	// Endpoint is connected to the peer's first endpoint.
	Endpoint *uct.Endpoint

	t       testing.TB
	subject Subject
	attr    uct.Attributes
}

// noKeepalive keeps a peer that a test has paused from being taken for dead, and
// timers from hiding a lost wake-up.
const noKeepalive = -1

// NewPair returns a pair with keepalive off. It is closed when the test ends.
func NewPair(t testing.TB, s Subject) *Pair {
	return NewPairWith(t, s, uct.InterfaceConfig{Keepalive: noKeepalive})
}

// NewPairWith is NewPair with settings, of which the peer shares Keepalive.
func NewPairWith(t testing.TB, s Subject, config uct.InterfaceConfig) *Pair {
	n := newNode(t, func() (*uct.Domain, error) { return s.Open(Initiator) }, config)
	t.Cleanup(func() { assert.NoError(t, n.close()) })
	p := &Pair{Node: n, Peer: StartPeer(t, s, config.Keepalive), t: t, subject: s, attr: n.Interface.Attributes()}
	p.Endpoint = p.Connect(p.Peer)
	return p
}

var accept = Remote(func(n *Node, address []byte) []byte {
	ep := n.newEndpoint()
	require.NoError(n.T, ep.Connect(address))
	return ep.Address()
})

// Connect connects a new endpoint to a new one of peer's.
func (p *Pair) Connect(peer *Peer) *uct.Endpoint {
	p.t.Helper()
	ep := p.newEndpoint()
	require.NoError(p.t, ep.Connect(accept(peer, ep.Address())))
	return ep
}

// step makes progress on both sides, and gives way to others if there was none.
func (p *Pair) step(idle *int) {
	switch *idle++; {
	case p.Worker.Progress()+p.Peer.step() > 0:
		*idle = 0
	case *idle < 100:
		runtime.Gosched()
	default:
		time.Sleep(20 * time.Microsecond)
	}
}

// Until makes progress until done, and fails the test if that takes too long.
func (p *Pair) Until(what string, done func() bool) {
	for idle, start := 0, time.Now(); !done(); p.step(&idle) {
		if time.Since(start) > patience+p.attr.PeerTimeout {
			p.t.Helper()
			p.t.Fatalf("gave up waiting for %s; endpoint failures: %v", what, p.Failures)
		}
	}
}

// linger makes progress for long enough that what should not happen would.
func (p *Pair) linger() {
	start := time.Now()
	p.Until("time to pass", func() bool { return time.Since(start) > 20*time.Millisecond })
}

// try calls post until it has resources.
func (p *Pair) try(post func() error) (err error) {
	p.Until("resources", func() bool {
		err = post()
		return !errors.Is(err, ucs.ErrNoResource)
	})
	return err
}

// Post calls post until it is accepted, and fails the test on an error.
func (p *Pair) Post(post func() error) {
	if err := p.try(post); err != nil {
		p.t.Helper()
		p.t.Fatalf("the operation was refused: %v", err)
	}
}

func (p *Pair) await(comp *ucs.Completion) {
	p.Until("a completion", func() bool { return comp.Pending() == 0 })
	if err := comp.Err(); err != nil {
		p.t.Helper()
		p.t.Fatalf("the operation failed: %v", err)
	}
}

// A flusher is an Endpoint or an Interface.
type flusher interface {
	Flush(uct.FlushScope, *ucs.Completion) error
	Fence() error
}

func (p *Pair) flush(f flusher, scope uct.FlushScope) {
	p.t.Helper()
	var comp ucs.Completion
	require.NoError(p.t, f.Flush(scope, &comp))
	p.await(&comp)
}

// Flush waits until what was sent on Endpoint is visible at the peer.
func (p *Pair) Flush() {
	p.t.Helper()
	p.flush(p.Endpoint, uct.FlushRemote)
}

// sleepUntil is Until without spinning, so it stalls if a wake-up is lost. gap
// runs between each poll and the sleep.
func (p *Pair) sleepUntil(what string, done func() bool, gap func()) {
	ctx, cancel := context.WithTimeout(p.t.Context(), patience+p.attr.PeerTimeout)
	defer cancel()
	for !done() {
		if p.Worker.Progress() > 0 || done() {
			continue
		}
		if gap != nil {
			gap()
		}
		if err := p.Worker.Wait(ctx); err != nil {
			p.t.Helper()
			p.t.Fatalf("slept through %s: %v; endpoint failures: %v", what, err, p.Failures)
		}
	}
}

var takeInbox = Remote(func(n *Node, _ None) []message {
	inbox := n.inbox
	n.inbox = nil
	return inbox
})

// receive waits for count messages at the peer, and returns all that it has.
func (p *Pair) receive(count int) (got []message) {
	p.t.Helper()
	p.Until("messages to arrive", func() bool {
		got = append(got, takeInbox(p.Peer, None{})...)
		return len(got) >= count
	})
	return got
}

// expect checks that exactly these messages arrive, in order.
func (p *Pair) expect(want ...message) {
	p.t.Helper()
	got := p.receive(len(want))
	require.Len(p.t, got, len(want))
	for i := range want {
		require.Equal(p.t, want[i].ID, got[i].ID, "the id of message %d", i)
		sameBytes(p.t, want[i].Data, got[i].Data, "message %d", i)
	}
}

// Works checks that a message sent on ep is the next, and only, one to reach Peer.
func (p *Pair) Works(ep *uct.Endpoint) {
	p.t.Helper()
	p.Post(func() error { return ep.AmShort(3, 0x7473_6574_7463_75ff, []byte("works")) })
	p.expect(message{3, []byte("\xffucttestworks")})
}

// need skips a test of something that the interface does not offer.
func (p *Pair) need(offered bool, what string) {
	if !offered {
		p.t.Skipf("%v has no %s", p.Domain, what)
	}
}

// A tracked is a completion that counts the calls to its Done.
type tracked struct {
	ucs.Completion
	ends int
}

func track() *tracked {
	c := new(tracked)
	c.Done = func(error) { c.ends++ }
	return c
}

// isOneOf reports whether err matches one of targets.
func isOneOf(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

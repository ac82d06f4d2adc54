package ucttest

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// testKeepalive is short, yet longer than a busy machine's usual pauses.
const testKeepalive = 200 * time.Millisecond

// replacePeer starts and connects to a new peer, after the last has gone.
func (p *Pair) replacePeer(keepalive time.Duration) {
	p.Peer = StartPeer(p.t, p.subject, keepalive)
	p.Endpoint = p.Connect(p.Peer)
}

// sleepThroughDeath kills the peer while this side sleeps, and checks that the
// endpoint's failure wakes it, once and in time.
func (p *Pair) sleepThroughDeath() {
	p.t.Helper()
	died := make(chan time.Time, 1)
	time.AfterFunc(10*time.Millisecond, func() {
		p.Peer.Kill()
		died <- time.Now()
	})
	defer func() {
		// The slack is for a loaded machine.
		require.Less(p.t, time.Since(<-died), p.attr.PeerTimeout+5*time.Second)
		p.linger()
		require.Len(p.t, p.Failures, 1)
		require.ErrorIs(p.t, p.Failures[0], ucs.ErrPeerFailed)
		require.ErrorIs(p.t, p.Endpoint.Err(), ucs.ErrPeerFailed)
	}()
	p.sleepUntil("the peer's death", func() bool { return len(p.Failures) > 0 }, nil)
}

func testPeerFailure(t *testing.T, s Subject) {
	watched := uct.InterfaceConfig{Keepalive: testKeepalive}
	t.Run("WithWorkOutstanding", func(t *testing.T) {
		p := NewPairWith(t, s, watched)
		ops := p.operations(p.window(GoSlice, 64))
		b := p.stall(p.Endpoint, ops)
		p.sleepThroughDeath()
		b.endedBy(t, ucs.ErrPeerFailed)
		p.refuses(p.Endpoint, ops, ucs.ErrPeerFailed)
		require.ErrorIs(t, p.Interface.Flush(uct.FlushLocal, nil), ucs.ErrPeerFailed)
		require.NoError(t, p.Endpoint.Close())

		// The interface has all its resources back.
		p.replacePeer(noKeepalive)
		out := &stream{ep: p.Endpoint}
		for range s.rounds(2000) {
			p.Post(out.send)
		}
		p.awaitDelivery(out)
	})
	t.Run("WhileQuiet", func(t *testing.T) {
		p := NewPairWith(t, s, watched)
		p.Works(p.Endpoint)
		p.Flush()
		p.sleepThroughDeath()
	})
	t.Run("ByProbe", func(t *testing.T) {
		p := NewPair(t, s)
		p.Works(p.Endpoint)
		require.NoError(t, p.Endpoint.Probe())
		p.Works(p.Endpoint)
		p.Flush()
		p.Peer.Kill()
		require.NoError(t, p.Endpoint.Probe())
		p.sleepThroughDeath()
	})
}

func testQuietPeer(t *testing.T, s Subject) {
	t.Run("ByDefault", func(t *testing.T) {
		require.Positive(t, NewPairWith(t, s, uct.InterfaceConfig{}).attr.PeerTimeout, "failures are detected by default")
	})
	p := NewPairWith(t, s, uct.InterfaceConfig{Keepalive: testKeepalive})
	p.Works(p.Endpoint)
	p.Peer.Detach()
	p.idle(3 * testKeepalive)
	p.Works(p.Endpoint)
	require.Empty(t, p.Failures)
	require.EqualValues(t, 2, peerCounters(p.Peer, None{}).Received.Calls, "keepalives are not messages")
}

// A stopped process is a slow receiver: its sender waits, and loses nothing.
func testStoppedPeer(t *testing.T, s Subject) {
	if s.Process == nil {
		t.Skip("only a process can be stopped")
	}
	p := NewPair(t, s)
	p.Works(p.Endpoint)
	p.Peer.Stop()
	out := &stream{ep: p.Endpoint}
	p.fill(out)

	other := StartPeer(t, s, noKeepalive)
	p.Connect(other)
	other.StartStream(1, 1000)
	p.AwaitStream(1, 1000)

	p.Peer.Continue()
	p.awaitDelivery(out)
	require.Empty(t, p.Failures)
}

// The address and key of a peer's earlier life never reach its present one.
func testRestartedPeer(t *testing.T, s Subject) {
	p, lives := NewPair(t, s), 1
	if s.Process != nil {
		lives = s.rounds(100)
	}
	for range lives {
		w := p.window(Allocated, 64)
		if w.Key != nil {
			p.move(p.putForms()[0], p.local(GoSlice, 8), w, span{0, 8}, nil)
		}
		p.Works(p.Endpoint)
		stale := p.newEndpoint()
		address := accept(p.Peer, stale.Address())
		p.Peer.Kill()
		require.NoError(t, p.Endpoint.Close())
		p.replacePeer(noKeepalive)

		fresh := p.window(Allocated, 64)
		if w.Key != nil {
			require.ErrorIs(t, p.putForms()[0].post(p.Endpoint, make([]byte, 8), nil, w.Key, 0, nil), ucs.ErrStale)
			require.NoError(t, w.Key.Close())
		}
		err := stale.Connect(address)
		if err == nil {
			err = p.try(func() error { return stale.AmShort(1, 0, nil) })
		}
		if err == nil {
			p.Until("a stale address to fail", func() bool { return stale.Err() != nil })
			err = stale.Err()
		}
		require.True(t, isOneOf(err, ucs.ErrStale, ucs.ErrUnreachable, ucs.ErrPeerFailed), "%v", err)
		require.NoError(t, stale.Close())
		p.Works(p.Endpoint)
		fresh.Check()
	}
}

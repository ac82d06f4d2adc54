//go:build linux

package ucp

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/self"
)

// loopback returns a shard without a keeper, and two endpoints of it that are
// connected to each other.
func loopback(t *testing.T) (s *shard, from, to *core.Endpoint) {
	worker, err := core.NewWorker(core.Config{Transports: []uct.Transport{self.Transport{}}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, worker.Close()) })
	from, to = worker.NewEndpoint(core.EndpointConfig{}), worker.NewEndpoint(core.EndpointConfig{})
	fromOffer, err := from.Offer("self")
	require.NoError(t, err)
	toOffer, err := to.Offer("self")
	require.NoError(t, err)
	require.NoError(t, from.Connect(toOffer))
	require.NoError(t, to.Connect(fromOffer))
	s = newShard(new(node), worker)
	s.keeper.tick.Stop()
	return s, from, to
}

// answered returns a waiter whose answer the next poll finds.
func answered(t *testing.T, s *shard, from, to *core.Endpoint) *waiter {
	w := s.newWaiter()
	require.NoError(t, to.Read(make([]byte, 1), &w.Request))
	require.NoError(t, from.Write([]byte{1}, new(core.Request)))
	require.True(t, w.Pending())
	return w
}

func TestACallerWhoseAnswersKeepComingLetsOthersRun(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	s, from, to := loopback(t)
	s.conns.Store(2)
	s.lock()
	defer s.mu.Unlock()
	var ran atomic.Bool
	go ran.Store(true)
	for range 5 { // the scheduler may resume a goroutine that yields at once
		s.turnStart = time.Now().Add(-2 * turnTime)
		for range waitsPerLook {
			s.wait(t.Context(), answered(t, s, from, to))
		}
	}
	require.True(t, ran.Load())
}

func TestAnAnswerCountsThoughThisProcessMissedItsTimeout(t *testing.T) {
	s, from, to := loopback(t)
	s.lock()
	defer s.mu.Unlock()
	require.True(t, s.waitFor(0, answered(t, s, from, to)))
}

func TestAWaiterMovesOnWhatItLeftWithAnotherWorker(t *testing.T) {
	waiting, _, silent := loopback(t)
	left, from, to := loopback(t)
	waiting.sibling.Store(left)
	left.sibling.Store(waiting)
	c := &Conn{shard: left, ep: from}
	var read core.Request
	require.NoError(t, to.Read(make([]byte, ladenCalls), &read))
	for i := range byte(ladenCalls) {
		_, err := c.Write([]byte{i})
		require.NoError(t, err)
	}

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	read.Done = func(*core.Request) { cancel() }
	w := (&Conn{shard: waiting}).begin()
	defer waiting.mu.Unlock()
	require.NoError(t, silent.Read(make([]byte, 1), &w.Request))
	waiting.wait(ctx, w)
	require.Equal(t, []byte{0, 1}, read.Bytes())
}

func TestKeeperStopsTrustingCallersThatStrandAWaiter(t *testing.T) {
	// The test plays the keeper, and callers that come back often.
	s, from, to := loopback(t)
	tick := func() {
		s.keeper.waits = trustedWaits
		s.lookIn(true)
	}
	tick()
	require.True(t, s.keeper.trusting)

	w := answered(t, s, from, to)
	w.Done, w.parked, s.parked = w.wake, true, 1
	tick()
	require.True(t, w.readied)
	for range doubtTicks {
		require.False(t, s.keeper.trusting)
		tick()
	}
	require.True(t, s.keeper.trusting, "the doubt wears off")
}

//go:build linux

package ucp

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/self"
)

func TestKeeperStopsTrustingCallersThatStrandAWaiter(t *testing.T) {
	worker, err := core.NewWorker(core.Config{Transports: []uct.Transport{self.Transport{}}})
	require.NoError(t, err)
	defer func() { require.NoError(t, worker.Close()) }()
	from, to := worker.NewEndpoint(core.EndpointConfig{}), worker.NewEndpoint(core.EndpointConfig{})
	fromOffer, err := from.Offer("self")
	require.NoError(t, err)
	toOffer, err := to.Offer("self")
	require.NoError(t, err)
	require.NoError(t, from.Connect(toOffer))
	require.NoError(t, to.Connect(fromOffer))

	// The test plays the keeper, and callers that come back often.
	n := &node{worker: worker}
	tick := func() {
		n.keeper.waits = trustedWaits
		n.lookIn(true)
	}
	tick()
	require.True(t, n.keeper.trusting)

	w := n.newWaiter()
	require.NoError(t, to.Read(make([]byte, 1), &w.Request))
	w.Done, w.parked, n.parked = w.wake, true, 1
	require.NoError(t, from.Write([]byte{1}, new(core.Request)))
	tick()
	require.True(t, w.readied)
	for range doubtTicks {
		require.False(t, n.keeper.trusting)
		tick()
	}
	require.True(t, n.keeper.trusting, "the doubt wears off")
}

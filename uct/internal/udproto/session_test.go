package udproto

import (
	"errors"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ud"
)

func failed(ep *uct.Endpoint) func() bool { return func() bool { return ep.Err() != nil } }

// pair returns two nodes that have exchanged a message.
func pair(t testing.TB, options nodeOptions) (n *network, a, b *node, ep *uct.Endpoint) {
	n = newNetwork(t, 1)
	a, b = n.add(options), n.add(options)
	ep = a.connect(b)
	say(t, ep, "hello")
	require.NoError(t, n.flush(ep))
	return n, a, b, ep
}

func TestCrossedConnectsShareOneSession(t *testing.T) {
	for seed := range uint64(200) {
		n := newNetwork(t, seed)
		n.loss, n.duplication, n.jitter = 0.2, 0.2, time.Duration(seed%20)*time.Millisecond
		a, b := n.add(nodeOptions{}), n.add(nodeOptions{})
		atA, atB := a.collect(), b.collect()
		there := a.connect(b)
		say(t, there, "from a")
		n.pass(time.Duration(seed%7) * time.Millisecond)
		back := b.connect(a)
		say(t, back, "from b")
		require.NoError(t, errors.Join(n.flush(there), n.flush(back)), "seed %d", seed)
		require.Equal(t, []string{"from b", "from a"}, append(*atA, *atB...))
		require.Equal(t, 2, len(a.driver.slots)+len(b.driver.slots))
	}
}

func TestBusyPeerIsNotDead(t *testing.T) {
	n, a, b, ep := pair(t, nodeOptions{})
	n.loss = 0.2
	b.busy = true
	late := n.add(nodeOptions{})
	f, newcomer := newFlow(t, a, b, 1), newFlow(t, late, b, 2)
	f.send(1 << 30)
	newcomer.send(1 << 30)
	packets := n.countData(a)
	n.pass(time.Hour)
	assert.Zero(t, *packets, "a busy peer is sent no duplicates")
	assert.LessOrEqual(t, a.driver.slots[0].queue.length, laneLimit+1, "what is held for it is bounded")

	b.busy = false
	require.NoError(t, errors.Join(ep.Err(), n.flush(f.ep), n.flush(newcomer.ep)))
	assert.Equal(t, []int{f.sent, newcomer.sent}, []int{f.received, newcomer.received})
}

func TestBusyWorkerDoesNotBlameItsPeer(t *testing.T) {
	n, a, _, ep := pair(t, nodeOptions{})
	n.loss = 1
	say(t, ep, "lost")
	n.pass(time.Second)
	a.busy, n.loss = true, 0
	n.pass(time.Hour)
	a.busy = false
	require.NoError(t, n.flush(ep))
}

func TestFlushEndsThoughTheReceiverHasGoneBusy(t *testing.T) {
	n, _, b, ep := pair(t, nodeOptions{})
	got := b.collect()
	say(t, ep, "last")
	n.until(func() bool { return len(*got) == 1 })
	b.busy = true
	start := n.time
	require.NoError(t, n.flush(ep))
	assert.Less(t, n.time-start, 50*time.Millisecond)
}

func TestSilentPeerFailsItsEndpointsAlone(t *testing.T) {
	for _, sending := range []bool{false, true} {
		n, a, b, ep := pair(t, nodeOptions{})
		other := a.connect(n.add(nodeOptions{}))
		b.kill()
		start := n.time
		if sending {
			say(t, ep, "anyone?")
			require.ErrorIs(t, n.flush(ep), ucs.ErrPeerFailed)
		}
		n.until(failed(ep))
		require.ErrorIs(t, ep.Err(), ucs.ErrPeerFailed)
		assert.LessOrEqual(t, n.time-start, a.Attributes().PeerTimeout)
		assert.GreaterOrEqual(t, n.time-start, defaultPeerTimeout)
		assert.NoError(t, other.Err())
		assert.Len(t, a.driver.directory.sessions, 1)
		assert.Equal(t, 1, a.link.routes)
	}
}

func TestWithoutKeepaliveOnlyUseFindsADeadPeer(t *testing.T) {
	n, _, b, ep := pair(t, nodeOptions{keepalive: -1})
	n.pass(time.Second)
	b.kill()
	before := n.count
	n.pass(time.Hour)
	assert.Equal(t, before, n.count)
	require.NoError(t, ep.Probe())
	n.until(failed(ep))
}

func TestIdleEndpointsCostOneProbeAPeer(t *testing.T) {
	n, a, b, _ := pair(t, nodeOptions{})
	for range 1000 {
		a.connect(b)
	}
	before := n.count
	n.pass(100 * defaultKeepalive)
	assert.Less(t, n.count-before, 4*100)
}

func TestRestartedPeerRefusesItsOldAddress(t *testing.T) {
	n, a, b, ep := pair(t, nodeOptions{})
	old := b.Address()
	b.kill()
	reborn := n.add(nodeOptions{qpn: b.options.qpn})
	got := reborn.collect()
	stale, err := n.add(nodeOptions{}).Connect(old, uct.EndpointConfig{})
	require.NoError(t, err)
	start := n.time
	say(t, ep, "old")
	say(t, stale, "old")
	n.until(func() bool { return ep.Err() != nil && stale.Err() != nil })
	assert.Less(t, n.time-start, 100*time.Millisecond)
	require.ErrorIs(t, ep.Err(), ucs.ErrStale)
	require.ErrorIs(t, stale.Err(), ucs.ErrStale)
	fresh := a.connect(reborn)
	say(t, fresh, "new")
	require.NoError(t, n.flush(fresh))
	assert.Equal(t, []string{"new"}, *got)
}

func TestPacketsOfAnEndedSessionAreRejected(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.add(nodeOptions{}), n.add(nodeOptions{})
	got := b.collect()
	var recorded []flight
	n.filter = func(_ *simLink, qpn uint32, packet []byte) bool {
		recorded = append(recorded, flight{qpn: qpn, packet: packet})
		return n.loss == 0
	}
	old := a.connect(b)
	say(t, old, "once")
	require.NoError(t, n.flush(old))
	n.loss = 1
	n.pass(time.Minute)
	require.ErrorIs(t, old.Err(), ucs.ErrPeerFailed)

	n.loss, n.filter = 0, nil
	replay := func() {
		for _, f := range recorded {
			n.carry(f.qpn, f.packet)
		}
	}
	replay()
	fresh := a.connect(b)
	say(t, fresh, "again")
	require.NoError(t, n.flush(fresh))
	dropped := b.DroppedPackets()
	replay()
	n.pass(time.Minute)
	assert.NoError(t, fresh.Err())
	assert.Greater(t, b.DroppedPackets(), dropped)
	assert.Equal(t, []string{"once", "again"}, *got)
}

func TestReconnectAfterOnlyOneSideGaveUp(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.add(nodeOptions{config: ud.Config{PeerTimeout: time.Second}}), n.add(nodeOptions{keepalive: time.Hour})
	there, back, got := a.connect(b), b.connect(a), b.collect()
	n.pass(time.Second)
	n.loss = 1
	n.until(failed(there))
	n.loss = 0
	there = a.connect(b)
	say(t, there, "again")
	require.NoError(t, n.flush(there))
	assert.Equal(t, []string{"again"}, *got)
	assert.ErrorIs(t, back.Err(), ucs.ErrPeerFailed)
}

func TestClosedEndpointStillDeliversAndThenFailsItsPartner(t *testing.T) {
	n := newNetwork(t, 3)
	n.loss = 0.2
	a, b := n.add(nodeOptions{}), n.add(nodeOptions{})
	got := b.collect()
	mine, err := a.NewEndpoint(uct.EndpointConfig{})
	require.NoError(t, err)
	theirs, err := b.Connect(mine.Address(), uct.EndpointConfig{})
	require.NoError(t, err)
	require.NoError(t, mine.Connect(theirs.Address()))
	for range 100 {
		say(t, mine, string(make([]byte, 900)))
	}
	require.NoError(t, mine.Close())
	n.until(failed(theirs))
	assert.ErrorContains(t, theirs.Err(), "has closed its endpoint")
	assert.Len(t, *got, 100)
}

func TestPartnerThatNeverConnectsIsMissed(t *testing.T) {
	for _, wait := range []time.Duration{0, time.Second} {
		n, a, b, _ := pair(t, nodeOptions{})
		theirs, err := b.NewEndpoint(uct.EndpointConfig{})
		require.NoError(t, err)
		mine, err := a.Connect(theirs.Address(), uct.EndpointConfig{})
		require.NoError(t, err)
		n.pass(wait)
		require.NoError(t, theirs.Close())
		n.until(failed(mine))
	}
}

func TestClosingInterfaceSendsItsLastAck(t *testing.T) {
	n, a, b, ep := pair(t, nodeOptions{})
	require.NoError(t, b.SetHandler(0, func(uct.Message) { require.NoError(t, b.Close()) }))
	n.filter = func(from *simLink, _ uint32, packet []byte) bool {
		return from == a.link || headerOf(packet).kind&kindMask != kindAck
	}
	say(t, ep, "goodbye")
	require.NoError(t, n.flush(ep))
	assert.ErrorContains(t, ep.Err(), "has closed its interface")
	assert.Empty(t, a.driver.directory.sessions)
}

func TestPathThatDropsLargePacketsIsNamed(t *testing.T) {
	n, _, _, ep := pair(t, nodeOptions{})
	n.filter = func(_ *simLink, _ uint32, packet []byte) bool { return len(packet) < 500 }
	say(t, ep, string(make([]byte, 600)))
	assert.ErrorContains(t, n.flush(ep), "check the MTU")
}

func TestBrokenLinkFailsBothSides(t *testing.T) {
	n, a, b, there := pair(t, nodeOptions{})
	back := b.connect(a)
	a.link.failure = errors.New("on fire")
	n.until(failed(back))
	assert.ErrorIs(t, there.Err(), ucs.ErrDevice)
	_, err := a.Connect(b.Address(), uct.EndpointConfig{})
	assert.ErrorContains(t, err, "on fire")
}

func TestPeersAreLimited(t *testing.T) {
	n, a, _, _ := pair(t, nodeOptions{config: ud.Config{MaxPeers: 1}})
	_, err := a.Connect(n.add(nodeOptions{}).Address(), uct.EndpointConfig{})
	assert.ErrorContains(t, err, "MaxPeers")
	late := n.add(nodeOptions{}).connect(a)
	n.until(failed(late))
	assert.ErrorContains(t, late.Err(), "MaxPeers")
	for _, bad := range []ud.Config{{PeerTimeout: -1}, {PeerTimeout: time.Millisecond}, {MaxPeers: -1}, {MaxPeers: maxSlots + 1}} {
		_, err := complete(bad)
		assert.ErrorIs(t, err, ucs.ErrInvalid)
	}
}

func TestEndlessIntervalsDoNotOverflow(t *testing.T) {
	n, a, b, ep := pair(t, nodeOptions{keepalive: math.MaxInt64, config: ud.Config{PeerTimeout: math.MaxInt64}})
	b.kill()
	before := n.count
	n.pass(time.Hour)
	assert.NoError(t, ep.Err())
	assert.Equal(t, before, n.count)
	assert.Positive(t, a.Attributes().PeerTimeout)
}

func TestFlushEndsAfterAFailedPacker(t *testing.T) {
	n, a, b, _ := pair(t, nodeOptions{})
	ep := a.connect(b)
	_, err := ep.AmBcopy(0, 8, func([]byte) int { return -1 })
	require.ErrorIs(t, err, ucs.ErrInvalid)
	require.NoError(t, n.flush(ep))
}

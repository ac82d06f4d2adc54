package udproto

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

func say(t testing.TB, ep *uct.Endpoint, text string) {
	t.Helper()
	require.NoError(t, ep.AmShortV(0, [][]byte{[]byte(text)}))
}

func (n *network) flush(ep *uct.Endpoint) error {
	n.t.Helper()
	var comp ucs.Completion
	require.NoError(n.t, ep.Flush(uct.FlushRemote, &comp))
	n.until(func() bool { return comp.Pending() == 0 })
	return comp.Err()
}

// A flow sends numbered messages of every size and form, and checks them as they
// arrive.
type flow struct {
	t              testing.TB
	ep             *uct.Endpoint
	id             uct.AmID
	region         *uct.Region
	sent, received int
}

func newFlow(t testing.TB, from, to *node, id uct.AmID) *flow {
	f := &flow{t: t, ep: from.connect(to), id: id}
	var err error
	f.region, err = from.Domain().Register(make([]byte, maxMessage), 0)
	require.NoError(t, err)
	require.NoError(t, to.SetHandler(id, func(m uct.Message) {
		if !bytes.Equal(f.message(f.received), m.Data) {
			t.Fatalf("message %d of flow %d is wrong", f.received, id)
		}
		f.received++
	}))
	return f
}

func (f *flow) message(n int) []byte {
	rng := rand.New(rand.NewPCG(uint64(f.id), uint64(n)))
	limit := f.ep.Interface().Attributes().Am.MaxBcopy
	b := make([]byte, []int{8, 8 + rng.IntN(64), 8 + rng.IntN(limit-8), limit}[rng.IntN(4)])
	for i := 0; i+8 <= len(b); i += 8 {
		le.PutUint64(b[i:], rng.Uint64())
	}
	return b
}

// send sends up to message limit, or until the endpoint refuses.
func (f *flow) send(limit int) {
	for ; f.sent < limit; f.sent++ {
		var err error
		switch b := f.message(f.sent); f.sent % 3 {
		case 0:
			err = f.ep.AmShort(f.id, le.Uint64(b), b[8:])
		case 1:
			_, err = f.ep.AmBcopy(f.id, f.ep.Interface().Attributes().Am.MaxBcopy, func(dst []byte) int { return copy(dst, b) })
		default:
			buf := f.region.Bytes()[:copy(f.region.Bytes(), b[4:])]
			err = f.ep.AmZcopy(f.id, b[:4], []uct.IOV{{Buf: buf, Region: f.region}}, nil)
		}
		if errors.Is(err, ucs.ErrNoResource) {
			return
		}
		require.NoError(f.t, err)
	}
}

func (n *network) runFlows(count int, flows ...*flow) {
	n.until(func() bool {
		done := true
		for _, f := range flows {
			if f.sent-f.received < 400 || n.rng.IntN(64) == 0 {
				f.send(min(count, f.sent+n.rng.IntN(16)+1))
			}
			done = done && f.received == count
		}
		return done
	})
}

func TestEveryMessageArrivesOnceAndInOrder(t *testing.T) {
	for seed := range uint64(20) {
		loss := float64(seed%5) * 0.05
		t.Run(fmt.Sprintf("seed %d loss %.2f", seed, loss), func(t *testing.T) {
			n := newNetwork(t, seed)
			n.loss, n.duplication, n.refusal = loss, float64(seed%3)*0.1, float64(seed%2)*0.02
			n.holding = seed >= 10
			n.jitter = []time.Duration{0, 20 * time.Microsecond, time.Millisecond, 20 * time.Millisecond}[seed%4]
			a, b, c := n.add(nodeOptions{mtu: ibpath.MTU2048}), n.add(nodeOptions{}), n.add(nodeOptions{mtu: ibpath.MTU256})
			flows := []*flow{
				newFlow(t, a, b, 0), newFlow(t, b, a, 1), // crossed
				newFlow(t, a, b, 2), newFlow(t, a, c, 3), newFlow(t, c, b, 4), newFlow(t, c, c, 5),
			}
			first := a.driver.slots[0].acked
			n.runFlows(500, flows...)
			for _, f := range flows {
				require.NoError(t, n.flush(f.ep))
			}
			n.pass(time.Minute)
			assert.Less(t, a.driver.slots[0].acked, first, "the sequence numbers must have wrapped")
			for _, f := range flows {
				assert.Equal(t, 500, f.received)
				assert.NoError(t, f.ep.Err())
			}
			for node, peers := range map[*node]int{a: 2, b: 2, c: 3} {
				assert.Len(t, node.driver.directory.sessions, peers)
				assert.Zero(t, node.driver.early)
				assert.LessOrEqual(t, node.driver.pool.spares, keptSpares)
			}
		})
	}
}

func TestPacketsAreAsLongAsBothLinksAndTheRouteAllow(t *testing.T) {
	for _, c := range []struct{ ours, theirs, path, want int }{
		{1448, 1448, 0, 1024}, {1448, 1024, 1448, 1024}, {1448, 1300, 1448, 1300}, {1448, 1448, 1200, 1200}, {1100, 1448, 1448, 1100},
	} {
		n := newNetwork(t, 1)
		n.widePath = c.path
		a, b := n.add(nodeOptions{extra: c.ours - 1024}), n.add(nodeOptions{extra: c.theirs - 1024})
		longest := 0
		n.filter = func(_ *simLink, _ uint32, packet []byte) bool {
			longest = max(longest, len(packet))
			return true
		}
		n.runFlows(100, newFlow(t, a, b, 0), newFlow(t, b, a, 1))
		assert.Equal(t, c.want, longest, "%+v", c)
	}
}

// countData counts the data packets that a node sends.
func (n *network) countData(from *node) *int {
	var count int
	n.filter = func(l *simLink, _ uint32, packet []byte) bool {
		if l == from.link && headerOf(packet).kind&kindMask == kindData {
			count++
		}
		return true
	}
	return &count
}

func TestOnlyLostPacketsAreResent(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.add(nodeOptions{mtu: ibpath.MTU256}), n.add(nodeOptions{})
	f := newFlow(t, a, b, 0)
	require.NoError(t, n.flush(f.ep))
	sent, dropped := 0, 0
	n.filter = func(l *simLink, _ uint32, packet []byte) bool {
		if l != a.link || headerOf(packet).kind&kindMask != kindData {
			return true
		}
		sent++
		if sent%50 == 0 {
			dropped++
		}
		return sent%50 != 0
	}
	first := a.driver.slots[0].acked
	n.runFlows(120000, f) // enough to wrap the stamps
	require.NoError(t, n.flush(f.ep))
	assert.Greater(t, sent, 1<<16)
	assert.Equal(t, int(a.driver.slots[0].acked-first)+dropped, sent)
}

func TestWindowGrowsAndHalves(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.add(nodeOptions{}), n.add(nodeOptions{})
	f := newFlow(t, a, b, 0)
	c := &a.driver.slots[0].congestion
	n.until(func() bool {
		f.send(1 << 30)
		require.LessOrEqual(t, c.flying, c.limit)
		return c.flying == window
	})
	drops := 5
	n.filter = func(l *simLink, _ uint32, _ []byte) bool {
		if l == a.link {
			drops--
		}
		return drops < 0 || l != a.link
	}
	n.until(func() bool {
		f.send(1 << 30)
		return c.limit != window
	})
	require.NoError(t, n.flush(f.ep))
	assert.InDelta(t, window/2, c.limit, 4, "one burst of losses halves the window once")
	assert.Equal(t, f.sent, f.received)
}

func TestRepliesCarryTheAcks(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.add(nodeOptions{}), n.add(nodeOptions{})
	there, back := a.connect(b), b.connect(a)
	trips := 0
	require.NoError(t, b.SetHandler(0, func(uct.Message) { say(t, back, "pong") }))
	require.NoError(t, a.SetHandler(0, func(uct.Message) {
		trips++
		say(t, there, "ping")
	}))
	say(t, there, "ping")
	n.until(func() bool { return trips == 2000 })
	assert.Less(t, n.count, 2*trips+40)
}

func TestBatchSharesAPacket(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.add(nodeOptions{}), n.add(nodeOptions{})
	ep, got := a.connect(b), b.collect()
	say(t, ep, "first")
	require.NoError(t, n.flush(ep))
	packets := n.countData(a)
	_, err := ep.PostBatch([]uct.BatchOp{{Header: 'a', Data: []byte("1")}, {Header: 'b', Data: []byte("2")}})
	require.NoError(t, err)
	assert.Equal(t, 1, *packets)
	require.NoError(t, n.flush(ep))
	assert.Equal(t, []string{"first", "a\x00\x00\x00\x00\x00\x00\x001", "b\x00\x00\x00\x00\x00\x00\x002"}, *got)
}

func TestRemoteAccessOverALossyNetwork(t *testing.T) {
	n := newNetwork(t, 7)
	n.loss, n.duplication, n.jitter = 0.1, 0.1, 50*time.Microsecond
	a, b := n.add(nodeOptions{mtu: ibpath.MTU4096}), n.add(nodeOptions{})
	const size = 1 << 20
	target, err := b.Domain().Allocate(size+8, uct.RemoteAll)
	require.NoError(t, err)
	local, err := a.Domain().Allocate(2*size, 0)
	require.NoError(t, err)
	packed, err := target.PackKey()
	require.NoError(t, err)
	key, err := a.Domain().UnpackKey(packed)
	require.NoError(t, err)
	out, in := local.Bytes()[:size], local.Bytes()[size:]
	_, _ = rand.NewChaCha8([32]byte{}).Read(out)

	ep, adder := a.connect(b), a.connect(b)
	require.NoError(t, ep.PutZcopy(out, local, key, 0, nil))
	adds := 0
	n.until(func() bool {
		if adder.AtomicPost64(uct.AtomicAdd, 3, key, size) == nil {
			adds++
		}
		return adds == 1000
	})
	require.NoError(t, errors.Join(n.flush(ep), n.flush(adder)))
	require.True(t, bytes.Equal(out, target.Bytes()[:size]))
	assert.Equal(t, uint64(3000), le.Uint64(target.Bytes()[size:]))
	require.NoError(t, ep.GetZcopy(in, local, key, 0, nil))
	require.NoError(t, n.flush(ep))
	require.True(t, bytes.Equal(out, in))

	// A refused access fails its own endpoint, with what it sent later.
	got := b.collect()
	require.NoError(t, target.Close())
	require.NoError(t, ep.PutShort([]byte("late"), key, 0))
	say(t, ep, "it is there")
	say(t, adder, "unharmed")
	require.ErrorIs(t, n.flush(ep), ucs.ErrRemoteAccess)
	require.NoError(t, n.flush(adder))
	assert.Equal(t, []string{"unharmed"}, *got)
	require.NoError(t, errors.Join(ep.Close(), adder.Close()))
	n.pass(time.Second)
	assert.Empty(t, b.driver.slots[0].targets)
}

func TestPanickingHandlerLosesNothing(t *testing.T) {
	n := newNetwork(t, 1)
	a, b := n.add(nodeOptions{}), n.add(nodeOptions{})
	ep := a.connect(b)
	var got []string
	require.NoError(t, b.SetHandler(0, func(m uct.Message) {
		got = append(got, string(m.Data))
		if len(got) == 2 {
			panic("handler")
		}
	}))
	want := []string{"a", "b", "c", string(make([]byte, 1000)), "d"}
	for _, text := range want {
		say(t, ep, text)
	}
	require.Panics(t, func() { n.pass(time.Second) })
	require.NoError(t, n.flush(ep))
	assert.Equal(t, want, got)
}

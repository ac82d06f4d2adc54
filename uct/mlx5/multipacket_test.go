package mlx5_test

import (
	"errors"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
)

const longEager = 32 << 10

// newPacketRig has 264 strides, of which a long message takes 129.
func newPacketRig(t *testing.T) *tagRig {
	return newTagRigOf(t, smallMTU, fewStrides)
}

var (
	smallMTU   = mlx5sim.Config{MTU: 256}
	fewStrides = mlx5.Transport{MultiPacket: true, RC: rc.Config{ReceiveBuffers: 1, Window: 8}}
)

func (r *tagRig) sendLong(ep *uct.Endpoint, tag uint64, source *uct.Region) {
	r.post(func() error {
		return ep.TagZcopy(tag, tag<<32|5, split(source.Bytes()[tag:][:longEager], source, 2), nil)
	})
}

func TestPacketsOfManySendersMakeWholeMessagesInOrder(t *testing.T) {
	const senders, rounds = 6, 4
	r := newPacketRig(t)
	got, want := map[*uct.Endpoint][]string{}, map[*uct.Endpoint][]string{}
	var kept []uct.Kept
	var keptFrom []*uct.Endpoint
	keep := func(from *uct.Endpoint, m uct.Message) {
		kept, keptFrom = append(kept, m.Keep()), append(keptFrom, from)
	}
	require.NoError(t, r.b.iface.SetTagHandlers(uct.TagHandlers{Eager: func(e uct.TagEnvelope, m uct.Message) {
		require.Equal(t, e.Tag<<32|5, e.Imm)
		keep(e.From, m)
	}}))
	for id := range uct.AmID(senders) {
		sender := r.host(smallMTU, fewStrides)
		ep, back := sender.connect(r.b)
		source := sender.allocate(2 * longEager)
		copy(source.Bytes(), random(uint64(id), 2*longEager))
		require.NoError(t, r.b.iface.SetHandler(id, func(m uct.Message) { keep(back, m) }))
		sender.adapter.SetFaults(mlx5sim.Faults{Stall: true})
		for round := range uint64(rounds) {
			r.sendLong(ep, round, source)
			message := source.Bytes()[:8000-round]
			require.NoError(t, ep.AmZcopy(id, nil, split(message, source, 1), nil))
			want[back] = append(want[back], string(source.Bytes()[round:][:longEager]), string(message))
		}
	}
	for _, h := range r.hosts {
		h.adapter.SetFaults(mlx5sim.Faults{})
	}
	r.until(func() bool { return len(kept) == 2*senders*rounds })
	for i, k := range kept {
		got[keptFrom[i]] = append(got[keptFrom[i]], string(k.Data))
	}
	require.True(t, reflect.DeepEqual(want, got)) // too long to print
}

// The device counts a message at its first packet, and matches no new receive until
// software's count agrees.
func TestASenderThatDiesInMidMessageLeavesTheListWorking(t *testing.T) {
	r := newPacketRig(t)
	for round := range 5 {
		ep, back := r.a.connect(r.b)
		r.unexpected = nil
		for tag := range uint64(3) {
			r.sendLong(ep, tag, r.source)
		}
		r.fabric.Settle() // the strides run out in the third
		require.NoError(t, ep.Close())
		if round%2 == 0 {
			r.settle()
		}
		require.NoError(t, back.Close())
		r.settle()
		require.NotEmpty(t, r.unexpected)
		require.Less(t, len(r.unexpected), 3)
		for tag, u := range r.unexpected {
			require.Equal(t, r.source.Bytes()[tag:][:longEager], u.data)
		}

		rx := r.receive(9, exact, longEager)
		r.settle()
		r.sendLong(r.ep, 9, r.source)
		r.settle()
		require.Equal(t, 1, rx.done)
		require.Equal(t, r.source.Bytes()[9:][:longEager], rx.Buf)
	}
}

func TestPuttingPacketsTogetherAllocatesNothing(t *testing.T) {
	r, bytes := newPacketRig(t), 0
	require.NoError(t, r.b.iface.SetTagHandlers(uct.TagHandlers{Eager: func(_ uct.TagEnvelope, m uct.Message) { bytes += len(m.Data) }}))
	iov := split(r.source.Bytes()[:longEager], r.source, 1)
	send := func() {
		r.post(func() error { return r.ep.TagZcopy(1, 0, iov, nil) })
		r.settle()
	}
	for range 9 { // until the queues have grown
		send()
	}
	require.Zero(t, testing.AllocsPerRun(20, send))
	require.Equal(t, 30*longEager, bytes)
}

func TestAPeerWithoutMultiPacketGetsWhatFitsItsBuffers(t *testing.T) {
	r := newPacketRig(t)
	plain := r.host(smallMTU, mlx5.Transport{TagOffload: true})
	from, to := plain.connect(r.b)
	source := r.b.allocate(longEager)
	var limit *ucs.LimitError
	require.ErrorAs(t, to.TagZcopy(1, 0, split(source.Bytes()[:8193], source, 1), nil), &limit)
	require.Equal(t, 8192, limit.Limit)

	message := random(3, 8192)
	_, err := from.TagBcopy(2, 0, len(message), func(dst []byte) int { return copy(dst, message) })
	require.NoError(t, err)
	untagged, _ := r.host(smallMTU, mlx5.Transport{}).connect(r.b)
	r.send(untagged, message)
	r.settle()
	require.Equal(t, []unexpected{{uct.TagEnvelope{From: to, Tag: 2}, message, nil}}, r.unexpected)
	require.Equal(t, [][]byte{message}, r.b.inbox)
}

func TestMultiPacketIsRefusedWithTheReason(t *testing.T) {
	for reason, model := range map[string]mlx5sim.Config{
		"no multi-packet receive queues": {NoMultiPacket: true},
		"tag offload":                    {NoTagMatching: true},
	} {
		transport := mlx5.Transport{MultiPacket: true}
		adapter := newRig(t).adapter(model)
		transport.Sim = adapter.Open
		domain, err := transport.Open(mlx5.SimDevice)
		require.NoError(t, err)
		worker, err := uct.NewWorker()
		require.NoError(t, err)
		_, err = domain.OpenInterface(worker, uct.InterfaceConfig{})
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, reason)
		require.NoError(t, errors.Join(worker.Close(), domain.Close()))
		require.Zero(t, adapter.Objects())
	}
}

package mlx5_test

import (
	"encoding/binary"
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
)

func (r *rig) dcHost(model mlx5sim.Config, transport mlx5.DC) *host {
	return r.hostOf(model, &transport, &transport.Hardware)
}

// headers returns the header of each message that has arrived.
func (h *host) headers() (all []uint64) {
	for _, m := range h.inbox {
		all = append(all, binary.LittleEndian.Uint64(m))
	}
	return all
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// Each peer is an interface with a hundred of the endpoints.
func TestTenThousandDCEndpointsOutliveATenthOfTheirPeers(t *testing.T) {
	const peers, endpoints, rounds = 100, 10_000, 3
	r := newRig(t)
	hub, model := r.dcHost(mlx5sim.Config{}, mlx5.DC{}), r.adapter(mlx5sim.Config{})
	spoke := mlx5.DC{Hardware: mlx5.Hardware{Sim: model.Open}, Initiators: 1, RC: rc.Config{SendCQ: 64, SendBuffers: 1, ReceiveBuffers: 31}}
	var spokes []*host
	next := make([]uint64, endpoints)
	for range peers {
		h := r.hostOn(model, spoke, mlx5.SimDevice)
		require.NoError(t, h.iface.SetHandler(0, func(m uct.Message) {
			i, round := binary.LittleEndian.Uint32(m.Data), binary.LittleEndian.Uint32(m.Data[4:])
			require.EqualValues(t, next[i], round)
			next[i]++
		}))
		spokes = append(spokes, h)
	}
	ours, theirs := make([]*uct.Endpoint, endpoints), make([]*uct.Endpoint, endpoints)
	for i := range theirs {
		theirs[i] = spokes[i%peers].newEndpoint()
	}
	before := liveHeap()
	for i := range ours {
		ours[i] = hub.newEndpoint()
		require.NoError(t, errors.Join(ours[i].Connect(theirs[i].Address()), theirs[i].Connect(ours[i].Address())))
	}
	for _, ep := range ours { // so that each has used all that it will
		r.flush(ep, uct.FlushLocal)
		require.NoError(t, ep.Probe())
		r.fabric.Step()
		hub.worker.Progress()
	}
	each := (liveHeap() - before) / endpoints
	t.Logf("%d bytes for each endpoint", each)
	require.Less(t, each, 1024)
	require.Equal(t, 32+1, hub.adapter.Objects().QPs)

	dies := func(i int) bool { return i%peers%10 == 3 }
	for round := range uint64(rounds) {
		for i, ep := range ours {
			if round == 1 && i == endpoints/2 {
				for p := 3; p < peers; p += 10 {
					require.NoError(t, spokes[p].iface.Close())
				}
			}
			r.post(func() error {
				if err := ep.AmShort(0, round<<32|uint64(i), nil); !dies(i) || !errors.Is(err, ucs.ErrPeerFailed) {
					return err
				}
				return nil
			})
		}
	}
	r.settle()
	for i, ep := range ours {
		if dies(i) {
			require.ErrorIs(t, ep.Err(), ucs.ErrPeerFailed)
		} else {
			require.NoError(t, ep.Err())
			require.EqualValues(t, rounds, next[i])
		}
	}
	require.Equal(t, 32+1, hub.adapter.Objects().QPs)
}

func TestABusyEndpointDoesNotKeepTheInitiator(t *testing.T) {
	r, transport := newRig(t), mlx5.DC{Initiators: 1, RC: rc.Config{SendQueue: 16}}
	a, b := r.dcHost(mlx5sim.Config{}, transport), r.dcHost(mlx5sim.Config{}, transport)
	a.adapter.SetFaults(mlx5sim.Faults{Delay: 4})
	busy, _ := a.connect(b)
	quiet, _ := a.connect(b)
	// Each completion posts again, so the busy endpoint always has work.
	source := a.allocate(8)
	sent, stop := 0, false
	var send func(error)
	send = func(error) {
		for !stop && busy.AmZcopy(0, nil, []uct.IOV{{Buf: source.Bytes(), Region: source}}, &ucs.Completion{Done: send}) == nil {
			sent++
		}
	}
	send(nil)
	for range 5 {
		b.inbox = nil
		require.NoError(t, quiet.AmShort(0, 1, nil))
		before := sent
		r.until(func() bool {
			require.Less(t, sent-before, 3*16)
			return slices.Contains(b.headers(), 1)
		})
		r.until(func() bool { return sent > before+50 })
	}
	stop = true
}

func TestTheInitiatorThatMetADeadPeerServesTheOthers(t *testing.T) {
	for _, refused := range []string{"", "2RST_QP", "RTR2RTS_QP"} {
		t.Run("refusing "+refused, func(t *testing.T) {
			r, transport := newRig(t), mlx5.DC{Initiators: 1}
			a, dead, alive := r.dcHost(mlx5sim.Config{}, transport), r.dcHost(mlx5sim.Config{}, transport), r.dcHost(mlx5sim.Config{}, transport)
			doomed, _ := a.connect(dead)
			other, _ := a.connect(alive)
			require.NoError(t, dead.iface.Close())
			for i := range uint64(3) {
				require.NoError(t, errors.Join(doomed.AmShort(0, i, nil), other.AmShort(0, i, nil)))
			}
			if refused != "" {
				happened := a.adapter.Fail(mlx5sim.Failure{Call: refused})
				defer func() { require.True(t, happened()) }()
			}
			r.settle()
			require.ErrorIs(t, doomed.Err(), ucs.ErrPeerFailed)
			require.NoError(t, other.Err())
			require.Equal(t, []uint64{0, 1, 2}, alive.headers())
		})
	}
}

func TestClosingAnEndpointSendsNothingMoreAndFreesItsTurn(t *testing.T) {
	r, transport := newRig(t), mlx5.DC{Initiators: 1}
	a, b := r.dcHost(mlx5sim.Config{}, transport), r.dcHost(mlx5sim.Config{}, transport)
	var endpoints [3]*uct.Endpoint // the owner, and two in line
	for i := range endpoints {
		endpoints[i], _ = a.connect(b)
	}
	a.adapter.SetFaults(mlx5sim.Faults{Stall: true})
	for i, ep := range endpoints {
		require.NoError(t, ep.AmShort(0, uint64(i), nil))
	}
	r.settle()
	require.NoError(t, errors.Join(endpoints[1].Close(), endpoints[0].Close()))
	a.adapter.SetFaults(mlx5sim.Faults{})
	r.settle()
	require.Equal(t, []uint64{2}, b.headers())
}

func TestAProbeFindsThatThePeerClosedItsDCEndpoint(t *testing.T) {
	r := newRig(t)
	a, b := r.dcHost(mlx5sim.Config{}, mlx5.DC{}), r.dcHost(mlx5sim.Config{}, mlx5.DC{})
	ours, theirs := a.connect(b)
	require.NoError(t, ours.Probe())
	r.settle()
	require.NoError(t, ours.Err())

	// Nor does the next holder of its seat pass for it.
	require.NoError(t, theirs.Close())
	for range 512 {
		b.newEndpoint()
	}
	require.NoError(t, ours.Probe())
	r.settle()
	require.ErrorIs(t, ours.Err(), ucs.ErrPeerFailed)
}

func TestCreditsOfMessagesThatCameBeforeConnectGoBack(t *testing.T) {
	r, transport := newRig(t), mlx5.DC{RC: rc.Config{Window: 2}}
	a, b := r.dcHost(mlx5sim.Config{}, transport), r.dcHost(mlx5sim.Config{}, transport)
	ours, theirs := a.newEndpoint(), b.newEndpoint()
	require.NoError(t, errors.Join(ours.Connect(theirs.Address()), ours.AmShort(0, 0, nil), ours.AmShort(0, 1, nil)))
	r.settle()
	require.ErrorIs(t, ours.AmShort(0, 2, nil), ucs.ErrNoResource)
	require.NoError(t, theirs.Connect(ours.Address()))
	r.post(func() error { return ours.AmShort(0, 2, nil) })
	r.settle()
	require.Equal(t, []uint64{0, 1, 2}, b.headers())
}

func TestDCSaysWhyItCannotBeUsed(t *testing.T) {
	r := newRig(t)
	transport := mlx5.DC{Hardware: mlx5.Hardware{Sim: r.adapter(mlx5sim.Config{NoDC: true}).Open}}
	_, err := transport.Open(mlx5.SimDevice)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.ErrorContains(t, err, "firmware has no DC")
	devices, err := transport.Devices()
	require.NoError(t, err)
	require.ErrorIs(t, devices[len(devices)-1].Unusable, errors.ErrUnsupported)

	transport.Initiators = -1
	_, err = transport.Open(mlx5.SimDevice)
	require.ErrorContains(t, err, "Initiators is -1")

	a, b := r.dcHost(mlx5sim.Config{}, mlx5.DC{}), r.dcHost(mlx5sim.Config{MTU: 1024}, mlx5.DC{})
	err = a.newEndpoint().Connect(b.newEndpoint().Address())
	require.ErrorIs(t, err, ucs.ErrUnreachable)
	require.ErrorContains(t, err, "one MTU")
}

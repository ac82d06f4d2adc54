//go:build linux

package shm

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/cpu/clock"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

func TestNoMessageWaitsInTheRingAfterABurst(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{}))
	other := ucttest.NewPair(t, inProcess(Transport{}))
	there, err := p.Interface.Connect(other.Interface.Address(), uct.EndpointConfig{})
	require.NoError(t, err)
	back, err := other.Interface.Connect(p.Interface.Address(), uct.EndpointConfig{})
	require.NoError(t, err)
	arrived := func(to *ucttest.Pair) uint64 { return to.Interface.Counters().Received.Calls }
	ways := map[*uct.Endpoint]*ucttest.Pair{there: other, back: p}
	for ep, to := range ways {
		for range 100 {
			require.NoError(t, ep.AmShort(1, 0, nil))
		}
		to.Until("the burst", func() bool { return arrived(to) == 100 })
	}
	for sent := uint64(101); sent < 1000; sent++ {
		for _, ep := range []*uct.Endpoint{there, back} {
			require.NoError(t, ep.AmShort(1, 0, nil))
			ways[ep].Worker.Progress()
			require.Equal(t, sent, arrived(ways[ep]))
		}
	}
}

// leaveDescriptors uses up all but a few of the peer's descriptors, for good.
var leaveDescriptors = ucttest.Remote(func(n *ucttest.Node, free int) ucttest.None {
	require.NoError(n.T, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 128, Max: 128}))
	var taken []int
	for fd, err := unix.Dup(2); err == nil; fd, err = unix.Dup(2) {
		taken = append(taken, fd)
	}
	closeFDs(taken[:free]...)
	return ucttest.None{}
})

var messagesReceived = ucttest.Remote(func(n *ucttest.Node, _ ucttest.None) uint64 {
	return n.Interface.Counters().Received.Calls
})

func TestShutdownDeliversOrFailsWhenTheReceiverLacksDescriptors(t *testing.T) {
	s := acrossProcesses(t, Transport{})
	for free := range 6 {
		t.Run(fmt.Sprint(free), func(t *testing.T) {
			p, peer := ucttest.NewPair(t, inProcess(Transport{})), ucttest.StartPeer(t, s, 0)
			defer peer.Kill()
			leaveDescriptors(peer, free)
			ep, err := p.Interface.Connect(peer.Address(), uct.EndpointConfig{})
			require.NoError(t, err)
			patience := 20 * time.Second
			if free == 0 { // it cannot even refuse
				patience = 50 * time.Millisecond
			}
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			require.NoError(t, ep.AmShort(1, 0, nil))
			switch err := ep.Shutdown(ctx); {
			case free == 0:
				require.ErrorIs(t, err, context.DeadlineExceeded)
			case free < 4: // the socket, and the three that come with a hello
				require.ErrorIs(t, err, ucs.ErrPeerFailed)
				require.ErrorContains(t, err, "descriptors")
			default:
				require.NoError(t, err)
				p.Until("the message", func() bool { return messagesReceived(peer, ucttest.None{}) == 1 })
			}
		})
	}
}

func TestFlushFailsIfThePeerClosedWithMessagesUnread(t *testing.T) {
	for _, read := range []bool{true, false} {
		p := ucttest.NewPair(t, inProcess(Transport{}))
		p.Works(p.Endpoint)
		p.Flush()
		p.Peer.Pause()
		require.NoError(t, p.Endpoint.AmShort(1, 0, nil))
		if read {
			receiveAll(p.Peer, ucttest.None{})
		}
		p.Peer.Close()
		if err := p.Endpoint.Shutdown(t.Context()); read {
			require.NoError(t, err)
		} else {
			require.ErrorIs(t, err, ucs.ErrPeerFailed)
		}
	}
}

func TestClosingEndsTheAccessOfAPeerThatTheWorkerHasNotMet(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{}))
	w := p.Expose(ucttest.Allocated, 8, uct.RemoteAll)
	p.Peer.Pause()
	ep := p.Connect(p.Peer)
	p.Post(func() error { return ep.PutShort(w.Want, w.Key, 0) })
	closeNewest(p.Peer, ucttest.None{})
	require.Error(t, ep.PutShort(make([]byte, 8), w.Key, 0))
	p.Until("the failure", func() bool { return ep.Err() != nil })
	w.Check()
}

var closeNewest = ucttest.Remote(func(n *ucttest.Node, _ ucttest.None) ucttest.None {
	require.NoError(n.T, n.Endpoints[len(n.Endpoints)-1].Close())
	return ucttest.None{}
})

func TestEndOfABurstIsNotWaitedFor(t *testing.T) {
	for name, end := range map[string]func(*uct.Endpoint){
		"flush": func(ep *uct.Endpoint) { require.NoError(t, ep.Flush(uct.FlushLocal, nil)) },
		"sleep": func(ep *uct.Endpoint) { ep.Interface().Worker().Arm() },
		"idle progress": func(ep *uct.Endpoint) {
			ep.Interface().Worker().Progress()
			ep.Interface().Worker().Progress()
		},
	} {
		t.Run(name, func(t *testing.T) {
			ep, reader := twoWorkers(t)
			for range 100 {
				require.NoError(t, ep.AmShort(1, 0, nil))
			}
			for reader.received.due == 0 {
				require.Positive(t, reader.iface.Progress())
			}
			require.True(t, reader.rx.hasFrame(), "the tail is not announced")
			reader.received.due += time.Hour
			end(ep)
			reader.iface.Progress()
			require.False(t, reader.rx.hasFrame())
		})
	}
}

func TestReaderThatKeepsUpTurnsToBatchesOnlyInAFastBurst(t *testing.T) {
	for gap, wantBatches := range map[time.Duration]bool{-time.Hour: true, time.Hour: false} {
		ep, reader := twoWorkers(t)
		waited := false
		for sent := 0; sent < 200 && !waited; sent++ {
			reader.received.heardAt = clock.Now() - gap
			require.NoError(t, ep.AmShort(1, 0, nil))
			reader.iface.Progress()
			waited = reader.rx.hasFrame()
			if !reader.received.awaiting {
				require.Zero(t, reader.iface.Progress()) // so it never falls behind
			}
		}
		require.Equal(t, wantBatches, waited)
	}
}

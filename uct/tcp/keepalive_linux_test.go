package tcp

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// outlast makes progress for longer than a silent peer is given.
func outlast(t *testing.T, iface *uct.Interface) {
	ctx, cancel := context.WithTimeout(t.Context(), iface.Attributes().PeerTimeout+2*minInterval)
	defer cancel()
	require.ErrorIs(t, iface.Worker().ProgressUntil(ctx, nil), context.DeadlineExceeded)
}

func TestStoppedPeerIsNotTakenForDead(t *testing.T) {
	t.Parallel()
	p := ucttest.NewPairWith(t, acrossProcesses, uct.InterfaceConfig{Keepalive: minInterval})
	full, address := p.Connect(p.Peer), p.Peer.Address()
	p.Works(p.Endpoint)
	p.Works(full)
	w := p.Expose(ucttest.GoSlice, 1<<20, uct.RemoteWrite)
	w.Want = noise(len(w.Want))
	p.Peer.Stop()
	for full.PutShort(w.Want, w.Key, 0) == nil {
		continue
	}
	connecting, err := p.Interface.Connect(address, uct.EndpointConfig{})
	require.NoError(t, err)
	outlast(t, p.Interface)
	p.Peer.Continue()

	require.Empty(t, p.Failures)
	require.NoError(t, full.Shutdown(t.Context()))
	w.Check()
	p.Works(p.Endpoint)
	p.Works(connecting)
}

// deafen makes a socket drop all that arrives, so that to its peer the host is gone.
func deafen(t *testing.T, ep *uct.Endpoint) {
	dropAll := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
	require.NoError(t, unix.SetsockoptSockFprog(int(driverOf(ep).stream.sock), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &dropAll}))
}

func TestSleeperLearnsOfAHostThatIsGone(t *testing.T) {
	t.Parallel()
	a, b := newNode(t, Transport{}, minInterval), newNode(t, Transport{}, -1)
	var endpoints []*uct.Endpoint
	for range 2 {
		ab, ba := pair(a, b)
		requireDelivers(t, ab, a, b)
		deafen(t, ba)
		endpoints = append(endpoints, ab)
	}
	busy, quiet := endpoints[0], endpoints[1]
	var ends []error
	record := func(err error) { ends = append(ends, err) }
	require.NoError(t, errors.Join(
		busy.GetBcopy(make([]byte, 8), b.share(make([]byte, 8), a), 0, &ucs.Completion{Done: record}),
		busy.Flush(uct.FlushRemote, &ucs.Completion{Done: record}),
		busy.Enqueue(&uct.Request{Run: func() uct.Outcome { return uct.Blocked }, Dropped: record}),
	))
	ctx, cancel := context.WithTimeout(t.Context(), 10*a.Attributes().PeerTimeout)
	defer cancel()
	require.NoError(t, a.Worker().ProgressUntil(ctx, func() bool { return busy.Err() != nil && quiet.Err() != nil }))
	require.ErrorIs(t, quiet.Err(), ucs.ErrPeerFailed)
	require.ErrorIs(t, busy.Err(), ucs.ErrPeerFailed)
	require.Equal(t, []error{busy.Err(), busy.Err(), busy.Err()}, ends)
}

//go:build guest

package verbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/rc"
	"github.com/gouct/gouct/uct/ucttest"
	"github.com/gouct/gouct/uct/verbs"
)

// rcVerbs has the default sizes, and gives up on a peer after about a second.
var rcVerbs = verbs.Transport{Hardware: verbs.Hardware{Path: ibv.PortOptions{AckTimeout: 130 * time.Millisecond}}}

func subject(transport uct.Transport) ucttest.Subject {
	return ucttest.Subject{Slow: true, Open: func(side ucttest.Side) (*uct.Domain, error) { return transport.Open(devices[side]) }}
}

func testRCVerbs(t *testing.T) {
	t.Run("AsRootAcrossProcesses", func(t *testing.T) {
		s := subject(rcVerbs)
		s.Process = &ucttest.Process{Arg: "rc_verbs " + devices[ucttest.Target]}
		ucttest.Run(t, s)
	})
	t.Run("AsUserWithin8MiB", func(t *testing.T) {
		guest.AsUser(t, 8<<20, func(t *testing.T) { ucttest.Run(t, subject(rcVerbs)) })
	})
	group(t, "rxe",
		testTransportListsPortsAndTheirGIDs,
		testTransportExplainsLockedMemoryLimit,
		testTransportJoinsPortsOfDifferentMTU,
		testCutWireEndsEveryOperationOfSleepingWorker,
		testDeathInMidMessageLosesNoReceiveBuffer,
		testFencedGetOutlivesALostPacket,
		testFetchBehindAPutOutlivesLostAnswers,
		testGetBeforeAFlushOutlivesLostAnswers,
		testNoConnectionWaitsForAResend,
		testAClosedKeyStaysClosed,
		testPostsAndProbesDoNotHideADeadPeer,
		testNewEndpointsFollowAnAddressToAnotherGIDIndex,
		testADomainSaysWhenItMustBeOpenedAgain,
		testThePortThatOwnsTheRouteRanksFirst,
		testPacketsCarryTheLosslessTrafficClass,
	)
}

func testTransportListsPortsAndTheirGIDs(t *testing.T) {
	listed := must(verbs.Transport{}.Devices())(t)
	require.Len(t, listed, 2)
	assert.Equal(t, "rxe0:1 port 1, GID 1: 10.0.0.1, RoCE v2 on v0, pkey 0xffff, MTU 4096; driver rxe", listed[0].Name+" "+listed[0].Description)
	assert.Equal(t, "rxe1:1 port 1, GID 1: 10.0.0.2, RoCE v2 on v1, pkey 0xffff, MTU 1024; driver rxe", listed[1].Name+" "+listed[1].Description)
	assert.Equal(t, uct.DeviceAddress{Prefix: netip.MustParsePrefix("10.0.0.2/24"), Name: "rxe1:1"}, listed[1].Addresses[0])
	assert.Positive(t, listed[0].Gbps)

	domain := must(verbs.Transport{Hardware: verbs.Hardware{Path: ibv.PortOptions{GID: "fd00::2"}}}.Open(""))(t)
	assert.Contains(t, domain.Device().Description, "fd00::2, RoCE v2 on v1")
	assert.NoError(t, domain.Close())
}

func testTransportExplainsLockedMemoryLimit(t *testing.T) {
	guest.AsUser(t, 64<<10, func(t *testing.T) {
		domain, worker := must(verbs.Transport{}.Open("rxe0:1"))(t), must(uct.NewWorker())(t)
		_, err := domain.OpenInterface(worker, uct.InterfaceConfig{})
		limit, ok := errors.AsType[*ibv.MemlockError](err)
		require.True(t, ok, err)
		assert.Equal(t, uint64(64<<10), limit.Limit)
		assert.ErrorContains(t, err, "ulimit -l")
		assert.NoError(t, errors.Join(worker.Close(), domain.Close()))
	})
}

func testTransportJoinsPortsOfDifferentMTU(t *testing.T) {
	for first := range 2 {
		p := ucttest.NewPair(t, ucttest.Subject{Open: func(side ucttest.Side) (*uct.Domain, error) { return rcVerbs.Open(devices[int(side)^first]) }})
		for _, size := range []int{1, 1025, 1 << 20} {
			w, local := p.Expose(ucttest.GoSlice, size, uct.RemoteRead|uct.RemoteWrite), append(pattern(size, 7), make([]byte, size)...)
			region := must(p.Domain.Register(local, 0))(t)
			copy(w.Want, local)
			p.Post(func() error { return p.Endpoint.PutZcopy(local[:size], region, w.Key, 0, nil) })
			p.Post(func() error { return p.Endpoint.GetZcopy(local[size:], region, w.Key, 0, nil) })
			p.Flush()
			w.Check()
			require.True(t, string(local[:size]) == string(local[size:]))
		}
	}
}

func testCutWireEndsEveryOperationOfSleepingWorker(t *testing.T) {
	p := ucttest.NewPairWith(t, subject(rcVerbs), uct.InterfaceConfig{Keepalive: time.Second})
	w := p.Expose(ucttest.GoSlice, 8, uct.RemoteRead)
	idle := p.Connect(p.Peer)
	wireCutter(t)()

	var ended []error
	var get, flush ucs.Completion
	get.Done = func(err error) { ended = append(ended, err) }
	flush.Done = get.Done
	require.NoError(t, p.Endpoint.GetBcopy(make([]byte, 8), w.Key, 0, &get))
	require.NoError(t, p.Endpoint.Flush(uct.FlushRemote, &flush))
	for p.Endpoint.AmShort(0, 0, nil) == nil {
	}
	require.NoError(t, p.Endpoint.Enqueue(&uct.Request{Run: func() uct.Outcome { return uct.Blocked }, Dropped: get.Done}))

	// Only the keepalive can tell the idle endpoint.
	start := time.Now()
	require.NoError(t, p.Worker.ProgressUntil(deadline(t), func() bool { return len(p.Failures) == 2 }))
	assert.Less(t, time.Since(start), 2*p.Interface.Attributes().PeerTimeout)
	require.Len(t, ended, 3)
	for _, err := range append(ended, idle.Err()) {
		assert.ErrorIs(t, err, ucs.ErrPeerFailed)
	}
}

func testDeathInMidMessageLosesNoReceiveBuffer(t *testing.T) {
	// This drops the last packet of every send that has several, by its opcode.
	guest.Shell(t, "tc qdisc add dev v1 ingress; tc filter add dev v1 ingress protocol ip u32 match u8 2 0xff at 28 action drop")
	t.Cleanup(func() { guest.Shell(t, "tc qdisc del dev v1 ingress") })
	const buffers = 2
	p := ucttest.NewPairWith(t, subject(verbs.Transport{Hardware: verbs.Hardware{Path: impatient}, RC: rc.Config{ReceiveBuffers: buffers}}),
		uct.InterfaceConfig{Keepalive: 100 * time.Millisecond})
	for range buffers + 1 {
		doomed := p.Connect(p.Peer)
		p.Post(func() error {
			_, err := doomed.AmBcopy(0, 2000, func(b []byte) int { return len(b) })
			return err
		})
		want := len(p.Failures) + 1
		p.Until("both ends have failed", func() bool { return len(p.Failures) == want && peerFailures(p.Peer, ucttest.None{}) == want })
		for range 2 * buffers {
			p.Works(p.Endpoint)
		}
	}
}

// patient outlasts the commands that take a filter off again.
var patient = verbs.Transport{Hardware: verbs.Hardware{Path: ibv.PortOptions{AckTimeout: time.Second}}}

// whileDeaf runs post while a device drops all that arrives.
func whileDeaf(t *testing.T, device string, post func() error) error {
	guest.Shell(t, fmt.Sprintf("tc qdisc add dev %s ingress; tc filter add dev %[1]s ingress protocol ip u32 match u8 0 0 action drop", device))
	defer guest.Shell(t, "tc qdisc del dev "+device+" ingress")
	return post()
}

func testGetBeforeAFlushOutlivesLostAnswers(t *testing.T) {
	p := ucttest.NewPair(t, subject(patient))
	w, got := p.Expose(ucttest.GoSlice, 16, uct.RemoteAll), make([]byte, 8)
	w.Want[8]++
	var done ucs.Completion
	require.NoError(t, whileDeaf(t, "v0", func() error {
		ep := p.Endpoint
		return errors.Join(ep.GetBcopy(got, w.Key, 0, &done), ep.PutShort(w.Want[8:], w.Key, 8), ep.Flush(uct.FlushLocal, &done))
	}))
	require.NoError(t, p.Endpoint.Await(deadline(t), &done))
	assert.Equal(t, w.Want[:8], got)
	w.Check()
}

func testFetchBehindAPutOutlivesLostAnswers(t *testing.T) {
	p := ucttest.NewPair(t, subject(patient))
	w := p.Expose(ucttest.GoSlice, 8, uct.RemoteAll)
	const word = 0x0102030405060708
	var old uint64
	var fetched ucs.Completion
	fetch := func() error { return p.Endpoint.AtomicFetch64(uct.AtomicAdd, 1, w.Key, 0, &old, &fetched) }

	err := whileDeaf(t, "v0", func() error {
		return errors.Join(p.Endpoint.PutShort(binary.LittleEndian.AppendUint64(nil, word), w.Key, 0), fetch())
	})
	if errors.Is(err, ucs.ErrNoResource) {
		p.Post(fetch)
	} else {
		require.NoError(t, err)
	}
	require.NoError(t, p.Endpoint.Await(deadline(t), &fetched))
	assert.Equal(t, uint64(word), old)
	binary.LittleEndian.PutUint64(w.Want, word+1)
	w.Check()
}

func testFencedGetOutlivesALostPacket(t *testing.T) {
	p := ucttest.NewPair(t, subject(patient))
	w, got := p.Expose(ucttest.GoSlice, 8, uct.RemoteRead), make([]byte, 8)
	var get ucs.Completion
	require.NoError(t, whileDeaf(t, "v1", func() error {
		return errors.Join(p.Endpoint.Fence(), p.Endpoint.GetBcopy(got, w.Key, 0, &get))
	}))
	require.NoError(t, p.Endpoint.Await(deadline(t), &get))
	assert.Equal(t, w.Want, got)
}

var peerFailures = ucttest.Remote(func(n *ucttest.Node, _ ucttest.None) int { return len(n.Failures) })

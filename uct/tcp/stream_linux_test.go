package tcp

import (
	"context"
	"encoding/binary"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/cpu/clock"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// bulkSize is a message that goes straight to the socket.
const bulkSize = 64 << 10

func connected(tb testing.TB, keepalive time.Duration) (a, b *node, ab, ba *uct.Endpoint) {
	a, b = newNode(tb, Transport{}, keepalive), newNode(tb, Transport{}, keepalive)
	ab, ba = pair(a, b)
	requireDelivers(tb, ab, a, b)
	b.received = nil
	return a, b, ab, ba
}

func segmentsSent(t *testing.T, ep *uct.Endpoint) int {
	info, err := unix.GetsockoptTCPInfo(int(driverOf(ep).stream.sock), unix.IPPROTO_TCP, unix.TCP_INFO)
	require.NoError(t, err)
	return int(info.Data_segs_out)
}

func TestLoneMessageLeavesInsideItsCall(t *testing.T) {
	_, _, ab, _ := connected(t, -1)
	for range 3 {
		time.Sleep(time.Millisecond)
		before := segmentsSent(t, ab)
		require.NoError(t, ab.AmShort(1, 0, nil))
		require.Equal(t, before+1, segmentsSent(t, ab))
	}
}

func TestSmallMessagesShareSystemCalls(t *testing.T) {
	a, b, ab, _ := connected(t, -1)
	const messages = 20000
	before := segmentsSent(t, ab)
	for range messages {
		require.NoError(t, ab.AmShort(1, 0, nil))
	}
	require.NoError(t, flush(t, ab, a, b))
	require.Len(t, b.received, messages)
	require.Less(t, segmentsSent(t, ab)-before, messages/10)
}

func TestWriteToOnePeerDoesNotEndABurstToAnother(t *testing.T) {
	a, b, small, _ := connected(t, -1)
	large, _ := pair(a, b)
	requireDelivers(t, large, a, b)
	buf := make([]byte, maxAccess) // which takes several times holdTime to write
	region, key := a.register(buf), b.share(make([]byte, len(buf)), a)
	// Anything else that holds up the sender does end the burst, so once is enough.
	until(t, func() bool {
		require.NoError(t, errors.Join(flush(t, small, a, b), flush(t, large, a, b)))
		err := errors.Join(small.AmShort(2, 0, nil), large.PutZcopy(buf, region, key, 0, nil), small.AmShort(2, 0, nil))
		require.NoError(t, err)
		return driverOf(small).stream.held
	})
}

func sendShort(ep *uct.Endpoint, data []byte) error {
	return ep.AmShort(1, binary.LittleEndian.Uint64(data), data[uct.AmHeaderSize:])
}

func TestLargeMessageIsRefusedRatherThanCopiedForAFullSocket(t *testing.T) {
	a, b, ab, _ := connected(t, -1)
	var want [][]byte
	for {
		message := noise(bulkSize - len(want)%100)
		if err := sendShort(ab, message); err != nil {
			require.Equal(t, ucs.ErrNoResource, err)
			break
		}
		want = append(want, message)
	}
	out := driverOf(ab).stream.out
	out.Lock()
	held := out.pending()
	out.Unlock()
	require.LessOrEqual(t, held, frameHeaderSize+bulkSize)
	require.NoError(t, flush(t, ab, a, b))
	require.Equal(t, want, b.received)
}

func TestEndOfALargeMessageDoesNotStayInTheSocket(t *testing.T) {
	_, b, ab, _ := connected(t, -1)
	message := noise(directBytes + 100)
	require.NoError(t, errors.Join(sendShort(ab, message), sendShort(ab, message)))
	out := driverOf(ab).stream.out
	// The kernel would send it after 200 ms, so its arrival alone shows nothing.
	until(t, func() bool {
		out.Lock()
		defer out.Unlock()
		return !out.corked && len(b.received) == 2
	}, b)
	require.Equal(t, [][]byte{message, message}, b.received)
}

func TestAcceptedMessagesLeaveWithoutTheWorker(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := newNode(t, Transport{}, -1), newNode(t, Transport{}, -1)
	ab := a.connect(b.Address())
	// Before the connection is up, in a burst, and with the socket full.
	for _, burst := range []struct{ count, size int }{{3, 8}, {3, 8}, {1 << 20, bulkSize}} {
		b.received = nil
		var want [][]byte
		for i := 0; i < burst.count; i++ {
			message := noise(burst.size - i%8)
			if sendBytes(ab, message) != nil {
				break
			}
			want = append(want, message)
		}
		until(t, func() bool { return len(b.received) == len(want) }, b)
		require.Equal(t, want, b.received)
	}
}

func TestStoppedReceiverHoldsItsSenderBack(t *testing.T) {
	a, b, ab, _ := connected(t, -1)
	message, accepted := noise(5000), 0
	for refusals := 0; refusals < 100; a.Worker().Progress() {
		if err := sendBytes(ab, message); err == nil {
			accepted++
		} else {
			require.Equal(t, ucs.ErrNoResource, err)
			refusals++
		}
	}
	out := driverOf(ab).stream.out
	out.Lock()
	held := cap(out.buf)
	out.Unlock()
	require.Less(t, held, 2*outboxLimit)
	require.NoError(t, flush(t, ab, a, b))
	require.Len(t, b.received, accepted)
	require.Equal(t, message, b.received[accepted-1])
}

func TestLargeTransfersCrossOnOneSocket(t *testing.T) {
	a, b, ab, ba := connected(t, -1)
	const size = 24<<20 + 13
	data := noise(size)
	var comp ucs.Completion
	var results [][]byte
	for _, side := range []struct {
		ep         *uct.Endpoint
		near, peer *node
	}{{ab, a, b}, {ba, b, a}} {
		got, put := make([]byte, size), make([]byte, size)
		results = append(results, got, put)
		require.NoError(t, side.ep.GetBcopy(got, side.peer.share(data, side.near), 0, &comp))
		require.NoError(t, side.ep.PutZcopy(data, side.near.register(data), side.peer.share(put, side.near), 0, &comp))
		require.NoError(t, side.ep.Flush(uct.FlushRemote, &comp))
	}
	until(t, func() bool { return comp.Pending() == 0 }, a, b)
	require.NoError(t, comp.Err())
	for _, result := range results {
		require.True(t, string(data) == string(result))
	}
}

func TestRegionClosedUnderAPutIsLeftAlone(t *testing.T) {
	a, b, ab, _ := connected(t, -1)
	data, target := noise(32<<20), make([]byte, 32<<20)
	region := b.register(target)
	packed, err := region.PackKey()
	require.NoError(t, err)
	key, err := a.Domain().UnpackKey(packed)
	require.NoError(t, err)
	require.NoError(t, ab.PutZcopy(data, a.register(data), key, 0, nil))
	until(t, func() bool { return target[0] == data[0] && target[1] == data[1] }, b)
	require.NoError(t, region.Close())
	clear(target)
	require.ErrorIs(t, flush(t, ab, a, b), ucs.ErrRemoteAccess)
	require.True(t, string(target) == string(make([]byte, len(target))))
}

func TestFlushSucceedsIfThePeerClosedAfterTheLastMessage(t *testing.T) {
	for _, delivered := range []bool{true, false} {
		a, b, ab, ba := connected(t, -1)
		require.NoError(t, ab.AmShort(1, 0, nil))
		until(t, func() bool { return !delivered || len(b.received) == 1 }, b)
		require.NoError(t, ba.Close())
		if err := flush(t, ab, a); delivered {
			require.NoError(t, err)
		} else {
			require.ErrorIs(t, err, ucs.ErrPeerFailed)
		}
	}
}

func TestOnlyStreamMissesNothingOutsideTheEventSet(t *testing.T) {
	a, b, busy, back := connected(t, -1)
	i := b.driver()
	stepAside := func() {
		until(t, func() bool {
			requireDelivers(t, busy, a, b)
			return i.aside
		})
		b.received = nil
	}
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()

	stepAside()
	other, partner := pair(a, b)
	requireDelivers(t, other, a, b)
	requireDelivers(t, busy, a, b)
	require.NoError(t, partner.Close())

	stepAside()
	for !b.Worker().Arm() {
		b.Worker().Progress()
	}
	require.NoError(t, busy.AmShort(1, 0, nil))
	for len(b.received) == 0 {
		require.NoError(t, b.Worker().Sleep(ctx))
		b.Worker().Progress()
		if len(b.received) == 0 {
			b.Worker().Arm()
		}
	}

	stepAside()
	data, target := noise(16<<20), make([]byte, 16<<20) // which fills the socket
	require.NoError(t, back.PutZcopy(data, b.register(data), a.share(target, b), 0, nil))
	require.NoError(t, flush(t, back, a, b))
	require.True(t, string(data) == string(target))

	stepAside()
	require.NoError(t, back.Close())
	other, _ = pair(a, b)
	requireDelivers(t, other, a, b)
}

func TestEnoughEndsAStreamsTurn(t *testing.T) {
	a, b, ab, _ := connected(t, -1)
	got := 0
	require.NoError(t, b.SetHandler(1, func(m uct.Message) { got++; m.Enough() }))
	// After a large put each read is short, so the socket need not hold much.
	data := noise(bulkyBytes)
	require.NoError(t, ab.PutZcopy(data, a.register(data), b.share(make([]byte, len(data)), a), 0, nil))
	until(t, func() bool { return b.driver().only.bulky && b.driver().only.link.Rest() == 0 }, a, b)
	const count, bulkyRead = 20, len(stream{}.stub)
	const size = bulkyRead - frameHeaderSize
	for range count {
		require.NoError(t, sendBytes(ab, data[:size]))
	}
	until(t, func() bool {
		n, err := unix.IoctlGetInt(int(b.driver().only.sock), unix.SIOCINQ)
		return err != nil || n == count*bulkyRead
	}, a)
	b.Worker().Progress()
	require.Equal(t, 1, got)
	until(t, func() bool { return got == count }, b)
}

func TestPanickingHandlerLosesNoOtherMessage(t *testing.T) {
	a, b, ab, _ := connected(t, -1)
	require.NoError(t, b.SetHandler(2, func(uct.Message) { panic("handler") }))
	_, err := ab.PostBatch([]uct.BatchOp{{ID: 2}, {ID: 1, Header: 7}})
	require.NoError(t, err)
	require.Panics(t, func() { until(t, func() bool { return false }, b) })
	require.NoError(t, flush(t, ab, a, b))
	require.Equal(t, [][]byte{{7, 0, 0, 0, 0, 0, 0, 0}}, b.received)
}

// TestSleeperLearnsOfAKilledPeer logs how long that takes, from before the signal.
func TestSleeperLearnsOfAKilledPeer(t *testing.T) {
	p := ucttest.NewPair(t, acrossProcesses)
	p.Works(p.Endpoint)
	killed := make(chan struct{})
	var start atomic.Int64
	time.AfterFunc(20*time.Millisecond, func() {
		start.Store(int64(clock.Now()))
		p.Peer.Kill()
		close(killed)
	})
	require.NoError(t, p.Worker.ProgressUntil(t.Context(), func() bool { return len(p.Failures) > 0 }))
	t.Logf("noticed after %v", clock.Now()-time.Duration(start.Load()))
	<-killed
	require.Len(t, p.Failures, 1)
	require.ErrorIs(t, p.Failures[0], ucs.ErrPeerFailed)
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}

// quietEndpoints connects n endpoints of a to b, and has each carry a large
// message once.
func quietEndpoints(tb testing.TB, a, b *node, n int) {
	for range n {
		ab, _ := pair(a, b)
		require.NoError(tb, sendBytes(ab, make([]byte, bulkSize)))
		require.NoError(tb, flush(tb, ab, a, b))
		b.received = nil
	}
}

func TestQuietEndpointsHoldNoBuffers(t *testing.T) {
	const pairs = 400
	a, b, _, _ := connected(t, 0)
	before := liveHeap()
	quietEndpoints(t, a, b, pairs)
	each := (liveHeap() - before) / (2 * pairs)
	t.Logf("%d bytes for each endpoint", each)
	require.Less(t, each, 8<<10)
}

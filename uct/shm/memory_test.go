//go:build linux

package shm

import (
	"bytes"
	"os"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/ucttest"
)

func needCrossMemory(t *testing.T, p *ucttest.Pair) *endpoint {
	ep := driverOf(p.Endpoint)
	p.Until("the welcome", func() bool { return ep.ready })
	if ep.peer.cross.pid == 0 {
		testenv.Missing(t, "permission for process_vm_readv on a child")
	}
	return ep
}

func TestLargeAccessNeedsNoTargetProgress(t *testing.T) {
	p := ucttest.NewPair(t, acrossProcesses(t, Transport{}))
	needCrossMemory(t, p)
	p.Peer.Pause()
	for _, kind := range []ucttest.Kind{ucttest.GoSlice, ucttest.Allocated} {
		w := p.Expose(kind, 2*maxCrossCopy+12345, uct.RemoteAll)
		roundTrip(t, p, w)
		w.Check()
	}
}

func TestAnotherProcessUnderThePeersPIDIsNotWritten(t *testing.T) {
	p := ucttest.NewPair(t, acrossProcesses(t, Transport{}))
	ep := needCrossMemory(t, p)
	w := p.Expose(ucttest.GoSlice, minCrossWrite, uct.RemoteAll)
	iov := []uct.IOV{{Buf: make([]byte, minCrossWrite)}}
	genuine := ep.peer.cross

	ep.peer.cross.token[0]++
	require.False(t, ep.crossGet(iov, w.Key, 0))
	clear(iov[0].Buf)
	ep.peer.cross.canaryAt = wordSize // never mapped
	require.False(t, ep.crossPut(iov, w.Key, 0))
	w.Check()

	ep.peer.cross = genuine
	require.NoError(t, unix.Shutdown(ep.connection.fd, unix.SHUT_RDWR))
	require.False(t, ep.crossPut(iov, w.Key, 0))
	w.Check()
}

func TestRegionStaysOpenUnderAPeersWrite(t *testing.T) {
	testenv.CheckLeaks(t)
	p := ucttest.NewPair(t, inProcess(Transport{}))
	a, b := loopback(t, p)
	region, err := p.Domain.Register(make([]byte, 100), uct.RemoteWrite)
	require.NoError(t, err)
	writer := driverOf(a)
	atomic.StoreUint64(writer.own(writing), driver.RegionOf(region).Registration.Handle.(*registration).digest)

	// Hanging up on the writer does not make its write end.
	require.NoError(t, b.Close())
	require.ErrorIs(t, region.Close(), ucs.ErrBusy)
	require.NotZero(t, atomic.LoadUint64(writer.connection.segment.word(acceptor, gone)))
	require.NoError(t, a.Close())
	require.NoError(t, region.Close())
}

func TestPeersCannotWriteReadOnlyMemoryOrResizeAny(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{}))
	descriptor := func(access uct.Access) int {
		region, err := p.Domain.Allocate(100, access)
		require.NoError(t, err)
		return driver.RegionOf(region).Allocation.(*mem.Block).FD()
	}
	for _, fd := range []int{descriptor(uct.RemoteRead), driverOf(p.Endpoint).iface.domain.ledger.FD()} {
		_, err := mapForeign(fd, 100, true)
		require.ErrorIs(t, err, unix.EPERM)
		_, err = unix.Pwrite(fd, []byte{1}, 0)
		require.ErrorIs(t, err, unix.EPERM)
		view, err := mapForeign(fd, 100, false)
		require.NoError(t, err)
		require.Error(t, unix.Mprotect(view.Bytes(), unix.PROT_READ|unix.PROT_WRITE))
		unmap(view)
	}
	require.ErrorIs(t, unix.Ftruncate(descriptor(uct.RemoteAll), 0), unix.EPERM)
}

var tidyOften = uct.InterfaceConfig{Keepalive: 5 * time.Millisecond}

func TestClosedRegionsAreRefusedAndUnmapped(t *testing.T) {
	p := ucttest.NewPairWith(t, inProcess(Transport{}), tidyOften)
	i := driverOf(p.Endpoint).iface
	var windows []*ucttest.Window
	for range 2 * recentMappings {
		windows = append(windows, p.Expose(ucttest.Allocated, 100, uct.RemoteAll))
	}
	for _, w := range append(windows, windows...) {
		roundTrip(t, p, w)
		w.Check()
	}
	require.Equal(t, len(windows), i.mappings)
	i.unmapAnyRegion() // as at the limit
	for _, w := range windows {
		roundTrip(t, p, w)
		w.Check()
		w.Close()
	}

	var comp ucs.Completion
	require.NoError(t, p.Endpoint.PutShort(make([]byte, 8), windows[len(windows)-1].Key, 0))
	require.NoError(t, p.Endpoint.Flush(uct.FlushRemote, &comp))
	other := p.Connect(p.Peer) // keeps the peer known
	p.Until("the refusal", func() bool { return comp.Pending() == 0 })
	require.ErrorIs(t, comp.Err(), ucs.ErrRemoteAccess)
	p.Until("the regions to be unmapped", func() bool { return i.mappings == 0 })
	p.Works(other)
}

func TestKeyThatWasJustUsedIsStillChecked(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{}))
	w, slice := p.Expose(ucttest.Allocated, 100, uct.RemoteAll), p.Expose(ucttest.GoSlice, 8, uct.RemoteAll)
	put := func() error { return p.Endpoint.PutShort(w.Want[:8], w.Key, 0) }
	use := func() {
		p.Post(put)
		require.NoError(t, put())
		require.Same(t, w.Key, driverOf(p.Endpoint).last.key)
	}
	use()
	require.ErrorIs(t, p.Endpoint.PutShort(make([]byte, 8), w.Key, 93), ucs.ErrRemoteAccess)

	p.Peer.Pause()
	require.NoError(t, p.Endpoint.PutShort(slice.Want, slice.Key, 0))
	use()
	require.NoError(t, p.Endpoint.Fence())
	require.ErrorIs(t, put(), ucs.ErrNoResource, "it would overtake the put in the ring")
	p.Peer.Resume()

	use()
	driverOf(p.Endpoint).iface.unmapAnyRegion()
	use()
	require.NoError(t, w.Key.Close())
	require.ErrorIs(t, p.Endpoint.PutShort(make([]byte, 8), w.Key, 0), ucs.ErrClosed)
	w.Check()
}

// A get that overlaps the closing of its region has the old bytes, or fails.
func TestGetNeverReturnsTheZerosOfAClosedRegion(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{}))
	want, got := bytes.Repeat([]byte{7}, 1<<20), make([]byte, 1<<20)
	for range 20 {
		ep, _ := loopback(t, p)
		region, err := p.Domain.Allocate(len(want), uct.RemoteAll)
		require.NoError(t, err)
		copy(region.Bytes(), want)
		packed, err := region.PackKey()
		require.NoError(t, err)
		key, err := p.Domain.UnpackKey(packed)
		require.NoError(t, err)

		var comp ucs.Completion
		get := func() error { return ep.GetBcopy(got, key, 0, &comp) }
		p.Post(get)
		closed := make(chan error, 1)
		go func() { closed <- region.Close() }()
		for comp.Pending() == 0 {
			require.EqualValues(t, 7, got[len(got)-1])
			require.NoError(t, get())
		}
		require.NoError(t, <-closed)
		p.Until("the refusal", func() bool { return comp.Pending() == 0 })
		require.ErrorIs(t, comp.Err(), ucs.ErrRemoteAccess)
	}
}

func residentPages(t *testing.T, memory []byte) int {
	pages := make([]byte, len(memory)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)), uintptr(unsafe.Pointer(&pages[0])))
	require.Zero(t, errno)
	return len(pages) - bytes.Count(pages, []byte{0})
}

func TestQuietRingGivesItsPagesBack(t *testing.T) {
	p := ucttest.NewPairWith(t, inProcess(Transport{}), tidyOften)
	for id := range 3 {
		p.Peer.StartStream(id, 3000)
		p.AwaitStream(id, 3000)
		ring := driverOf(p.Endpoint).inbound.connection.segment[:halfSegment]
		p.Until("the ring to shrink", func() bool { return residentPages(t, ring) <= 2 })
	}
}

// crowd connects count more endpoints to the peer, and sends a message on each.
func crowd(p *ucttest.Pair, count int) (all []*uct.Endpoint) {
	for range count {
		ep := p.Connect(p.Peer)
		p.Works(ep)
		all = append(all, ep)
	}
	return all
}

var sendOnAll = ucttest.Remote(func(n *ucttest.Node, _ ucttest.None) (count uint64) {
	for _, ep := range n.Endpoints {
		require.NoError(n.T, ep.AmShort(1, 0, nil))
	}
	return uint64(len(n.Endpoints))
})

// hearFromAll has each of the peer's endpoints send a message here.
func hearFromAll(p *ucttest.Pair) {
	want := p.Interface.Counters().Received.Calls + sendOnAll(p.Peer, ucttest.None{})
	p.Until("a message from each", func() bool { return p.Interface.Counters().Received.Calls == want })
}

func TestQuietPeersAreNotPolledYetAreHeard(t *testing.T) {
	testenv.CheckLeaks(t)
	p := ucttest.NewPair(t, acrossProcesses(t, Transport{}))
	crowd(p, groupSlots/2+50) // two slots each, so that the bell has two groups
	i := driverOf(p.Endpoint).iface
	for range 3 {
		hearFromAll(p)
		for range 3 * longRun {
			p.Worker.Progress()
		}
		require.LessOrEqual(t, len(i.active), alwaysPolled)
	}
}

//go:build guest

package verbs

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"runtime"
	"runtime/debug"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ucs"
)

var anyDriverTests = []func(*testing.T){
	testEveryOperationMovesItsBytes,
	testUnreliableConnection,
	testSharedReceiveQueue,
	testBadRequestsPostNothing,
	testRemoteAccessIsExact,
	testAWindowCarriesEveryOperation,
	testAWindowGivesNoMoreThanItsBytes,
	testWindowsRefuseMisuse,
	testRemappedMemoryGivesNewBytes,
	testPostingAndPollingAllocateNothing,
	testSleepersMissNoCompletion,
	testSharedChannel,
	testConcurrentPostersAndClose,
	testCloseTearsDownInOrder,
	testDrainResetAndReuse,
	testRNRDelayOfLivePair,
}

// rxeTests depend on the devices of guest.SoftRoCE.
var rxeTests = []func(*testing.T){
	testPortsOfDifferentMTUUseTheSmaller,
	testDatagramsFollowTheSmallerMTU,
	testPathOptionsReachTheDevice,
	testFullQueueTakesWhatFits,
	testDiscovery,
	testBrokenDevicesAreExplained,
	testLockedMemoryLimitIsExplained,
	testFailedSetupLeavesNothing,
	testKilledPeerWakesSleeper,
	testCutWireWakesSleeper,
}

func testEveryOperationMovesItsBytes(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{Cap: ibv.QPCap{SendSGE: 3, RecvSGE: 2}}, ibv.PortOptions{})
	src, dst := a.register(pattern(5000, 1)), b.alloc(5000)

	must(b.qp.PostRecv(ibv.RecvWR{ID: 7, SGL: []ibv.SGE{dst.SGE(dst.b[3000:]), dst.SGE(dst.b[:3000])}}))(t)
	sent := a.do(ibv.SendWR{ID: 9, Op: ibv.OpSendImm, Imm: 0x01020304, SGL: []ibv.SGE{src.SGE(src.b[:10]), {}, src.SGE(src.b[10:])}})
	assert.Equal(t, []any{uint64(9), ibv.OpSend, a.qp.Num()}, []any{sent.ID, sent.Op, sent.QPN})
	got := b.success()
	assert.Equal(t, []any{uint64(7), ibv.OpRecv, true, uint32(0x01020304), uint32(5000)}, []any{got.ID, got.Op, got.HasImm, got.Imm, got.Len})
	assert.Equal(t, src.b, append(bytes.Clone(dst.b[3000:]), dst.b[:3000]...))

	for _, inline := range [][]byte{nil, pattern(a.qp.Cap().Inline, 2)} {
		b.postRecv(0, dst)
		a.do(ibv.SendWR{Inline: inline})
		got = b.success()
		assert.False(t, got.HasImm)
		assert.Equal(t, string(inline), string(dst.b[:got.Len]))
	}

	must(b.qp.PostRecv(ibv.RecvWR{}))(t)
	a.do(ibv.SendWR{Op: ibv.OpWriteImm, Imm: 5, SGL: src.sgl(), Remote: dst.Remote(0)})
	got = b.success()
	assert.Equal(t, []any{ibv.OpRecvWriteImm, uint32(5), uint32(5000)}, []any{got.Op, got.Imm, got.Len})
	assert.Equal(t, src.b, dst.b)

	words, old := b.alloc(16), a.alloc(8)
	word := func(b []byte) uint64 { return binary.NativeEndian.Uint64(b) }
	binary.NativeEndian.PutUint64(words.b[8:], 0x01020304050607ff)
	assert.Equal(t, ibv.OpFetchAdd, a.do(ibv.SendWR{Op: ibv.OpFetchAdd, Operand: 1, SGL: old.sgl(), Remote: words.Remote(8)}).Op)
	assert.Equal(t, []uint64{0x01020304050607ff, 0x0102030405060800}, []uint64{word(old.b), word(words.b[8:])})
	a.do(ibv.SendWR{Op: ibv.OpCompareSwap, Compare: 1, Operand: 2, SGL: old.sgl(), Remote: words.Remote(8)})
	a.do(ibv.SendWR{Op: ibv.OpCompareSwap, Compare: word(old.b), Operand: 3, SGL: old.sgl(), Remote: words.Remote(8)})
	assert.Equal(t, []uint64{0x0102030405060800, 0, 3}, []uint64{word(old.b), word(words.b), word(words.b[8:])})
}

func testUnreliableConnection(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{Type: ibv.UC}, ibv.PortOptions{})
	src, dst := a.register(pattern(3000, 1)), b.alloc(3000)
	must(b.qp.PostRecv(ibv.RecvWR{}))(t)
	a.do(ibv.SendWR{Op: ibv.OpWriteImm, SGL: src.sgl(), Remote: dst.Remote(0)})
	b.success()
	assert.Equal(t, src.b, dst.b)
	_, err := a.qp.PostSend(ibv.SendWR{Op: ibv.OpRead, SGL: src.sgl(), Remote: dst.Remote(0)})
	assert.ErrorContains(t, err, "cannot post read on UC")
}

func testPortsOfDifferentMTUUseTheSmaller(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{}, ibv.PortOptions{})
	require.Equal(t, []ibv.MTU{ibv.MTU4096, ibv.MTU1024}, []ibv.MTU{a.port.Address.MTU, b.port.Address.MTU})
	for _, ends := range [][2]*node{{a, b}, {b, a}} {
		assert.Equal(t, ibv.MTU1024, must(ends[0].qp.Query())(t).Path.MTU)
		checkWriteAndRead(ends[0], ends[1], 1, 1025, 1<<20)
	}
}

func checkWriteAndRead(from, to *node, sizes ...int) {
	for _, size := range sizes {
		src, dst, back := from.register(pattern(size, 1)), to.alloc(size), from.alloc(size)
		from.do(ibv.SendWR{Op: ibv.OpWrite, SGL: src.sgl(), Remote: dst.Remote(0)})
		from.do(ibv.SendWR{Op: ibv.OpRead, SGL: back.sgl(), Remote: dst.Remote(0)})
		require.True(from.t, bytes.Equal(src.b, dst.b) && bytes.Equal(src.b, back.b), "%d bytes", size)
	}
}

func testDatagramsFollowTheSmallerMTU(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{Type: ibv.UD}, ibv.PortOptions{})
	for _, ends := range [][2]*node{{a, b}, {b, a}} {
		from, to := ends[0], ends[1]
		dest, src, dst := from.destOf(to), from.register(pattern(1025, 1)), to.alloc(ibv.GRHLen+1024)
		assert.Equal(t, 1024, dest.AH.MaxMessage())
		for _, size := range []int{1, 1024} {
			to.postRecv(0, dst)
			from.do(ibv.SendWR{To: dest, SGL: []ibv.SGE{src.SGE(src.b[:size])}})
			wc := to.success()
			assert.Equal(t, src.b[:size], dst.b[ibv.GRHLen:wc.Len])
			assert.Equal(t, from.qp.Num(), wc.SrcQPN)
		}
		_, err := from.qp.PostSend(ibv.SendWR{To: dest, SGL: src.sgl()})
		assert.Equal(t, &ucs.LimitError{What: "datagram size", Need: 1025, Limit: 1024}, err)
		require.NoError(t, dest.AH.Close())
		_, err = from.qp.PostSend(ibv.SendWR{To: dest})
		assert.ErrorIs(t, err, ucs.ErrClosed)
	}
}

func testPathOptionsReachTheDevice(t *testing.T) {
	a := openNode(t, "rxe0", ibv.PortOptions{GID: "fd00::1", TrafficClass: 104, AckTimeout: 67 * time.Millisecond, Retries: 3})
	b := openNode(t, "rxe0", ibv.PortOptions{GID: "fd00::1", ReadDepth: 2, MTU: ibv.MTU512})
	connect(t, a.createQP(ibv.QPConfig{}), b.createQP(ibv.QPConfig{}))
	attr := must(a.qp.Query())(t)
	assert.Equal(t, []any{ibv.StateReadyToSend, b.qp.Num()}, []any{attr.State, attr.RemoteQPN})
	p := attr.Path
	assert.Equal(t, "fd00::1", p.DGID.String())
	assert.Equal(t, []uint8{a.port.GID.Index, 104, 14, 3, 2, uint8(ibv.MTU512)},
		[]uint8{p.SGIDIndex, p.TrafficClass, uint8(p.AckTimeout), p.Retries, p.ReadDepth, uint8(p.MTU)})
	checkWriteAndRead(a, b, 2000)

	v4 := openNode(t, "rxe1", ibv.PortOptions{})
	assert.ErrorIs(t, v4.createQP(ibv.QPConfig{}).Connect(a.qp.Address()), ucs.ErrUnreachable)
	assert.ErrorIs(t, a.qp.SetAlternatePath(p), errors.ErrUnsupported)
}

func testSharedReceiveQueue(t *testing.T) {
	a, b := openNode(t, devices[0], ibv.PortOptions{}), openNode(t, devices[1], ibv.PortOptions{})
	srq := must(b.pd.CreateSRQ(ibv.SRQConfig{MaxWR: 5}))(t)
	assert.Equal(t, 7, srq.Config().MaxWR, "as granted: a power of two, less one")
	dst := b.alloc(4)
	for i := range dst.b {
		must(srq.PostRecv(ibv.RecvWR{ID: uint64(i), SGL: []ibv.SGE{dst.SGE(dst.b[i : i+1])}}))(t)
	}
	require.NoError(t, srq.SetLimit(2))
	for i := range 3 {
		connect(t, a.createQP(ibv.QPConfig{}), b.createQP(ibv.QPConfig{SRQ: srq}))
		a.do(ibv.SendWR{Inline: []byte{byte('a' + i)}})
		wc := b.success()
		assert.Equal(t, []any{uint64(i), b.qp.Num()}, []any{wc.ID, wc.QPN})
	}
	assert.Equal(t, "abc\x00", string(dst.b))
	assert.Same(t, srq, b.awaitEvent(ibv.EventSRQLimit).SRQ)
	require.NoError(t, b.qp.Drain(deadline(t), func(wc ibv.WC) { t.Errorf("the pair held no receive: %+v", wc) }))
	assert.Same(t, b.qp, b.awaitEvent(ibv.EventLastWQE).QP)
}

func testBadRequestsPostNothing(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{SignalAll: true}, ibv.PortOptions{})
	local, remote := a.alloc(8), b.alloc(16)
	good := ibv.SendWR{Op: ibv.OpWrite, Inline: []byte("written"), Remote: remote.Remote(0)}
	for want, bad := range map[string]ibv.SendWR{
		"reserved":             {ID: math.MaxUint64},
		"cannot post receive":  {Op: ibv.OpRecv},
		"flags":                {Flags: 0x80},
		"inline data":          {Inline: make([]byte, a.qp.Cap().Inline+1)},
		"Inline goes only":     {Op: ibv.OpRead, Inline: []byte{1}},
		"buffers in a request": {SGL: make([]ibv.SGE, a.qp.Cap().SendSGE+1)},
		"message size":         {SGL: []ibv.SGE{{Length: math.MaxUint32}}},
		"one buffer of 8":      {Op: ibv.OpFetchAdd},
		"multiple of 8":        {Op: ibv.OpFetchAdd, SGL: local.sgl(), Remote: remote.Remote(4)},
	} {
		n, err := a.qp.PostSend(good, bad)
		assert.Zero(t, n)
		assert.ErrorIs(t, err, ucs.ErrInvalid)
		assert.ErrorContains(t, err, want)
	}
	assert.Equal(t, uint64(1), a.do(ibv.SendWR{ID: 1, Op: ibv.OpRead, SGL: local.sgl(), Remote: remote.Remote(0)}).ID)
	assert.Equal(t, make([]byte, 16), remote.b)

	assert.ErrorContains(t, a.qp.Connect(b.qp.Address()), `state is "ready to send"`)
	_, err := a.createQP(ibv.QPConfig{}).PostSend(good)
	assert.ErrorIs(t, err, ucs.ErrNotConnected)
}

func testFullQueueTakesWhatFits(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{SignalAll: true, Cap: ibv.QPCap{SendWR: 5, RecvWR: 2}}, ibv.PortOptions{})
	require.Equal(t, ibv.QPCap{SendWR: 7, RecvWR: 3, SendSGE: 4, RecvSGE: 1, Inline: 64}, a.qp.Cap(), "as granted")
	sends := make([]ibv.SendWR, 20)
	for i := range sends {
		sends[i] = ibv.SendWR{Op: ibv.OpSendImm, Imm: uint32(i)}
	}
	n, err := a.qp.PostSend(sends...)
	require.Equal(t, []any{7, ucs.ErrNoResource}, []any{n, err})
	for i := range sends {
		must(b.qp.PostRecv(ibv.RecvWR{}))(t)
		require.Equal(t, uint32(i), b.success().Imm)
		a.success()
		if n < len(sends) {
			n += must(a.qp.PostSend(sends[n]))(t)
		}
	}
	n, err = b.qp.PostRecv(make([]ibv.RecvWR, 4)...)
	assert.Equal(t, []any{3, ucs.ErrNoResource}, []any{n, err})
}

func testRemoteAccessIsExact(t *testing.T) {
	for name, c := range map[string]struct {
		region, pair ibv.Access
		offset       uint64
		closed       bool
	}{
		"one byte past the end": {region: ibv.RemoteWrite, offset: 1},
		"read-only region":      {region: ibv.RemoteRead},
		"read-only pair":        {region: ibv.RemoteWrite, pair: ibv.RemoteRead},
		"closed region":         {region: ibv.RemoteWrite, closed: true},
	} {
		a, b := pair(t, ibv.QPConfig{Access: c.pair}, ibv.PortOptions{})
		target := make([]byte, 24)
		mr := must(b.pd.Register(target[8:16], c.region))(t)
		if c.closed {
			require.NoError(t, mr.Close())
		}
		wc := a.try(ibv.SendWR{Op: ibv.OpWrite, Inline: []byte("12345678"), Remote: mr.Remote(c.offset)})
		assert.ErrorIs(t, wc.Err(), ucs.ErrRemoteAccess, name)
		assert.Equal(t, make([]byte, 24), target, name)
	}
}

func testRemappedMemoryGivesNewBytes(t *testing.T) {
	const size = 64 << 10
	a, b := pair(t, ibv.QPConfig{}, ibv.PortOptions{})
	got := a.alloc(size)
	check := func(target buffer, want []byte) {
		a.do(ibv.SendWR{Op: ibv.OpRead, SGL: got.sgl(), Remote: target.Remote(0)})
		require.True(t, bytes.Equal(want, got.b))
		require.NoError(t, target.Close())
	}
	mapping := must(unix.Mmap(-1, 0, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON))(t)
	for round := range byte(3) {
		must(unix.MmapPtr(-1, 0, unsafe.Pointer(&mapping[0]), size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_FIXED))(t)
		copy(mapping, pattern(size, round))
		check(b.register(mapping), pattern(size, round))
	}
	require.NoError(t, unix.Munmap(mapping))

	for round := range byte(3) {
		var local [size]byte // would be on the stack, were it not registered
		target := b.register(local[:])
		growStack(100 << round)
		debug.FreeOSMemory()
		copy(local[:], pattern(size, round))
		check(target, pattern(size, round))

		// Only the region refers to these bytes.
		orphan := buffer{MR: b.register(pattern(size, round+10)).MR}
		debug.FreeOSMemory()
		runtime.KeepAlive(pattern(size, 99))
		check(orphan, pattern(size, round+10))
	}
}

func growStack(depth int) byte {
	var frame [1024]byte
	if depth > 0 {
		frame[depth%1024] = growStack(depth - 1)
	}
	return frame[depth/2%1024]
}

func testPostingAndPollingAllocateNothing(t *testing.T) {
	for _, typ := range []ibv.QPType{ibv.RC, ibv.UD} {
		a, b := pair(t, ibv.QPConfig{Type: typ, SignalAll: true}, ibv.PortOptions{})
		src, dst, dest := a.alloc(8), b.alloc(64), a.destOf(b)
		var failures int
		note := func(_ int, err error) {
			if err != nil {
				failures++
			}
		}
		collect := func(cq *ibv.CQ) {
			var wcs [2]ibv.WC
			for got := 0; got < 2 && failures == 0; {
				n, err := cq.Poll(wcs[got:])
				note(n, err)
				got += n
			}
			note(0, wcs[1].Err())
		}
		assert.Zero(t, testing.AllocsPerRun(50, func() {
			inline, sgl := [4]byte{1, 2, 3, 4}, [1]ibv.SGE{dst.SGE(dst.b)}
			note(b.qp.PostRecv(ibv.RecvWR{SGL: sgl[:]}, ibv.RecvWR{SGL: sgl[:]}))
			note(0, b.cq.Arm(true))
			note(a.qp.PostSend(ibv.SendWR{To: dest, SGL: []ibv.SGE{src.SGE(src.b)}}, ibv.SendWR{To: dest, Inline: inline[:]}))
			collect(a.cq)
			collect(b.cq)
		}), typ)
		assert.Zero(t, failures)
		assert.Contains(t, string(dst.b), "\x01\x02\x03\x04")
	}
}

func testSleepersMissNoCompletion(t *testing.T) {
	const sleepers, each = 4, 100
	a, b := pair(t, ibv.QPConfig{Cap: ibv.QPCap{SendWR: sleepers * each, RecvWR: sleepers * each}}, ibv.PortOptions{})
	short, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err := b.cq.Wait(short, make([]ibv.WC, 1))
	require.ErrorIs(t, err, context.DeadlineExceeded)

	must(b.qp.PostRecv(make([]ibv.RecvWR, sleepers*each)...))(t)
	ctx := deadline(t)
	var wg sync.WaitGroup
	for range sleepers {
		wg.Go(func() {
			for range each {
				_, err := b.cq.Wait(ctx, make([]ibv.WC, 1))
				assert.NoError(t, err)
			}
		})
	}
	for i := range each {
		must(a.qp.PostSend(make([]ibv.SendWR, sleepers)...))(t)
		time.Sleep(time.Duration(i%7) * 100 * time.Microsecond)
	}
	wg.Wait()
}

func testSharedChannel(t *testing.T) {
	a, b := openNode(t, devices[0], ibv.PortOptions{}), openNode(t, devices[1], ibv.PortOptions{})
	ch := must(b.dev.CreateCompChannel())(t)
	for range 2 {
		b.cq = must(b.dev.CreateCQ(ibv.CQConfig{Channel: ch}))(t)
		connect(t, a.createQP(ibv.QPConfig{}), b.createQP(ibv.QPConfig{}))
		must(b.qp.PostRecv(ibv.RecvWR{}, ibv.RecvWR{}))(t)
		require.NoError(t, b.cq.Arm(true))
		a.do(ibv.SendWR{})
		assert.Nil(t, must(ch.TryNext())(t), "it was not solicited")
		a.do(ibv.SendWR{Flags: ibv.Solicited})
		assert.Same(t, b.cq, must(ch.Next(deadline(t)))(t))
		assert.Equal(t, 2, must(b.cq.Poll(make([]ibv.WC, 4)))(t))
	}
	assert.ErrorIs(t, ch.Close(), ucs.ErrBusy)
}

func testConcurrentPostersAndClose(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{}, ibv.PortOptions{})
	counter := b.alloc(8)
	var wg sync.WaitGroup
	for range 3 {
		old := a.alloc(8)
		wg.Go(func() {
			var err error
			for err == nil || errors.Is(err, ucs.ErrNoResource) {
				if _, err = a.qp.PostSend(ibv.SendWR{Op: ibv.OpFetchAdd, Flags: ibv.Signaled, Operand: 1, SGL: old.sgl(), Remote: counter.Remote(0)}); err == nil {
					_, err = a.cq.Wait(t.Context(), make([]ibv.WC, 1))
				}
			}
			assert.ErrorIs(t, err, ucs.ErrClosed)
		})
	}
	for ctx := deadline(t); binary.NativeEndian.Uint64(counter.b) < 100; time.Sleep(time.Millisecond) {
		require.NoError(t, ctx.Err())
	}
	require.NoError(t, a.dev.Close())
	wg.Wait()
}

package mlx5sim_test

import (
	"encoding/binary"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/mlx5sim"
)

func TestSendWriteAndReadMoveBytes(t *testing.T) {
	for _, roce := range []bool{false, true} {
		t.Run(fmt.Sprint("RoCE=", roce), func(t *testing.T) {
			a, b := pair(t, mlx5sim.Config{RoCE: roce})
			data := pattern(9000)
			copy(a.memory.Bytes, data)

			b.srq.post(pointer(b.memory, 1, 9003))
			require.Equal(t, kindRequest, a.do(opSendImm, inline([]byte("hdr")), pointer(a.memory, 0, 5000), pointer(a.memory, 5000, 4000)).kind())
			got := b.rx.next(t)
			assert.Equal(t, []any{kindSendImm, 9003, uint32(7), uint32(testImm)}, []any{got.kind(), got.length(), got.userIndex(), got.imm()})
			assert.Equal(t, append([]byte("\x00hdr"), append(data, 0)...), b.memory.Bytes[:9005])

			require.Equal(t, kindRequest, a.do(opWrite, remote(b.memory, 20001), pointer(a.memory, 0, 9000)).kind())
			assert.Equal(t, data, b.memory.Bytes[20001:][:9000])
			require.Equal(t, 9000, a.do(opRead, remote(b.memory, 20001), pointer(a.memory, 30003, 9000)).length())
			assert.Equal(t, data, a.memory.Bytes[30003:][:9000])

			b.srq.post(pointer(b.memory, 0, 1))
			a.do(opWriteImm, remote(b.memory, 40000), inline([]byte("notified")))
			assert.Equal(t, kindWriteImm, b.rx.next(t).kind())
			assert.Equal(t, "notified", string(b.memory.Bytes[40000:][:8]))

			assert.Equal(t, kindRequest, a.do(opWrite, make([]byte, 16)).kind(), "an empty write needs no key")
			assert.Equal(t, kindRequest, a.do(opNOP).kind())
			assert.Equal(t, mlx5sim.Stats{Sends: 1, Writes: 3, Reads: 1, NOPs: 1, Completions: 6}, a.Stats())
			assert.NoError(t, a.fabric.Violations())
		})
	}
}

func TestCountersWrap(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{CQCounter: 1<<24 - 5, WQCounter: 1<<16 - 7})
	for i := range 600 {
		data := pattern(1 + i%200) // one to four blocks, so some straddle the ring's end
		b.srq.post(pointer(b.memory, 0, 256))
		require.Equal(t, kindRequest, a.do(opSend, inline(data)).kind())
		require.Equal(t, uint16(i-7)%16, b.rx.next(t).counter())
		require.Equal(t, data, b.memory.Bytes[:len(data)])
	}
	assert.NoError(t, a.fabric.Violations())
}

func TestLinkedListFollowsItsLinks(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{})
	order := []int{0, 9, 4}
	for i, slot := range order {
		entry := b.srq.Buf[slot*b.srq.Stride:]
		be.PutUint16(entry[2:], uint16(order[(i+1)%3]))
		copy(entry[16:], pointer(b.memory, slot, 1))
	}
	storeRecord(b.srq.Record, 3)
	for i, slot := range order {
		a.do(opSend, inline([]byte{byte(i + 1)}))
		assert.EqualValues(t, slot, b.rx.next(t).counter())
		assert.EqualValues(t, i+1, b.memory.Bytes[slot])
	}
}

func TestSmallDataIsScatteredToTheCQE(t *testing.T) {
	f := newFabric()
	n := newNode(t, f, mlx5sim.Config{})
	cfg := n.qpConfig()
	cfg.ScatterRecv, cfg.ScatterSend = true, true
	e := n.endpoint(must(n.pd.CreateRC(cfg)))
	e.connectTo(e, 5, nil)
	for _, size := range []int{1, 32, 33, 64, 65} {
		clear(n.memory.Bytes)
		data := pattern(size)
		copy(n.memory.Bytes, data)
		n.srq.post(pointer(n.memory, 1000, 100))
		e.do(opSend, inline(data))
		for at, c := range map[int]cqe{1000: n.rx.next(t), 2000: e.do(opRead, remote(n.memory, 0), pointer(n.memory, 2000, size))} {
			inEntry, inBuffer := data, make([]byte, size)
			if size > 64 {
				inEntry, inBuffer = nil, data
			}
			assert.Equal(t, inEntry, c.scattered())
			assert.Equal(t, inBuffer, n.memory.Bytes[at:][:size])
		}
	}
}

func TestAtomics(t *testing.T) {
	const old, all = 0x01020304_fffffffe, ^uint64(0)
	cases := []struct {
		name     string
		op       uint16
		size     int
		operands []uint64
		want     uint64
	}{
		{"add", opFAdd, 8, []uint64{3}, 0x01020305_00000001},
		{"swap if equal", opCSwap, 8, []uint64{9, old}, 9},
		{"keep if unequal", opCSwap, 8, []uint64{9, old + 1}, old},
		{"add 32", opMaskedFAdd, 4, []uint64{3, 0}, 0x01020304_00000001},
		{"xor", opMaskedFAdd | wide, 8, []uint64{0xff<<56 | 3, all}, 0xfe020304_fffffffd},
		{"two fields", opMaskedFAdd | wide, 8, []uint64{1<<32 | 3, 1 << 31}, 0x01020305_00000001},
		{"and 32", opMaskedCSwap, 4, []uint64{0xf0, 0, 0xffffff0f, 0}, 0x01020304_000000f0},
		{"masked compare", opMaskedCSwap | wide, 8, []uint64{0xaa, 0x01 << 56, 0xff, 0xff << 56}, 0x01020304_ffffffaa},
	}
	for _, bigEndian := range []bool{false, true} {
		t.Run(fmt.Sprint("BigEndian=", bigEndian), func(t *testing.T) {
			a, b := pair(t, mlx5sim.Config{BigEndianAtomics: bigEndian})
			require.Equal(t, bigEndian, a.dev.Caps().Atomics.BigEndian64)
			for _, c := range cases {
				binary.LittleEndian.PutUint64(b.memory.Bytes[8:], old)
				require.Equal(t, kindRequest, a.do(c.op, remote(b.memory, 8), operands(c.size, c.operands...), pointer(a.memory, 0, c.size)).kind(), c.name)
				assert.Equal(t, c.want, binary.LittleEndian.Uint64(b.memory.Bytes[8:]), c.name)
				reply := be.AppendUint64(nil, old)[8-c.size:]
				if c.size == 8 && !bigEndian {
					reply = binary.LittleEndian.AppendUint64(nil, old)
				}
				assert.Equal(t, reply, a.memory.Bytes[:c.size], c.name)
			}
		})
	}
}

func TestAtomicReplyInsideCQE(t *testing.T) {
	const old = 0x01020304_05060708
	for _, c := range []struct {
		cfg    mlx5sim.Config
		order  binary.ByteOrder
		length int
	}{
		{mlx5sim.Config{}, be, 0},
		{mlx5sim.Config{PlainCQEReplies: true}, binary.LittleEndian, 8},
		{mlx5sim.Config{PlainCQEReplies: true, BigEndianAtomics: true}, be, 8},
	} {
		f := newFabric()
		n, b := newNode(t, f, c.cfg), newNode(t, f, c.cfg).newRC()
		cfg := n.qpConfig()
		cfg.ScatterRecv, cfg.ScatterSend = true, true
		a := n.endpoint(must(n.pd.CreateRC(cfg)))
		connect(a, b, nil)
		binary.LittleEndian.PutUint64(b.memory.Bytes, old)
		entry := a.do(opFAdd, remote(b.memory, 0), operands(8, 1, 0), pointer(a.memory, 0, 8))
		assert.EqualValues(t, old, c.order.Uint64(entry[64:]))
		assert.Equal(t, c.length, entry.length())
		assert.Zero(t, be.Uint64(a.memory.Bytes), "the buffer")
	}
}

func TestDeviceMemoryIsAddressedFromZero(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{})
	must(a.pd.AllocDeviceMemory(64))
	k := must(a.pd.AllocDeviceMemory(2048))
	copy(k.Bytes[64:], "from the card")
	a.do(opWrite, remote(b.memory, 0), pointer(k, 64, 13))
	assert.Equal(t, "from the card", string(b.memory.Bytes[:13]))
	assert.EqualValues(t, 1, a.Stats().FromDeviceMemory)
	assert.Equal(t, localProtection, a.do(opWrite, remote(b.memory, 0), pointer(k, 2040, 9)).syndrome())
}

func TestBadAccessFailsTheConnection(t *testing.T) {
	one := inline([]byte{0xff})
	cases := map[string]struct {
		want int
		run  func(a, b *endpoint) cqe
	}{
		"past the end":     {remoteAccess, func(a, b *endpoint) cqe { return a.do(opWrite, remote(b.memory, 1<<16-1), inline([]byte{1, 2})) }},
		"before the start": {remoteAccess, func(a, b *endpoint) cqe { return a.do(opWrite, remote(b.memory, -1), one) }},
		"read only": {remoteAccess, func(a, b *endpoint) cqe {
			return a.do(opWrite, remote(must(b.pd.Register(b.memory.Bytes, devx.RemoteRead)), 0), one)
		}},
		"another PD": {remoteAccess, func(a, b *endpoint) cqe {
			return a.do(opWrite, remote(must(must(b.dev.AllocPD()).Register(b.memory.Bytes, allAccess)), 0), one)
		}},
		"a key whose number was reused": {remoteAccess, func(a, b *endpoint) cqe {
			stale := must(b.pd.Register(b.memory.Bytes, allAccess))
			at := remote(stale, 0)
			require.NoError(t, stale.Close())
			must(b.pd.Register(b.memory.Bytes, allAccess))
			return a.do(opWrite, at, one)
		}},
		"misaligned atomic": {invalidRequest, func(a, b *endpoint) cqe {
			return a.do(opFAdd, remote(b.memory, 4), operands(8, 1), pointer(a.memory, 0, 8))
		}},
		"local range":  {localProtection, func(a, b *endpoint) cqe { return a.do(opWrite, remote(b.memory, 0), pointer(a.memory, 1<<16, 1)) }},
		"0 means 2GiB": {localLength, func(a, b *endpoint) cqe { return a.do(opWrite, remote(b.memory, 0), pointer(a.memory, 0, 0)) }},
		"short receive": {invalidRequest, func(a, b *endpoint) cqe {
			b.srq.post(pointer(b.memory, 0, 1))
			c := a.do(opSend, inline([]byte{1, 2}))
			assert.Equal(t, localLength, b.rx.next(t).syndrome())
			return c
		}},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, mlx5sim.Config{})
			got := c.run(a, b)
			assert.Equal(t, []int{kindRequestError, c.want}, []int{got.kind(), got.syndrome()})
			assert.Equal(t, make([]byte, 1<<16), b.memory.Bytes)
			assert.Equal(t, flushed, a.do(opNOP).syndrome())
			assert.NoError(t, a.fabric.Violations())
		})
	}
}

func TestUnequalMTUsBreakLongMessages(t *testing.T) {
	f := newFabric()
	a, b := newNode(t, f, mlx5sim.Config{}).newRC(), newNode(t, f, mlx5sim.Config{MTU: 1024}).newRC()
	a.connectTo(b, 1, func(p *devx.Path) { p.MTU = ibpath.MTU4096 })
	b.connectTo(a, 1, nil)
	assert.Equal(t, kindRequest, a.do(opWrite, remote(b.memory, 0), pointer(a.memory, 0, 1024)).kind())
	assert.Equal(t, invalidRequest, a.do(opWrite, remote(b.memory, 0), pointer(a.memory, 0, 1025)).syndrome())
}

func TestErrorStateFlushesEveryEntryThenRaisesLastWQE(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{})
	events := must(a.dev.OpenEvents())
	require.NoError(t, events.SubscribeQP(a.qp, devx.EventLastWQE, 42))
	a.post(opNOP, 0)
	a.fabric.Settle()
	a.srq.post(pointer(a.memory, 0, 8))
	a.SetFaults(mlx5sim.Faults{Stall: true, FlushReceives: true})
	waiting := []uint16{a.post(opWrite, 0, remote(b.memory, 0), inline(pattern(100))), a.post(opNOP, 0)}
	require.NoError(t, a.qp.Fail())
	a.fabric.Settle()
	for _, index := range waiting {
		c := a.tx.next(t)
		assert.Equal(t, []int{flushed, int(index)}, []int{c.syndrome(), int(c.counter())})
	}
	a.tx.requireEmpty(t)
	assert.Equal(t, kindReceiveError, a.rx.next(t).kind())
	assert.Equal(t, []uint64{42}, drain(t, events))
	assert.Zero(t, b.memory.Bytes[0])
	assert.Equal(t, retryExceeded, b.do(opSend, inline([]byte{1})).syndrome())
}

func drain(t *testing.T, events *devx.Events) (cookies []uint64) {
	for {
		cookie, ok, err := events.Poll()
		require.NoError(t, err)
		if !ok {
			return cookies
		}
		cookies = append(cookies, cookie)
	}
}

func TestArming(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{})
	events := must(b.dev.OpenEvents())
	require.NoError(t, events.SubscribeCQ(b.rx.CQ, devx.EventCompletion, 1))
	eventsAfter := func(sends int, flags byte) int {
		for range sends {
			b.srq.post(pointer(b.memory, 0, 8))
			a.post(opSend, flags)
		}
		a.fabric.Settle()
		return len(drain(t, events))
	}
	assert.Equal(t, 0, eventsAfter(1, 0), "not armed")
	b.rx.arm(0, false)
	assert.Equal(t, 1, eventsAfter(0, 0), "armed behind an unread entry")
	b.rx.next(t)
	b.rx.arm(0, false)
	assert.Equal(t, 0, eventsAfter(1, 0), "the sequence number did not advance")
	b.rx.next(t)
	b.rx.arm(1, false)
	assert.Equal(t, 0, eventsAfter(0, 0), "nothing new")
	assert.Equal(t, 1, eventsAfter(2, 0), "one event for each arming")
	b.rx.arm(2, true)
	assert.Equal(t, 0, eventsAfter(1, 0), "unsolicited")
	assert.Equal(t, 1, eventsAfter(1, solicited))
}

func TestCompletionsCarryTheAdaptersClock(t *testing.T) {
	a, _ := pair(t, mlx5sim.Config{})
	first := a.do(opNOP)
	a.fabric.Advance(time.Second)
	second := a.do(opNOP)
	assert.InDelta(t, time.Second, be.Uint64(second[64+48:])-be.Uint64(first[64+48:]), float64(time.Millisecond))
}

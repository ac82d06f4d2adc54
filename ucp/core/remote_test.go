package core_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

func TestPutAndGetMoveEverySizeBetweenEveryKindOfMemory(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		if bed.Adapter != nil {
			bed.Adapter.SetFaults(mlx5sim.Faults{HoldWrites: true})
		}
		p, longest := newPair(t, bed, core.Config{}), slices.Max(sizes)
		registered, err := p.wb.Register(make([]byte, longest+7), uct.RemoteAll)
		require.NoError(t, err)
		for variant := range 4 {
			target := registered
			if variant&1 != 0 {
				target = p.allocate(p.wb, longest+7, uct.RemoteAll)
			}
			remote, local, shadow := p.open(target), p.buffer(p.wa, longest, variant&2 != 0), slices.Clone(target.Bytes())
			for i, size := range sizes {
				buf := testbed.Fill(local[:size], uint64(variant*100+i))
				copy(shadow[3:], buf)
				put := p.post(func(r *core.Request) error { return remote.Put(buf, 3, r) })
				p.succeed(p.post(p.a.Flush), put)
				testbed.SameBytes(t, shadow, target.Bytes())
				p.succeed(p.post(func(r *core.Request) error { return remote.Get(buf, 7, r) }))
				testbed.SameBytes(t, shadow[7:][:size], buf)
			}
		}
	})
}

func TestATransferLongerThanOneRoundArrives(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		m := p.allocate(p.wb, 9<<20, uct.RemoteRead)
		remote, want, got := p.open(m), testbed.Fill(m.Bytes(), 1), p.buffer(p.wa, 9<<20, true)
		p.succeed(p.post(func(r *core.Request) error { return remote.Get(got, 0, r) }))
		testbed.SameBytes(t, want, got)
	}, "shm", "tcp", "rc_mlx5")
}

func testAtomics(t *testing.T, bed testbed.Bed) {
	p := newPair(t, bed, core.Config{})
	m := p.allocate(p.wb, 24, uct.RemoteAll)
	remote := p.open(m)
	const start, operand = 0x0102_03ff_0506_07ff, 0x00f0_0f01_1100_ff01
	for _, at := range []struct{ size, offset int }{{8, 8}, {4, 8}, {4, 12}} {
		mask := ^uint64(0) >> (64 - 8*at.size)
		old, value := start&mask, operand&mask
		results := []uint64{old + value, old & value, old | value, old ^ value, value, value, old}
		for i, result := range results {
			a := uct.Atomic{Op: min(uct.AtomicOp(i), uct.AtomicCompareSwap), Size: uint8(at.size), Value: value}
			if a.Op == uct.AtomicCompareSwap {
				a.Compare = old + uint64(i) - uint64(a.Op) // the last one differs
			}
			for _, fetch := range []bool{true, false} {
				want := slices.Clone(testbed.Fill(m.Bytes(), 5))
				copy(m.Bytes()[at.offset:][:at.size], binary.LittleEndian.AppendUint64(nil, old))
				copy(want[at.offset:][:at.size], binary.LittleEndian.AppendUint64(nil, result))
				post := map[bool]func(uct.Atomic, uint64, *core.Request) error{true: remote.Atomic, false: remote.Post}[fetch]
				r := p.post(func(r *core.Request) error { return post(a, uint64(at.offset), r) })
				p.succeed(p.post(p.a.Flush))
				testbed.SameBytes(t, want, m.Bytes())
				p.succeed(r)
				if fetch {
					require.Equal(t, old, r.Value(), "%+v", a)
				}
			}
		}
	}
}

func TestAtomicsOfBothSizes(t *testing.T) { testbed.Each(t, testAtomics) }

func TestAtomicsThatTheDeviceLacksAreEmulated(t *testing.T) {
	testAtomics(t, testbed.Model(t, mlx5sim.Config{NoMaskedAtomics: true}))
}

func TestBadAccessIsRefusedAndHarmsNothing(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		m := p.allocate(p.wb, 4096, uct.RemoteRead|uct.RemoteAtomic)
		remote, want := p.open(m), slices.Clone(testbed.Fill(m.Bytes(), 1))
		var r core.Request
		require.ErrorIs(t, remote.Put([]byte{1}, 0, &r), ucs.ErrRemoteAccess)
		require.ErrorIs(t, remote.Get(make([]byte, 2), 4095, &r), ucs.ErrRemoteAccess)
		require.ErrorIs(t, remote.Get(make([]byte, 2), ^uint64(0), &r), ucs.ErrRemoteAccess)
		require.ErrorIs(t, remote.Atomic(uct.Atomic{Size: 8}, 4, &r), ucs.ErrInvalid)
		require.ErrorIs(t, remote.Atomic(uct.Atomic{Size: 2}, 4, &r), ucs.ErrInvalid)
		key, err := p.b.Share(m)
		require.NoError(t, err)
		for n := range key {
			_, err := p.a.Open(key[:n])
			require.ErrorIs(t, err, ucs.ErrInvalid)
		}
		remote.Close()
		require.ErrorIs(t, remote.Get(make([]byte, 8), 0, &r), ucs.ErrClosed)
		p.roundTrip()
		testbed.SameBytes(t, want, m.Bytes())
	})
}

func TestMemoryStaysWhileAnOperationNeedsIt(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		var memories []*core.Memory
		var sends []*core.Request
		for i := range 70 { // more than a peer holds keys for
			m := p.allocate(p.wa, 270_000, uct.RemoteRead)
			memories, sends = append(memories, m), append(sends, p.send(uint64(i), testbed.Fill(m.Bytes(), uint64(i))))
		}
		p.arrived(69)
		for i, m := range memories {
			require.ErrorIs(t, m.Close(), ucs.ErrBusy)
			got := p.recv(uint64(i), exact, make([]byte, 270_000))
			p.succeed(got, sends[i])
			testbed.SameBytes(t, m.Bytes(), got.Bytes())
			require.NoError(t, m.Close())
		}
		m := p.allocate(p.wb, 8, 0)
		got := p.recv(1, exact, m.Bytes())
		require.ErrorIs(t, m.Close(), ucs.ErrBusy)
		got.Cancel()
		require.NoError(t, m.Close())
	})
}

func TestSmallMessagesDoNotWaitBehindBulk(t *testing.T) {
	bed := testbed.Model(t, mlx5sim.Config{})
	p := newPair(t, bed, core.Config{})
	m := p.allocate(p.wb, 1<<20, uct.RemoteRead)
	remote, want, got := p.open(m), testbed.Fill(m.Bytes(), 1), make([]byte, 1<<16)
	get := func(r *core.Request) error { return remote.Get(got, 0, r) }
	require.Equal(t, 1, p.a.Counters().Lanes)
	p.succeed(p.post(get))
	p.until(func() bool { return p.a.Counters().Lanes == 2 })

	// A held read blocks every later completion of its queue pair, so these
	// sends would run out of queue if they shared it.
	bed.Adapter.SetFaults(mlx5sim.Faults{HoldResponses: true})
	clear(got)
	bulk := p.post(get)
	for range 300 {
		p.roundTrip()
	}
	require.True(t, bulk.Pending())
	bed.Adapter.SetFaults(mlx5sim.Faults{})
	p.succeed(bulk)
	testbed.SameBytes(t, want[:len(got)], got)
}

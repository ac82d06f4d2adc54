package core_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/shm"
)

func testLentKey(t *testing.T, bed testbed.Bed) {
	const size = 300_000
	p := newPair(t, bed, core.Config{})
	message := testbed.Fill(p.buffer(p.wa, 3*size, true), 1)[size:][:size]
	sent := p.send(1, message)
	p.arrived(1)
	keys := p.b.BorrowedKeys()
	for _, key := range keys {
		require.Equal(t, size, key.Len())
		require.Equal(t, uct.RemoteRead, key.Access())
	}
	got := p.recv(1, exact, make([]byte, size))
	p.succeed(got, sent)
	testbed.SameBytes(t, message, got.Bytes())
	require.EqualValues(t, len(keys), p.b.Counters().Pulled)

	for _, key := range keys {
		var comp ucs.Completion
		stolen := make([]byte, 8)
		err := p.b.Link().GetBcopy(stolen, key, 0, &comp)
		p.until(func() bool { return comp.Pending() == 0 })
		require.Error(t, errors.Join(err, comp.Err()))
		require.Equal(t, make([]byte, 8), stolen)
	}
}

func TestAMessagesKeyOpensOnlyItsBytesAndOnlyUntilItIsReceived(t *testing.T) {
	testbed.Each(t, testLentKey, "tcp", "rc_mlx5", "ud_mlx5", "offload")
	t.Run("shm between users", func(t *testing.T) { testLentKey(t, testbed.Bed{Transport: shm.Transport{AnyUser: true}}) })
}

func (p *pair) register(w *core.Worker, buf []byte, access uct.Access) *core.Memory {
	m, err := w.Register(buf, access)
	require.NoError(p, err)
	return m
}

func (p *pair) get(remote *core.Remote) ([]byte, error) {
	buf, r := make([]byte, remote.Len()), new(core.Request)
	if err := remote.Get(buf, 0, r); err != nil {
		return nil, err
	}
	return buf, p.wait(r)
}

func TestMemoriesMayOverlapAndEachKeepsItsOwnAccess(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p, buf := newPair(t, bed, core.Config{}), testbed.Bytes(9000, 1)
		first, twin, part := p.register(p.wb, buf, uct.RemoteRead), p.register(p.wb, buf, uct.RemoteRead), p.register(p.wb, buf[100:2100], uct.RemoteAll)
		whole, inside, want := p.open(twin), p.open(part), slices.Clone(buf)
		require.NoError(t, first.Close())

		data := testbed.Fill(want[100:2100], 2)
		require.ErrorIs(t, whole.Put(data, 100, new(core.Request)), ucs.ErrRemoteAccess)
		p.succeed(p.post(func(r *core.Request) error { return inside.Put(data, 0, r) }), p.post(p.a.Flush))
		require.NoError(t, part.Close())
		got, err := p.get(whole)
		require.NoError(t, err)
		testbed.SameBytes(t, want, got)
	})
}

func TestClosingAllocatedMemoryClosesWhatWasRegisteredInsideIt(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		outer := p.allocate(p.wb, 9000, 0)
		inner := p.register(p.wb, testbed.Fill(outer.Bytes(), 1)[100:200], uct.RemoteRead)
		remote := p.open(inner)
		got, err := p.get(remote)
		require.NoError(t, err)
		testbed.SameBytes(t, inner.Bytes(), got)

		require.NoError(t, outer.Close())
		_, err = p.b.Share(inner)
		require.ErrorIs(t, err, ucs.ErrClosed)
		_, err = p.get(remote)
		require.Error(t, err)
		require.NoError(t, inner.Close())
	})
}

func TestEveryWaitingOperationKeepsItsMemoryAndThenLetsGo(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		for range 2 { // the first Close changes how posted receives are counted
			for _, size := range []int{8, 60_000, 300_000} {
				for _, operation := range [][2]func([]byte, *core.Request) error{
					{func(b []byte, r *core.Request) error { return p.wb.Recv(1, exact, b, r) }, func(b []byte, r *core.Request) error { return p.a.Send(1, b, r) }},
					{func(b []byte, r *core.Request) error { return p.b.SendSync(1, b, r) }, func(b []byte, r *core.Request) error { return p.wa.Recv(1, exact, b, r) }},
					{func(b []byte, r *core.Request) error { return p.b.Read(b[:8], r) }, func(b []byte, r *core.Request) error { return p.a.Write(b[:8], r) }},
				} {
					m := p.allocate(p.wb, size, uct.RemoteRead)
					waiting := p.post(func(r *core.Request) error { return operation[0](m.Bytes(), r) })
					require.ErrorIs(t, m.Close(), ucs.ErrBusy)
					p.succeed(p.post(func(r *core.Request) error { return operation[1](make([]byte, size), r) }), waiting)
					require.NoError(t, m.Close())
				}
			}
		}
	}, matchers...)
}

// BenchmarkCloseMemories gives the time for one of many Memories, each with a receive
// posted into it. That should not depend on their number.
func BenchmarkCloseMemories(b *testing.B) {
	for _, name := range []string{"shm", "tcp", "rc_mlx5"} {
		for _, count := range []int{1000, 10_000} {
			b.Run(fmt.Sprint(name, "/", count), func(b *testing.B) {
				p := newPair(b, testbed.Named(b, name), core.Config{})
				memories, receives := make([]*core.Memory, count), make([]*core.Request, count)
				for b.Loop() {
					b.StopTimer()
					for i := range memories {
						memories[i] = p.allocate(p.wb, 64, uct.RemoteRead)
						receives[i] = p.recv(uint64(i), exact, memories[i].Bytes())
						p.open(memories[i]).Close()
					}
					b.StartTimer()
					for i, m := range memories {
						receives[i].Cancel()
						require.NoError(b, m.Close())
					}
				}
				b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/memory")
			})
		}
	}
}

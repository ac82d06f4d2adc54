package core_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

func TestActiveMessagesOfEverySizeRunInOrder(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{MaxActive: 2 << 20})
		src := [2][]byte{testbed.Bytes(slices.Max(sizes), 1), testbed.Fill(p.buffer(p.wa, slices.Max(sizes), true), 2)}
		var want [][]byte
		offers := 0
		p.wb.SetHandler(300, func(from *core.Endpoint, data []byte) bool {
			require.Same(t, p.b, from)
			testbed.SameBytes(t, want[0], data)
			offers++
			if offers%3 == 0 {
				return false
			}
			want = want[1:]
			return true
		})
		p.post(func(r *core.Request) error { return p.a.SendActive(301, src[0], r) })
		for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(2 * len(sizes)) {
			data := src[i%2][:sizes[i/2]]
			want = append(want, data)
			p.post(func(r *core.Request) error { return p.a.SendActive(300, data, r) })
		}
		p.until(func() bool { p.b.ResumeActive(); return len(want) == 0 })
		require.EqualValues(t, 1, p.b.Counters().Dropped)

		var tooLong *ucs.LimitError
		require.ErrorAs(t, p.a.SendActive(300, make([]byte, 2<<20+1), new(core.Request)), &tooLong)
	})
}

func TestLongActiveMessagesReuseTheirBuffers(t *testing.T) {
	if raceorder.Enabled {
		t.Skip("under the race detector, a sync.Pool drops what it is given at random")
	}
	p, want := newPair(t, testbed.Named(t, "shm"), core.Config{}), testbed.Bytes(5<<20, 5)
	handled := 0
	p.wb.SetHandler(1, func(_ *core.Endpoint, data []byte) bool {
		handled++
		if !bytes.Equal(want, data) {
			t.Error("a message has changed")
		}
		return true
	})
	var r core.Request
	require.Zero(t, testing.AllocsPerRun(10, func() {
		if err := p.a.SendActive(1, want, &r); err != nil {
			t.Fatal(err)
		}
		for before := handled; handled == before; {
			p.progress()
		}
	}))
}

func TestStreamCarriesBytesHoweverTheyAreCut(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		for window, length := range map[int]int{1 << 20: 4 << 20, 4 << 10: 800_000} {
			p, rng := newPair(t, bed, core.Config{Window: window}), rand.New(rand.NewPCG(2, 2))
			want := testbed.Bytes(length, 3)
			piece := func() int { return rng.IntN(2 << rng.IntN(18)) }
			for rest := want; len(rest) > 0; {
				n := min(len(rest), piece())
				p.post(func(r *core.Request) error { return p.a.Write(rest[:n], r) })
				rest = rest[n:]
			}
			p.post(p.a.CloseWrite)
			require.ErrorIs(t, p.a.Write([]byte{1}, new(core.Request)), ucs.ErrClosed)
			var got []byte
			var r core.Request
			var err error
			for err == nil {
				err = p.b.Read(make([]byte, piece()), &r)
				if err == nil {
					err, got = p.wait(&r), append(got, r.Bytes()...)
				}
			}
			require.Equal(t, io.EOF, err)
			testbed.SameBytes(t, want, got)
		}
	})
}

func TestShutdownDeliversAllThatHadFinished(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p, want := newPair(t, bed, core.Config{}), testbed.Bytes(60_000, 4)
		unreceived, watch := p.send(2, make([]byte, 1<<20)), p.post(p.b.Watch)
		p.succeed(p.send(1, want), p.post(func(r *core.Request) error { return p.a.Write(want, r) }))
		p.succeed(p.post(p.a.Shutdown))
		require.ErrorIs(t, unreceived.Err(), ucs.ErrCanceled)
		p.a.Close()

		require.Equal(t, core.ErrPeerClosed, p.wait(watch))
		require.Equal(t, core.ErrPeerClosed, p.b.Send(1, nil, new(core.Request)))
		got := p.recv(0, 0, make([]byte, 1<<20))
		p.succeed(got)
		testbed.SameBytes(t, want, got.Bytes())
		require.NoError(t, p.b.Read(make([]byte, 1<<20), got))
		testbed.SameBytes(t, want, got.Bytes())
		require.Equal(t, io.EOF, p.b.Read(make([]byte, 1), got))
		p.succeed(p.post(p.b.Shutdown))
	})
}

func TestCrossedShutdownsBothEnd(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		p.roundTrip()
		p.succeed(p.post(p.a.Shutdown), p.post(p.b.Shutdown))
	})
}

func TestAPeerThatVanishesEndsEveryRequest(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		requests := []*core.Request{
			p.send(1, p.buffer(p.wa, 1<<20, true)),
			p.post(func(r *core.Request) error { return p.a.Write(make([]byte, 3<<20), r) }),
			p.post(func(r *core.Request) error { return p.a.Read(make([]byte, 1), r) }),
		}
		p.arrived(1)
		p.b.Close()
		for _, r := range requests {
			require.ErrorIs(t, p.wait(r), ucs.ErrPeerFailed)
			require.NotErrorIs(t, r.Err(), io.EOF)
		}
		require.ErrorIs(t, p.a.Err(), ucs.ErrPeerFailed)
	}, "shm", "tcp", "ud_mlx5")
}

func TestAMessageWhoseSenderGaveUpIsNotReceivedChanged(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		src := testbed.Fill(p.buffer(p.wa, 1<<20, true), 1)
		got := p.recv(1, exact, make([]byte, len(src)))
		p.succeed(p.send(1, src), got)

		sent := p.send(1, src)
		p.arrived(1)
		p.a.Close()
		require.False(t, sent.Pending())
		clear(src)
		require.ErrorIs(t, p.wait(p.recv(1, exact, make([]byte, len(src)))), ucs.ErrPeerFailed)
	}, "shm", "tcp")
}

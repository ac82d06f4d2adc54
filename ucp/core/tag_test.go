package core_test

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

const exact = tagmatch.Exact

var matchers = []string{"shm", "tcp", "rc_mlx5", "ud_mlx5", "offload"}

func TestTaggedMessagesOfEverySizeArriveWhole(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p, longest := newPair(t, bed, core.Config{}), slices.Max(sizes)
		for variant := range 4 {
			src, dst := p.buffer(p.wa, longest, variant&1 != 0), p.buffer(p.wb, longest+1, variant&2 != 0)
			for i, size := range sizes {
				want, tag := testbed.Fill(src[:size], uint64(variant*100+i)), uint64(size)<<32|1
				for _, expected := range []bool{true, false} {
					clear(dst[:size+1])
					sent := p.send(tag, want)
					if !expected {
						p.arrived(tag)
					}
					got := p.recv(tag, exact, dst)
					p.succeed(got, sent)
					testbed.SameBytes(t, want, got.Bytes())
					require.Equal(t, tag, got.Tag())
					require.Same(t, p.b, got.Sender())
					require.Zero(t, dst[size])
				}
			}
		}
		counters := p.b.Counters()
		require.NotZero(t, counters.Pulled)
		require.NotZero(t, counters.Pushed)
		require.Zero(t, counters.Held)
		require.Equal(t, p.a.Counters().Sent, counters.Received)
	}, matchers...)
}

func TestTruncationKeepsTheStartAndTheNextMessage(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		for _, inPlace := range []bool{false, true} {
			src := testbed.Fill(p.buffer(p.wa, slices.Max(sizes), inPlace), 1)
			for _, size := range sizes[1:] {
				dst := make([]byte, size)
				got, sent := p.recv(1, exact, dst[:size/2]), p.send(1, src[:size])
				var cut *tagmatch.TruncatedError
				require.ErrorAs(t, p.wait(got), &cut)
				require.ErrorIs(t, got.Err(), io.ErrShortBuffer)
				require.Equal(t, size, cut.Length)
				testbed.SameBytes(t, append(slices.Clone(src[:size/2]), make([]byte, size-size/2)...), dst)
				p.succeed(sent)
			}
		}
	}, matchers...)
}

func TestSynchronousSendWaitsForTheMatch(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		for _, size := range []int{0, 8, 60_000, 300_000} {
			want := testbed.Bytes(size, 2)
			sent := p.post(func(r *core.Request) error { return p.a.SendSync(5, want, r) })
			p.roundTrip()
			require.True(t, sent.Pending())
			got := p.post(func(r *core.Request) error { return p.wb.RecvNew(5, exact, 1<<20, r) })
			p.succeed(got, sent)
			testbed.SameBytes(t, want, got.Bytes())
		}
	}, matchers...)
}

func TestClaimedMessagesKeepTheirFragmentsWhenReceivedInReverse(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		var claims []core.Claim
		for i, size := range sizes {
			p.send(7, testbed.Bytes(size, uint64(i)))
			p.arrived(7)
			claim, _ := p.wb.Claim(7, exact)
			require.Equal(t, core.Envelope{Tag: 7, Len: size, Sender: p.b}, claim.Envelope)
			claims = append(claims, claim)
		}
		for i, claim := range slices.Backward(claims) {
			got := p.post(func(r *core.Request) error { return claim.Recv(make([]byte, claim.Len), r) })
			p.succeed(got)
			testbed.SameBytes(t, testbed.Bytes(sizes[i], uint64(i)), got.Bytes())
			require.ErrorIs(t, claim.Recv(nil, got), ucs.ErrInvalid)
		}
	}, matchers...)
}

func TestCanceledSendIsNeverReceived(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		sent := p.send(1, make([]byte, 1<<20))
		p.arrived(1)
		sent.Cancel()
		require.ErrorIs(t, p.wait(sent), ucs.ErrCanceled)
		_, found := p.wb.Probe(0, 0)
		require.False(t, found)
		require.Zero(t, p.b.Counters().Held)
	}, matchers...)
}

func TestAFloodIsHeldBackAndStarvesNothing(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p, total := newPair(t, bed, core.Config{}), uint64(20_000)
		if bed.Transport.Name() == "shm" && !raceorder.Enabled {
			total = 10_000_000
		}
		var sent uint64
		flood := func() {
			var payload [8]byte
			for ; sent < total; sent++ {
				binary.LittleEndian.PutUint64(payload[:], sent)
				if p.a.TrySend(1, payload[:]) != nil {
					return
				}
			}
		}
		before := testenv.HeapInUse()
		p.until(func() bool { flood(); return p.b.Counters().Held > 1<<20-512 })
		blocked := p.send(2, []byte("last"))

		// With the window full, everything else goes on.
		m := p.allocate(p.wb, 8, uct.RemoteAll)
		remote, text := p.open(m), make([]byte, 8)
		p.succeed(p.post(func(r *core.Request) error { return remote.Put([]byte("put data"), 0, r) }), p.post(p.a.Flush))
		require.Equal(t, "put data", string(m.Bytes()))
		p.post(func(r *core.Request) error { return p.a.Write([]byte("streamed"), r) })
		p.succeed(p.post(func(r *core.Request) error { return p.b.Read(text, r) }))
		require.Equal(t, "streamed", string(text))
		other := p.wa.NewEndpoint(core.EndpointConfig{})
		p.connect(other, p.wb.NewEndpoint(core.EndpointConfig{}))
		p.post(func(r *core.Request) error { return other.Send(3, []byte("another!"), r) })
		p.succeed(p.recv(3, exact, text))
		require.Equal(t, "another!", string(text))

		require.True(t, blocked.Pending())
		require.Less(t, sent, uint64(4000))
		require.Less(t, testenv.HeapInUse()-before, 4<<20)
		var r core.Request
		for i := range total {
			if err := p.wb.Recv(1, exact, text, &r); err != nil {
				t.Fatal(err)
			}
			for r.Pending() {
				flood()
				p.progress()
			}
			if got := binary.LittleEndian.Uint64(text); got != i || r.Err() != nil {
				t.Fatalf("message %d was %d: %v", i, got, r.Err())
			}
		}
		p.succeed(blocked)
	}, matchers...)
}

func TestMessagesThatNobodyReceivesDoNotStarveOtherTags(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		for size, count := range map[int]int{0: 6000, 4 << 10: 1000, 200 << 10: 20} {
			for _, postedFirst := range []bool{true, false} {
				p, late := newPair(t, bed, core.Config{}), testbed.Bytes(size, 1)
				var got *core.Request
				if postedFirst {
					got = p.recv(2, exact, make([]byte, 6))
				}
				var sends []*core.Request
				for i := range uint64(count) {
					sends = append(sends, p.send(i<<8|1, late))
				}
				sent := p.send(2, []byte("wanted"))
				if !postedFirst {
					p.until(func() bool { return p.b.Counters().Held > 1<<19 || !sent.Pending() })
					got = p.recv(2, exact, make([]byte, 6))
				}
				p.succeed(got, sent)
				require.Equal(t, "wanted", string(got.Bytes()))
				require.LessOrEqual(t, p.b.Counters().Held, 1<<20+count*256)

				buf := make([]byte, size)
				for i := range uint64(count) {
					got := p.recv(0, 0, buf)
					p.succeed(got, sends[i])
					require.Equal(t, i<<8|1, got.Tag())
					testbed.SameBytes(t, late, got.Bytes())
				}
				require.Zero(t, p.b.Counters().Held)
				require.NoError(t, errors.Join(p.wa.Close(), p.wb.Close()))
			}
		}
	}, matchers...)
}

func TestOwnInboxesKeepPeersApart(t *testing.T) {
	p := newPair(t, testbed.Named(t, "tcp"), core.Config{})
	from, to := p.wa.NewEndpoint(core.EndpointConfig{}), p.wb.NewEndpoint(core.EndpointConfig{OwnInbox: true})
	early := p.post(func(r *core.Request) error { return from.Send(1, []byte("private"), r) })
	require.True(t, early.Pending())
	p.connect(from, to)
	shared := p.recv(1, exact, make([]byte, 8))
	private := p.post(func(r *core.Request) error { return to.Inbox().Recv(1, exact, make([]byte, 8), r) })
	p.succeed(private, p.send(1, []byte("shared")), shared)
	require.Equal(t, "private", string(private.Bytes()))
	require.Equal(t, "shared", string(shared.Bytes()))
}

func TestDoneRunsOnceAndNeverInsideThePost(t *testing.T) {
	p := newPair(t, testbed.Named(t, "tcp"), core.Config{})
	calls := 0
	r := core.Request{Done: func(*core.Request) { calls++ }}
	require.NoError(t, p.a.Send(1, nil, &r))
	require.Zero(t, calls)
	require.ErrorIs(t, p.a.Send(1, nil, &r), ucs.ErrInvalid)
	p.roundTrip()
	require.Equal(t, 1, calls)
}

func TestSteadyTrafficAllocatesNothing(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		p.wb.SetHandler(1, func(*core.Endpoint, []byte) bool { return true })
		remote := p.open(p.allocate(p.wb, 1<<17, uct.RemoteAll))
		var r, s core.Request
		both := func(first, second error) {
			if first != nil || second != nil || p.wait(&r) != nil || p.wait(&s) != nil {
				t.Fatal(first, second, r.Err(), s.Err())
			}
		}
		for _, inPlace := range []bool{false, true} {
			src, dst := p.buffer(p.wa, 1<<17, inPlace), p.buffer(p.wb, 1<<17, inPlace)
			round := func() {
				for _, size := range []int{8, 2000, 40_000, 1 << 17} {
					both(p.wb.Recv(1, exact, dst, &r), p.a.Send(1, src[:size], &s))
					err := p.a.SendSync(2, src[:size], &s)
					p.arrived(2)
					both(err, p.wb.Recv(2, exact, dst, &r))
					both(p.a.SendActive(1, src[:size], &s), remote.Put(src[:size], 0, &r))
					both(remote.Get(src[:size], 0, &s), remote.Atomic(uct.Atomic{Size: 8, Value: 1}, 0, &r))
					both(p.a.Write(src[:size], &s), p.a.Flush(&r))
					for left := size; left > 0; left -= r.Len() {
						both(p.b.Read(dst[:left], &r), nil)
					}
				}
			}
			for range 10 {
				round()
			}
			require.Zero(t, testing.AllocsPerRun(20, round))
		}
	}, "shm", "tcp") // the count is the process's, and the model allocates
}

func TestAbandonedMessagesHoldNothing(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		p := newPair(t, bed, core.Config{})
		for i, size := range sizes {
			tag := uint64(2 * i)
			p.wb.Abandon(tag, exact)
			early, late := p.send(tag, make([]byte, size)), p.send(tag+1, make([]byte, size))
			p.arrived(tag + 1)
			p.wb.Abandon(tag+1, exact)
			p.succeed(early, late)
		}
		got := p.recv(0, 0, make([]byte, 8))
		p.succeed(p.send(0, []byte("next")), got)
		require.Equal(t, "next", string(got.Bytes()))
		require.Zero(t, p.b.Counters().Held)
	}, matchers...)
}

func TestOverflowIsBoundedAndResumesAsMessagesAreReceived(t *testing.T) {
	const window, late = 4 << 10, 200
	p := newPair(t, testbed.Named(t, "shm"), core.Config{Window: window})
	got := p.recv(2, exact, make([]byte, 8))
	for range late {
		p.send(1, nil)
	}
	p.send(2, []byte("wanted"))
	for range 1000 {
		p.progress()
	}
	require.Equal(t, 5*window, p.b.Counters().Held)
	for range late - 4*window/256 {
		p.succeed(p.recv(1, exact, nil))
	}
	p.succeed(got)
	require.Equal(t, "wanted", string(got.Bytes()))
}

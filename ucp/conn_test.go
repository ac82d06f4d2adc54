package ucp_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

func TestManyGoroutinesShareAConnection(t *testing.T) {
	for _, procs := range []int{1, 4} {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(procs))
		testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
			ctx := testbed.Context(t)
			client, server := pair(t, on(bed, ucp.Config{}))
			remote, _ := share(t, client, server, 8)
			go echo(server)
			const callers, rounds = 32, 18
			var wg sync.WaitGroup
			for tag := range uint64(callers) {
				wg.Go(func() {
					for i := range rounds {
						want := testbed.Bytes(1<<i, tag)
						assert.NoError(t, client.Send(ctx, tag, want))
						_, got, err := client.RecvNew(ctx, tag, ucp.ExactTag, 1<<20)
						assert.NoError(t, err)
						assert.True(t, bytes.Equal(want, got))
						_, err = remote.FetchAdd(ctx, 0, 1)
						assert.NoError(t, err)
					}
				})
			}
			wg.Wait()
			sum, err := remote.CompareSwap(ctx, 0, 0, 0)
			require.NoError(t, err)
			require.EqualValues(t, callers*rounds, sum)
			require.EqualValues(t, callers*rounds, client.Counters().Received.Count)
		})
	}
}

func TestHandlersRunInOrderAndMayBlockAndReply(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx, release := testbed.Context(t), make(chan struct{})
		handled := 0
		client, server := pair(t, on(bed, ucp.Config{Handlers: map[uint16]ucp.Handler{
			1: func(c *ucp.Conn, data []byte) { <-release; assert.NoError(t, c.Send(ctx, 9, data)) },
			2: func(*ucp.Conn, []byte) { handled++ },
		}}))
		sizes := []int{8, 0, 5000, 300_000, 1}
		sent := start(func() (err error) {
			for _, size := range sizes {
				err = errors.Join(err, client.SendActive(ctx, 1, testbed.Bytes(size, 1)), client.SendActive(ctx, 3, nil))
			}
			return err
		})
		require.NoError(t, server.Send(ctx, 4, nil)) // a blocked handler holds up nothing else
		_, err := client.Recv(ctx, 4, ucp.ExactTag, nil)
		require.NoError(t, err)
		close(release)
		for _, size := range sizes {
			_, got, err := client.RecvNew(ctx, 9, ucp.ExactTag, 1<<20)
			require.NoError(t, err)
			testbed.SameBytes(t, testbed.Bytes(size, 1), got)
		}
		require.NoError(t, <-sent)
		for range 500 {
			require.NoError(t, client.SendActive(ctx, 2, nil))
		}
		require.NoError(t, client.Close())
		require.Equal(t, ucp.ErrPeerClosed, server.Wait(ctx))
		require.Equal(t, 500, handled)
		require.EqualValues(t, len(sizes), server.Counters().Dropped)
	})
}

func TestNoHandlerStartsAfterClose(t *testing.T) {
	const count = 100
	ctx, release, handled := testbed.Context(t), make(chan struct{}), 0
	client, server := pair(t, ucp.Config{Handlers: map[uint16]ucp.Handler{
		1: func(*ucp.Conn, []byte) { <-release },
		2: func(c *ucp.Conn, _ []byte) {
			handled++
			if handled == count/2 {
				assert.NoError(t, c.Close())
			}
		},
	}})
	require.NoError(t, client.SendActive(ctx, 1, nil))
	for range count {
		require.NoError(t, client.SendActive(ctx, 2, nil))
	}
	require.NoError(t, client.Send(ctx, 1, nil))
	_, err := server.Recv(ctx, 1, ucp.ExactTag, nil) // so all have arrived
	require.NoError(t, err)
	close(release)
	require.ErrorIs(t, server.Wait(ctx), ucp.ErrClosed)
	require.Equal(t, count/2, handled)
}

func TestRemoteMemoryIsServedWhileItsOwnerCallsNothing(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		client, server := pair(t, on(bed, ucp.Config{}))
		remote, memory := share(t, client, server, 100_000)
		want := testbed.Bytes(len(memory), 1)
		n, err := remote.WriteAt(want, 0)
		require.NoError(t, err)
		testbed.SameBytes(t, want[:n], memory)
		require.NoError(t, iotest.TestReader(io.NewSectionReader(remote, 99_900, 100), want[99_900:]))
		n, err = remote.ReadAt(make([]byte, 10), 99_997)
		require.Equal(t, io.EOF, err)
		require.Equal(t, 3, n)

		got := make([]byte, len(want))
		var spans []ucp.Span
		for offset := 0; offset < len(got); offset += 500 {
			spans = append(spans, ucp.Span{Buf: got[offset:][:500], Offset: int64(offset)})
		}
		require.NoError(t, remote.GetAll(ctx, spans))
		testbed.SameBytes(t, want, got)
		testbed.Fill(got, 2)
		require.NoError(t, errors.Join(remote.PutAll(ctx, spans), client.Flush(ctx)))
		testbed.SameBytes(t, got, memory)

		spans[100].Offset = 99_999
		require.ErrorIs(t, remote.GetAll(ctx, spans), ucs.ErrRemoteAccess)
		require.ErrorIs(t, remote.Get(ctx, got, -1), ucs.ErrInvalid)
		require.NoError(t, remote.Get(ctx, got, 0))
	})
}

func TestCancelingNeitherLosesNorRepeatsAMessage(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		client, server := pair(t, on(bed, ucp.Config{}))
		impatiently := func(call func(context.Context) error) error {
			for limit := time.Microsecond; ; limit += limit / 2 {
				brief, cancel := context.WithTimeout(ctx, rand.N(limit))
				err := call(brief)
				cancel()
				if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
					return err
				}
			}
		}
		const count = 60
		message := func(i int) []byte { return testbed.Bytes([]int{8, 40_000, 300_000, 3 << 20, 0}[i%5], uint64(i)) }
		sent := start(func() (err error) {
			for i := 0; i < count && err == nil; i++ {
				send, data := []func(context.Context, uint64, []byte) error{client.Send, client.SendSync}[i%2], message(i)
				err = impatiently(func(ctx context.Context) error { return send(ctx, 1, data) })
			}
			return errors.Join(err, client.Close())
		})
		buf := make([]byte, 3<<20)
		for i := range count {
			var got ucp.Received
			time.Sleep(rand.N(2 * time.Millisecond))
			require.NoError(t, impatiently(func(ctx context.Context) (err error) {
				got, err = server.Recv(ctx, 1, ucp.ExactTag, buf)
				return err
			}))
			testbed.SameBytes(t, message(i), buf[:got.Len])
		}
		_, err := server.Recv(ctx, 1, ucp.ExactTag, buf)
		require.ErrorIs(t, err, io.EOF)
		require.NoError(t, <-sent)
	})
}

func TestACanceledGetNeverTouchesItsBufferAgain(t *testing.T) {
	bed := testbed.Model(t, mlx5sim.Config{})
	client, server := pair(t, on(bed, ucp.Config{}))
	remote, source := share(t, client, server, 1<<20)
	testbed.Fill(source, 1)
	local, err := client.Allocate(1<<20, 0)
	require.NoError(t, err)
	defer func() { require.NoError(t, local.Close()) }()

	bed.Adapter.SetFaults(mlx5sim.Faults{Stall: true})
	ctx, cancel := context.WithCancel(t.Context())
	got := start(func() error { return remote.Get(ctx, local.Bytes(), 0) })
	require.Eventually(t, func() bool { return client.Counters().Got.Count > 0 }, time.Minute, time.Millisecond)
	cancel()
	require.ErrorIs(t, <-got, context.Canceled)
	pattern := slices.Clone(testbed.Fill(local.Bytes(), 2))
	bed.Adapter.SetFaults(mlx5sim.Faults{})
	time.Sleep(50 * time.Millisecond)
	testbed.SameBytes(t, pattern, local.Bytes())
	require.NoError(t, remote.Get(testbed.Context(t), local.Bytes(), 0), "only the canceled get has failed")
	testbed.SameBytes(t, source, local.Bytes())
}

func TestCloseInterruptsEveryCall(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		client, server := pair(t, on(bed, ucp.Config{}))
		calls := []<-chan error{
			start(func() error { _, err := client.Recv(ctx, 0, 0, nil); return err }),
			start(func() error { _, err := client.Read(make([]byte, 1)); return err }),
			start(func() error { _, err := client.Write(make([]byte, 4<<20)); return err }),
			start(func() error { return client.SendSync(ctx, 1, nil) }),
			start(func() error { return client.Wait(ctx) }),
		}
		require.Eventually(t, func() bool { _, ok := server.Probe(1, ucp.ExactTag); return ok }, time.Minute, time.Millisecond)
		require.NoError(t, client.Close())
		for _, call := range calls {
			require.ErrorIs(t, <-call, net.ErrClosed)
		}
		require.ErrorIs(t, client.Flush(ctx), ucp.ErrClosed)
		require.NoError(t, client.Close())
	})
}

// Each side dawdles for about as long as the other spins, so that messages and
// credit arrive just as their receiver falls asleep. The keeper cannot hide a
// lost wake-up: its timer is off while anybody sleeps.
func TestNoWakeUpIsLost(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		client, server := pair(t, on(bed, ucp.Config{Window: 4 << 10, Keepalive: -1}))
		const burst = 5 // more than the window takes
		deadline := time.Now().Add(testbed.Soak(300 * time.Millisecond))
		play := func(c *ucp.Conn, serves bool) error {
			buf := make([]byte, 800)
			for i := uint64(0); ; i++ {
				dawdle(i)
				if i/burst%2 == 0 == serves {
					if serves && time.Now().After(deadline) {
						return c.Close()
					}
					binary.LittleEndian.PutUint64(buf, i)
					if err := c.Send(ctx, 1, buf); err != nil {
						return err
					}
				} else if _, err := c.Recv(ctx, 1, ucp.ExactTag, buf); err != nil {
					return err
				} else if binary.LittleEndian.Uint64(buf) != i {
					return errors.New("a message is out of order")
				}
			}
		}
		served := start(func() error { return play(server, true) })
		require.Equal(t, ucp.ErrPeerClosed, play(client, false))
		require.NoError(t, <-served)
	})
}

// Messages arrive just as the handlers' goroutine stops looking for them.
func TestNoActiveMessageIsOverlooked(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		client, _ := pair(t, on(bed, ucp.Config{Keepalive: -1, Handlers: map[uint16]ucp.Handler{
			1: func(c *ucp.Conn, data []byte) { _ = c.Send(ctx, 1, data) }, // the client checks
		}}))
		got := make([]byte, 8)
		for i, end := uint64(0), time.Now().Add(testbed.Soak(150*time.Millisecond)); time.Now().Before(end); i++ {
			dawdle(i)
			require.NoError(t, client.SendActive(ctx, 1, binary.LittleEndian.AppendUint64(nil, i)))
			_, err := client.Recv(ctx, 1, ucp.ExactTag, got)
			require.NoError(t, err)
			require.Equal(t, i, binary.LittleEndian.Uint64(got))
		}
	})
}

// dawdle takes, at every third step, about as long as a poller spins.
func dawdle(step uint64) {
	for gap, start := rand.N(100*time.Microsecond), time.Now(); step%3 == 0 && time.Since(start) < gap; {
		continue
	}
}

func TestBlockingCallsAllocateNothing(t *testing.T) {
	if raceorder.Enabled {
		t.Skip("the race detector moves system call arguments to the heap")
	}
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		client, server := pair(t, on(bed, ucp.Config{}))
		remote, _ := share(t, client, server, 1<<17)
		go echo(server)
		go func() { _, _ = io.Copy(server, server) }()
		buf := make([]byte, 1<<17)
		round := func() {
			for _, b := range [][]byte{buf[:8], buf} {
				sent := client.Send(ctx, 1, b)
				_, received := client.Recv(ctx, 1, ucp.ExactTag, b)
				_, written := client.Write(b)
				_, read := io.ReadFull(client, b)
				_, added := remote.FetchAdd(ctx, 0, 1)
				if err := errors.Join(sent, received, written, read, added, remote.Put(ctx, b, 0), remote.Get(ctx, b, 0), client.Flush(ctx)); err != nil {
					t.Fatal(err)
				}
			}
		}
		for range 20 {
			round()
		}
		require.Zero(t, testing.AllocsPerRun(100, round))
	}, "shm", "tcp")
}

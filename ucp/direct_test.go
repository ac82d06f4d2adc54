package ucp_test

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

// On shared memory, these tests move between the direct path and the general one.

func TestShortAndLongCallsKeepTheirOrderAndTheirCounts(t *testing.T) {
	ctx := testbed.Context(t)
	client, server := pair(t, on(testbed.Named(t, "shm"), ucp.Config{}))
	random := rand.New(rand.NewPCG(1, 2))
	sizes := []int{0, 1, 24, 25, 1000, 4095, 4096, 31 << 10, 31<<10 + 1, 70_000}
	var sent ucp.Tally
	var written uint64
	for round := range uint64(500) {
		var messages [2][][]byte // by tag
		var stream []byte
		for i := range 1 + random.Uint64N(5) {
			data, tag := testbed.Bytes(sizes[random.IntN(len(sizes))], round<<8|i), random.Uint64N(3)
			if tag == 2 {
				_, err := client.Write(data)
				require.NoError(t, err)
				stream, written = append(stream, data...), written+uint64(len(data))
			} else {
				require.NoError(t, client.Send(ctx, tag, data))
				messages[tag] = append(messages[tag], data)
				sent.Count, sent.Bytes = sent.Count+1, sent.Bytes+uint64(len(data))
			}
		}
		for _, tag := range random.Perm(3) {
			if tag == 2 {
				got := make([]byte, len(stream))
				_, err := io.ReadFull(server, got)
				require.NoError(t, err)
				testbed.SameBytes(t, stream, got)
				continue
			}
			for _, want := range messages[tag] {
				buf := make([]byte, len(want)+random.IntN(2))
				got, err := server.Recv(ctx, uint64(tag), ucp.ExactTag, buf)
				require.NoError(t, err)
				require.EqualValues(t, tag, got.Tag)
				testbed.SameBytes(t, want, buf[:got.Len])
			}
		}
	}
	require.Equal(t, sent, client.Counters().Sent)
	require.Equal(t, written, client.Counters().Written)
	got := server.Counters()
	require.Equal(t, sent, got.Received)
	require.Equal(t, written, got.Read)
	require.Zero(t, got.Held)
}

func TestAShortWriteNeverCutsIntoALongOne(t *testing.T) {
	client, server := pair(t, on(testbed.Named(t, "shm"), ucp.Config{}))
	const longs, shorts = 20, 20_000
	long := bytes.Repeat([]byte{1}, 3<<20)
	write := func(count int, data []byte) <-chan error {
		return start(func() (err error) {
			for i := 0; i < count && err == nil; i++ {
				_, err = client.Write(data)
				time.Sleep(time.Duration(i % 100 / 99)) // so that both go on to the end
			}
			return err
		})
	}
	first, second := write(longs, long), write(shorts, []byte{2})
	got := make([]byte, longs*len(long)+shorts)
	_, err := io.ReadFull(server, got)
	require.NoError(t, err)
	require.NoError(t, <-first)
	require.NoError(t, <-second)
	for run := range bytes.SplitSeq(got, []byte{2}) {
		require.Zero(t, len(run)%len(long))
	}
}

// aGoroutineIsIn reports whether one stack has both functions.
func aGoroutineIsIn(outer, inner string) bool {
	dump := make([]byte, 1<<20)
	return slices.ContainsFunc(strings.Split(string(dump[:runtime.Stack(dump, true)]), "\n\n"), func(stack string) bool {
		return strings.Contains(stack, outer) && strings.Contains(stack, inner)
	})
}

func TestACallThatWaitsKeepsItsMemoryOpen(t *testing.T) {
	calls := map[string]func(context.Context, *ucp.Conn, []byte) error{
		"Recv": func(ctx context.Context, c *ucp.Conn, buf []byte) error {
			_, err := c.Recv(ctx, 0, ucp.AnyTag, buf)
			return err
		},
		"Send":  func(ctx context.Context, c *ucp.Conn, buf []byte) error { return c.Send(ctx, 0, buf) },
		"Read":  func(_ context.Context, c *ucp.Conn, buf []byte) error { _, err := c.Read(buf); return err },
		"Write": func(_ context.Context, c *ucp.Conn, buf []byte) error { _, err := c.Write(buf); return err },
	}
	for name, call := range calls {
		t.Run(name, func(t *testing.T) {
			ctx := testbed.Context(t)
			client, _ := pair(t, on(testbed.Named(t, "shm"), ucp.Config{Window: 4096}))
			m, err := ucp.Allocate(3000, 0)
			require.NoError(t, err)
			buf := m.Bytes()
			ended := start(func() (err error) {
				for err == nil { // a sender waits once it has filled the window
					err = call(ctx, client, buf)
				}
				return err
			})
			require.Eventually(t, func() bool { return aGoroutineIsIn("TestACallThatWaits", "(*pump).wait") }, time.Minute, time.Millisecond)
			require.ErrorIs(t, m.Close(), ucs.ErrBusy)
			require.NoError(t, client.Close())
			require.ErrorIs(t, <-ended, ucp.ErrClosed)
			require.NoError(t, m.Close())
		})
	}
}

package ucp_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

func echoCall(_ context.Context, _ *ucp.Conn, request, reply []byte) ([]byte, error) {
	return append(reply, request...), nil
}

func answering(handlers ...ucp.CallHandler) ucp.Config {
	config := ucp.Config{Calls: map[uint16]ucp.CallHandler{}}
	for id, handler := range handlers {
		config.Calls[uint16(id)] = handler
	}
	return config
}

func requireCall(t *testing.T, c *ucp.Conn, size int) {
	request, reply := testbed.Bytes(size, uint64(size)), make([]byte, size+1)
	n, err := c.Call(testbed.Context(t), 0, request, reply)
	require.NoError(t, err)
	testbed.SameBytes(t, request, reply[:n])
}

func TestEachCallerGetsItsOwnReply(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		client, server := pair(t, on(bed, answering(echoCall)))
		var callers sync.WaitGroup
		for caller, c := range []*ucp.Conn{client, client, client, client, server, server} {
			callers.Go(func() {
				for _, size := range []int{0, 1, 100, 5000, 300_000, 1 << 20, 2<<20 + 1} {
					request, reply := testbed.Bytes(size, uint64(caller)), make([]byte, size)
					n, err := c.Call(ctx, 0, request, reply)
					assert.NoError(t, err)
					assert.True(t, bytes.Equal(request, reply[:n]), size)
				}
			})
		}
		callers.Wait()
		require.EqualValues(t, 4*7, client.Counters().Calls.Count)
		require.Equal(t, client.Counters().Calls, server.Counters().Answered)
	})
}

func TestACallThatFailsCostsNoOther(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		config := answering(echoCall, func(_ context.Context, _ *ucp.Conn, request, _ []byte) ([]byte, error) {
			return []byte("ignored"), errors.New(string(request))
		})
		config.MaxActive = 3 << 20
		client, _ := pair(t, on(bed, config))
		reply := []byte("untouched")

		_, err := client.Call(ctx, 1, []byte(strings.Repeat("no ", 1000)), reply)
		var failed *ucp.CallError
		require.ErrorAs(t, err, &failed)
		require.Equal(t, strings.Repeat("no ", 1000)[:1024], failed.Text)
		require.Equal(t, "untouched", string(reply))

		for _, size := range []int{1, 600_000, 2 << 20} {
			_, err = client.Call(ctx, 9, make([]byte, size), reply)
			require.ErrorIs(t, err, errors.ErrUnsupported)
		}
		_, err = client.Call(ctx, 0, make([]byte, 3<<20+1), reply)
		require.ErrorIs(t, err, ucs.ErrInvalid)

		long := testbed.Bytes(400_000, 1)
		n, err := client.Call(ctx, 0, long, reply)
		require.ErrorIs(t, err, io.ErrShortBuffer)
		testbed.SameBytes(t, long[:len(reply)], reply[:n])
		requireCall(t, client, 100)
	})
}

func TestAHandlerLearnsThatItsCallerHasGone(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		began, ended := make(chan struct{}), make(chan struct{})
		client, server := pair(t, on(bed, answering(
			func(ctx context.Context, c *ucp.Conn, request, reply []byte) ([]byte, error) {
				return append(reply, request...), ctx.Err()
			},
			func(ctx context.Context, _ *ucp.Conn, _, _ []byte) ([]byte, error) {
				began <- struct{}{}
				<-ctx.Done()
				ended <- struct{}{}
				return []byte("too late"), nil
			})))
		ctx, cancel := context.WithCancel(t.Context())
		reply := []byte("untouched")
		called := start(func() error { _, err := client.Call(ctx, 1, nil, reply); return err })
		<-began
		cancel()
		require.ErrorIs(t, <-called, context.Canceled)
		<-ended
		for range 10 { // none of which inherits the context that has ended
			requireCall(t, client, 100)
		}
		require.Equal(t, "untouched", string(reply))

		called = start(func() error { _, err := client.Call(t.Context(), 1, nil, reply); return err })
		<-began
		require.NoError(t, server.Close())
		<-ended
		err := <-called
		require.ErrorIs(t, err, ucp.ErrPeerClosed)
		require.NotErrorIs(t, err, io.EOF)
	})
}

func TestCallsRunTogetherUpToTheBound(t *testing.T) {
	const bound, callers = 3, 10
	ctx, release := testbed.Context(t), make(chan struct{})
	var running, begun atomic.Int32
	config := answering(func(_ context.Context, _ *ucp.Conn, request, _ []byte) ([]byte, error) {
		begun.Add(1)
		assert.LessOrEqual(t, running.Add(1), int32(bound))
		<-release
		running.Add(-1)
		return request, nil
	})
	config.MaxCalls = bound
	client, server := pair(t, config)
	var calls []<-chan error
	for range callers {
		calls = append(calls, start(func() error { _, err := client.Call(ctx, 0, nil, nil); return err }))
	}
	require.Eventually(t, func() bool { return running.Load() == bound }, time.Minute, time.Millisecond)

	brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	_, err := client.Call(brief, 0, nil, nil)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.NoError(t, client.Send(ctx, 1, nil))
	_, err = server.Recv(ctx, 1, ucp.ExactTag, nil) // so the server knows that it has given up
	require.NoError(t, err)

	close(release)
	for _, call := range calls {
		require.NoError(t, <-call)
	}
	require.EqualValues(t, callers, begun.Load(), "a call that is given up while it waits never runs")
}

func TestAHandlerThatEndsItsGoroutineEndsItsConnection(t *testing.T) {
	ctx := testbed.Context(t)
	client, server := pair(t, answering(func(context.Context, *ucp.Conn, []byte, []byte) ([]byte, error) {
		runtime.Goexit()
		return nil, nil
	}))
	_, err := client.Call(ctx, 0, nil, nil)
	require.ErrorIs(t, err, ucs.ErrPeerFailed)
	require.ErrorIs(t, server.Wait(ctx), ucs.ErrCanceled)
}

func TestCallsAllocateNothing(t *testing.T) {
	if raceorder.Enabled {
		t.Skip("the race detector empties pools at random")
	}
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx, buf := testbed.Context(t), make([]byte, 100)
		client, _ := connect(t, &ucp.Dialer{Config: on(bed, ucp.Config{})}, listen(t, on(bed, answering(echoCall))))
		require.Zero(t, testing.AllocsPerRun(1000, func() {
			if _, err := client.Call(ctx, 0, buf, buf); err != nil {
				t.Fatal(err)
			}
		}))
	}, "shm", "tcp")
}

func TestAnAbandonedTagLosesOneMessage(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		ctx := testbed.Context(t)
		client, server := pair(t, on(bed, ucp.Config{}))
		for _, size := range []int{0, 600_000, 3 << 20} {
			for _, arrived := range []bool{false, true} {
				if !arrived {
					server.Abandon(7)
				}
				sent := start(func() error {
					return errors.Join(client.Send(ctx, 7, make([]byte, size)), client.Send(ctx, 7, []byte("next")))
				})
				if arrived {
					require.Eventually(t, func() bool { _, ok := server.Probe(7, ucp.ExactTag); return ok }, time.Minute, time.Millisecond)
					server.Abandon(7)
				}
				_, got, err := server.RecvNew(ctx, 7, ucp.ExactTag, 100)
				require.NoError(t, errors.Join(err, <-sent))
				require.Equal(t, "next", string(got))
				require.Zero(t, server.Counters().Held)
			}
		}
	})
}

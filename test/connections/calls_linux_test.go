package connections

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

const echoCall = 1

func echoRequest(_ context.Context, _ *ucp.Conn, request, reply []byte) ([]byte, error) {
	return append(reply, request...), nil
}

// call checks one call to echoRequest.
func call(ctx context.Context, c *ucp.Conn, request []byte) error {
	reply := make([]byte, len(request))
	n, err := c.Call(ctx, echoCall, request, reply)
	if err != nil {
		return err
	}
	return same(request, reply[:n])
}

// lateReplies is how many replies of which size to leave unwanted: many windows' worth.
func (b *bed) lateReplies() [][2]int {
	if b.kind == onSoftRoCE {
		return [][2]int{{2, mib}, {300, 4 * kib}}
	}
	return [][2]int{{scaled(8, 200), mib}, {light(scaled(600, 20_000)), 4 * kib}}
}

func TestLateRepliesCostNothing(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		const lateCall = 2
		var giveUp atomic.Pointer[context.CancelFunc]
		answer, answered := data(mib, 1), make(chan error)
		b.config.Calls = map[uint16]ucp.CallHandler{
			echoCall: echoRequest,
			lateCall: func(ctx context.Context, _ *ucp.Conn, request, reply []byte) ([]byte, error) {
				(*giveUp.Load())()
				<-ctx.Done()
				answered <- nil
				return append(reply, answer[:kib<<request[0]]...), nil
			},
		}
		c, _ := b.ucpPair()
		reply := make([]byte, mib)
		for _, late := range b.lateReplies() {
			for range late[0] {
				ctx, cancel := context.WithCancel(context.Background())
				giveUp.Store(&cancel)
				require.ErrorIs(t, finish(t, func() error {
					_, err := c.Call(ctx, lateCall, []byte{map[int]byte{4 * kib: 2, mib: 10}[late[1]]}, reply)
					return err
				}), context.Canceled)
				require.NoError(t, within(t, patience, answered), "the handler's context ends when the caller gives up")
			}
			require.NoError(t, call(patient(t), c, data(late[1], 2)))
		}
		require.NoError(t, same(make([]byte, mib), reply), "a buffer was written after its call returned")
	})
}

func TestAbandonedTagsCostNothing(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		c, server := b.ucpPair()
		ctx, tag := patient(t), uint64(0)
		for _, late := range b.lateReplies() {
			message := data(late[1], 1)
			for i := range late[0] {
				tag++
				if i%2 == 0 {
					c.Abandon(tag)
				}
				sent := start(func() error { return server.Send(ctx, tag, message) })
				if i%2 == 1 { // once it has arrived
					for _, ok := c.Probe(tag, ucp.ExactTag); !ok; _, ok = c.Probe(tag, ucp.ExactTag) {
						require.NoError(t, context.Cause(ctx))
						time.Sleep(50 * time.Microsecond)
					}
					c.Abandon(tag)
				}
				require.NoError(t, within(t, patience, sent))
			}
			// Only one message was dropped for each tag, and none is left to receive.
			sent := start(func() error { return server.Send(ctx, tag, data(late[1], 2)) })
			gotTag, got, err := c.RecvNew(ctx, 0, ucp.AnyTag, mib)
			require.NoError(t, errors.Join(err, same(data(late[1], 2), got), within(t, patience, sent)))
			require.Equal(t, tag, gotTag)
		}
	})
}

func TestCallsBothWaysDoNotDeadlock(t *testing.T) {
	on(t, onSHM|onTCP|onModel, func(t *testing.T, b *bed) {
		b.config.Calls = map[uint16]ucp.CallHandler{echoCall: echoRequest}
		client, server := b.ucpPair()
		ctx, ends := patient(t), [2]*ucp.Conn{client, server}
		for _, load := range [][2]int{{40, 300 * kib}, {light(scaled(2000, 10_000)), 8}} {
			require.NoError(t, together(2*load[0], func(i int) error { return call(ctx, ends[i%2], data(load[1], i)) }))
		}
	})
}

func TestCallsRunAtOnceUpToTheirBound(t *testing.T) {
	on(t, onSHM|onTCP|onModel, func(t *testing.T, b *bed) {
		var running atomic.Int32
		release := make(chan struct{})
		b.config.MaxCalls = 4
		b.config.Calls = map[uint16]ucp.CallHandler{echoCall: func(ctx context.Context, c *ucp.Conn, request, reply []byte) ([]byte, error) {
			running.Add(1)
			<-release
			return echoRequest(ctx, c, request, reply)
		}}
		c, server := b.ucpPair()
		go echo(server)
		ctx := patient(t)
		called := start(func() error { return together(20, func(i int) error { return call(ctx, c, data(100, i)) }) })
		eventually(t, func() error { return unless(running.Load() >= 4, "%d handlers run", running.Load()) })
		time.Sleep(100 * time.Millisecond)
		requirePing(t, c)
		require.EqualValues(t, 4, running.Load())
		close(release)
		require.NoError(t, within(t, patience, called))
	})
}

func TestAFailedCallCostsOnlyItself(t *testing.T) {
	on(t, onSHM|onTCP|onModel, func(t *testing.T, b *bed) {
		b.config.Calls = map[uint16]ucp.CallHandler{
			echoCall: echoRequest,
			2: func(context.Context, *ucp.Conn, []byte, []byte) ([]byte, error) {
				return nil, errors.New("no such blob")
			},
		}
		c, _ := b.ucpPair()
		ctx := patient(t)
		_, err := c.Call(ctx, 2, nil, nil)
		require.ErrorAs(t, err, new(*ucp.CallError))
		require.ErrorContains(t, err, "no such blob")
		_, err = c.Call(ctx, 3, nil, nil)
		require.Error(t, err, "a call that has no handler")
		_, err = c.Call(ctx, echoCall, data(100, 1), make([]byte, 99))
		require.Error(t, err, "a reply that does not fit")
		require.NoError(t, call(ctx, c, data(100, 2)))
	})
}

func TestACallTimesOutAloneWhileThePeerIsStopped(t *testing.T) {
	on(t, acrossProcesses, func(t *testing.T, b *bed) {
		b.config.CancelTimeout = scaled(200*time.Millisecond, 0)
		b.config.Calls = map[uint16]ucp.CallHandler{echoCall: echoRequest}
		s := b.echoProgram()(anyPort)
		c := b.dial(s.address).(*ucp.Conn)
		s.Stop()
		bystander := start(func() error { return call(patient(t), c, data(100, 1)) })
		for _, size := range []int{100, 2 * mib} {
			err := atOnce(t, func() error { return call(timeout(t, 100*time.Millisecond), c, data(size, 2)) })
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		time.Sleep(scaled(500*time.Millisecond, 3*time.Second))
		s.Resume()
		require.NoError(t, errors.Join(within(t, patience, bystander), call(patient(t), c, data(2*mib, 3))))
	})
}

func TestACallHandlersPanicEndsOnlyItsConn(t *testing.T) {
	on(t, onSHM|onTCP|onModel, func(t *testing.T, b *bed) {
		b.config.Calls = map[uint16]ucp.CallHandler{echoCall: func(context.Context, *ucp.Conn, []byte, []byte) ([]byte, error) {
			panic("out of cheese")
		}}
		requirePanicEndsOneConn(t, b, "out of cheese", func(c *ucp.Conn) { require.Error(t, call(patient(t), c, nil)) })
	})
}

func TestShutdownReportsAnyLoss(t *testing.T) {
	on(t, onTCP|onModel|onSoftRoCE|ownNetwork, func(t *testing.T, b *bed) {
		b.config.Keepalive = 200 * time.Millisecond
		c, _ := b.ucpPair()
		b.cut()
		writeErr := finish(t, func() error { return write(c, data(100_000, 1)) })
		require.ErrorIs(t, errors.Join(writeErr, c.Shutdown(patient(t))), ucs.ErrPeerFailed)
	})
}

func TestWhatShutdownConfirmsSurvivesAKill(t *testing.T) {
	on(t, acrossProcesses, func(t *testing.T, b *bed) {
		want := data(100_000, 1)
		peer := testenv.NewProgram(t, func(link *testenv.Link) {
			c := b.dial(testenv.Receive[string](link)).(*ucp.Conn)
			require.NoError(t, errors.Join(write(c, want), c.Send(patient(t), 1, want), c.Shutdown(patient(t))))
			require.ErrorIs(t, write(c, want), net.ErrClosed)
			link.Send("confirmed")
		}).Start()
		l := b.listen(anyPort)
		peer.Send(l.Addr().String())
		c := b.accept(l).(*ucp.Conn)
		testenv.Receive[string](peer.Link)
		peer.Kill()
		require.NoError(t, finish(t, func() error { return errors.Join(readToEnd(c, want), receive(patient(t), c, 1, want)) }))
		require.ErrorIs(t, c.Wait(patient(t)), ucp.ErrPeerClosed)
	})
}

func TestShutdownObeysItsContext(t *testing.T) {
	on(t, onTCP, func(t *testing.T, b *bed) {
		s := b.echoProgram()(anyPort)
		c := b.dial(s.address).(*ucp.Conn)
		s.Stop()
		writeUntilFull(t, c)
		require.ErrorIs(t, atOnce(t, func() error { return c.Shutdown(timeout(t, 100*time.Millisecond)) }), context.DeadlineExceeded)
	})
}

package connections

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

func TestUnreceivedTagsDoNotStarveAPostedReceive(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		sender, c := b.ucpPair()
		ctx := patient(t)
		// Send until the receiver holds all that it will, or far more than a window.
		unreceived := 0
		for ; unreceived < 2000; unreceived++ {
			if err := sender.Send(timeout(t, slowly(300*time.Millisecond)), 1, data(4*kib, unreceived)); err != nil {
				require.ErrorIs(t, err, context.DeadlineExceeded)
				break
			}
		}
		for _, size := range []int{8, 4 * kib, 2 * mib} {
			received := start(func() error { return receive(ctx, c, 2, data(size, 2)) })
			require.NoError(t, sender.Send(ctx, 2, data(size, 2)))
			require.NoError(t, within(t, patience, received))
		}
		for i := range unreceived {
			require.NoError(t, receive(ctx, c, 1, data(4*kib, i)))
		}
	})
}

// replyBothWays has both ends send requests whose handlers reply. It returns nil once
// all the replies have come, or else the first error that any call gave.
func replyBothWays(t *testing.T, b *bed, requests, replySize int) error {
	const request, reply = 1, 2
	ctx, answer, outcome := context.Background(), data(replySize, 1), make(chan error, 1)
	end := func(err error) {
		select {
		case outcome <- err:
		default:
		}
	}
	var replies atomic.Int64
	b.config.Handlers = map[uint16]ucp.Handler{
		request: func(c *ucp.Conn, _ []byte) {
			if err := c.SendActive(ctx, reply, answer); err != nil {
				end(err)
			}
		},
		reply: func(_ *ucp.Conn, message []byte) {
			if !bytes.Equal(answer, message) {
				t.Error(same(answer, message))
			}
			if replies.Add(1) == 2*int64(requests) {
				end(nil)
			}
		},
	}
	b.dialer = nil // for the new handlers
	client, server := b.ucpPair()
	for _, c := range []*ucp.Conn{client, server} {
		go func() {
			for range requests {
				if err := c.SendActive(ctx, request, answer[:8]); err != nil {
					end(err)
					return
				}
			}
		}()
	}
	for seen := int64(-1); len(outcome) == 0 && seen != replies.Load(); { // it may be slow, but not stuck
		seen = replies.Load()
		for stall := patient(t); stall.Err() == nil && len(outcome) == 0 && seen == replies.Load(); {
			time.Sleep(100 * time.Millisecond)
		}
	}
	return within(t, moment, outcome)
}

func TestHandlersThatReplyDoNotDeadlock(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		loads := [][2]int{{2, 300 * kib}, {40, 300 * kib}, {light(10_000), 8}}
		if b.kind == onSoftRoCE {
			loads = scaled([][2]int{{8, 300 * kib}}, loads)
		}
		for _, load := range loads {
			require.NoError(t, replyBothWays(t, b, load[0], load[1]), "%d replies of %d bytes", load[0], load[1])
		}
	})
}

func TestHandlersThatReplyWithoutBoundFinishOrFail(t *testing.T) {
	on(t, onSHM|onTCP, func(t *testing.T, b *bed) {
		t.Log(replyBothWays(t, b, light(scaled(600, 5000)), 300*kib)) // which fails the test on a hang or a wrong byte
	})
}

// A logbook is safe for concurrent use.
type logbook struct {
	mutex sync.Mutex
	text  strings.Builder
}

func (l *logbook) Write(b []byte) (int, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.text.Write(b)
}

func (l *logbook) String() string {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.text.String()
}

// requirePanicEndsOneConn calls provoke with a client, which makes a handler panic with the text.
func requirePanicEndsOneConn(t *testing.T, b *bed, text string, provoke func(*ucp.Conn)) {
	log := new(logbook)
	b.config.Logger = slog.New(slog.NewTextHandler(log, nil))
	l := b.listen(anyPort)
	go serve(l, echo)
	culprit, bystander := b.dial(l.Addr().String()).(*ucp.Conn), b.dial(l.Addr().String())
	provoke(culprit)
	ctx := patient(t)
	require.NotErrorIs(t, culprit.Wait(ctx), context.Canceled, "the connection did not end")
	eventually(t, func() error {
		return unless(strings.Contains(log.String(), text), "the panic is not in the log:\n%v", log)
	})
	requirePing(t, bystander)
	requirePing(t, b.dial(l.Addr().String()))
}

func TestAHandlersPanicEndsOnlyItsConn(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		b.config.Handlers = map[uint16]ucp.Handler{1: func(*ucp.Conn, []byte) { panic("out of cheese") }}
		requirePanicEndsOneConn(t, b, "out of cheese", func(c *ucp.Conn) {
			// On RDMA a send waits for the adapter's acknowledgement, which the panic can overtake.
			if err := c.SendActive(patient(t), 1, nil); err != nil {
				require.ErrorIs(t, err, ucs.ErrPeerFailed)
			}
		})
	})
}

// requireHandOver gives a variable from one goroutine to another, ordered by nothing
// but the two functions. The race detector must see that order.
func requireHandOver(t *testing.T, signal, await func() error) {
	t.Helper()
	var values [200]int
	signalled := start(func() error {
		for i := range values {
			values[i] = i + 1
			if err := signal(); err != nil {
				return err
			}
			time.Sleep(time.Duration(i%4) * 100 * time.Microsecond) // so that the receiver sometimes polls and sometimes sleeps
		}
		return nil
	})
	require.NoError(t, finish(t, func() error {
		for i := range values {
			if err := await(); err != nil {
				return err
			}
			if values[i] != i+1 {
				return fmt.Errorf("signal %d came before its value", i)
			}
		}
		return <-signalled
	}))
}

func TestTheRaceDetectorSeesTheOrderOfAStream(t *testing.T) {
	on(t, onSocket|onSHM|onTCP|onModel, func(t *testing.T, b *bed) {
		client, server := b.pair()
		requireHandOver(t, func() error { return write(client, []byte{1}) }, func() error { return readByte(server) })
	})
}

func TestTheRaceDetectorSeesTheOrderOfMessages(t *testing.T) {
	on(t, onSHM|onTCP|onModel, func(t *testing.T, b *bed) {
		handled := make(chan error, 1)
		b.config.Handlers = map[uint16]ucp.Handler{1: func(*ucp.Conn, []byte) { handled <- nil }}
		client, server := b.ucpPair()
		ctx := context.Background() // since the lock of another would order the two sides
		requireHandOver(t, func() error { return client.Send(ctx, 1, nil) }, func() error { return receive(ctx, server, 1, nil) })
		requireHandOver(t, func() error { return client.SendActive(ctx, 1, nil) }, func() error { return <-handled })
	})
}

// A transport that holds a message back, hoping for the next of a burst, stalls here.
// The row echo/8B/1/after-bursts of test/realprograms shows a shorter delay.
func TestLockStepFollowsABurst(t *testing.T) {
	on(t, onSocket|onSHM|onTCP|onModel, func(t *testing.T, b *bed) {
		client, server := b.pair()
		go echo(server)
		want, got := data(800, 1), make([]byte, 800)
		require.NoError(t, finish(t, func() (err error) {
			for range 3 {
				for i := range 100 {
					err = errors.Join(err, write(client, want[8*i:][:8]))
				}
				_, readErr := io.ReadFull(client, got)
				err = errors.Join(err, readErr, same(want, got))
				for range 100 {
					err = errors.Join(err, ping(client))
				}
			}
			return err
		}))
	})
}

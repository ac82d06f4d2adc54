package connections

import (
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

func TestWritesSurviveAnExit(t *testing.T) {
	on(t, onSocket|acrossProcesses, func(t *testing.T, b *bed) {
		type plan struct {
			Address    string
			Writes     int
			CloseWrite bool
		}
		writer := testenv.NewProgram(t, func(link *testenv.Link) {
			p := testenv.Receive[plan](link)
			c, all := b.dial(p.Address), data(100*p.Writes, 1)
			for i := range p.Writes {
				require.NoError(t, write(c, all[100*i:][:100]))
			}
			if p.CloseWrite {
				require.NoError(t, closeWrite(c))
			}
			os.Exit(0)
		})
		l := b.listen(anyPort)
		for round := range scaled(4, 80) {
			p := plan{l.Addr().String(), []int{2, 100}[round%2], round%4 >= 2}
			peer := writer.Start()
			peer.Send(p)
			c := b.accept(l)
			peer.Wait()
			require.NoError(t, finish(t, func() error { return readToEnd(c, data(100*p.Writes, 1)) }), "%+v", p)
		}
	})
}

// The writer exits with its buffers full, so most of what it wrote last has not
// left its host, and whatever the reader sends back finds nobody.
func TestBulkSurvivesAnExitBeforeItIsRead(t *testing.T) {
	on(t, onSocket|acrossProcesses, func(t *testing.T, b *bed) {
		writer := testenv.NewProgram(t, func(link *testenv.Link) {
			link.Send(len(writeUntilFull(t, b.dial(testenv.Receive[string](link)))))
			os.Exit(0)
		})
		l, peer := b.listen(anyPort), writer.Start()
		peer.Send(l.Addr().String())
		c := b.accept(l)
		written := testenv.Receive[int](peer.Link)
		peer.Wait()
		require.NoError(t, finish(t, func() error { return readToEnd(c, data(written, 1)) }))
	})
}

func TestBulkSurvivesAnExitOnASlowLink(t *testing.T) {
	on(t, onSocket|onTCP|ownNetwork, func(t *testing.T, b *bed) {
		want := data(4*mib, 1)
		writer := testenv.NewProgram(t, func(link *testenv.Link) {
			require.NoError(t, write(b.dial(testenv.Receive[string](link)), want))
			os.Exit(0)
		})
		b.limitRate("50mbit")
		l := b.listen(anyPort)
		writer.Start().Send(l.Addr().String())
		c := b.accept(l)
		require.NoError(t, finish(t, func() error { return readToEnd(c, want) }))
	})
}

func TestMessagesSurviveAnExit(t *testing.T) {
	on(t, acrossProcesses, func(t *testing.T, b *bed) {
		sizes := []int{100, 100, 64 * kib, 2 * mib, 100, 100}
		handled := make(chan []byte, len(sizes))
		b.config.Handlers = map[uint16]ucp.Handler{1: func(_ *ucp.Conn, message []byte) { handled <- append([]byte(nil), message...) }}
		sender := testenv.NewProgram(t, func(link *testenv.Link) {
			c, ctx := b.dial(testenv.Receive[string](link)).(*ucp.Conn), patient(t)
			for i, size := range sizes {
				require.NoError(t, c.Send(ctx, 7, data(size, i)))
				require.NoError(t, c.SendActive(ctx, 1, data(size, i)))
			}
			os.Exit(0)
		})
		l := b.listen(anyPort)
		for range scaled(2, 20) {
			sender.Start().Send(l.Addr().String())
			c, ctx := b.accept(l).(*ucp.Conn), patient(t)
			for i, size := range sizes {
				require.NoError(t, receive(ctx, c, 7, data(size, i)), "message %d", i)
			}
			require.ErrorIs(t, c.Wait(ctx), ucs.ErrPeerFailed)
			require.Len(t, handled, len(sizes))
			for i, size := range sizes {
				require.NoError(t, same(data(size, i), <-handled), "active message %d", i)
			}
		}
	})
}

func TestADeadPeerIsAFailureAndNotAClose(t *testing.T) {
	on(t, acrossProcesses, func(t *testing.T, b *bed) {
		s := b.echoProgram()(anyPort)
		c := b.dial(s.address).(*ucp.Conn)
		requirePing(t, c)
		s.Kill()
		for _, err := range []error{receive(patient(t), c, 1, nil), c.Wait(patient(t)), c.Send(patient(t), 1, nil)} {
			require.ErrorIs(t, err, ucs.ErrPeerFailed)
			require.NotErrorIs(t, err, ucp.ErrPeerClosed)
			require.NotErrorIs(t, err, io.EOF)
		}
	})
}

// Database clients keep a pool, and try again on another connection only after the
// errors that a socket gives.
func TestPoolsRecoverFromARestart(t *testing.T) {
	on(t, onSocket|acrossProcesses, func(t *testing.T, b *bed) {
		startAt := b.echoProgram()
		s := startAt(anyPort)
		var pool []net.Conn
		for range 20 {
			c := b.dial(s.address)
			requirePing(t, c)
			pool = append(pool, c)
		}
		s.Kill()
		startAt(s.address)
		for i, c := range pool {
			if i == len(pool)/2 {
				time.Sleep(time.Second) // the rest have had time to notice
			}
			err := finish(t, func() error { return ping(c) })
			require.True(t, err == io.EOF || isReset(err), "connection %d: %v", i, err) //nolint:errorlint // as pools compare
			require.NoError(t, atOnce(t, func() error { _ = c.Close(); return nil }))
			requirePing(t, b.dial(s.address))
		}
	})
}

package connections

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

func TestCloseReportsALossThatIsKnown(t *testing.T) {
	on(t, onTCP|onModel|onSoftRoCE|ownNetwork, func(t *testing.T, b *bed) {
		b.config.Keepalive = 200 * time.Millisecond
		c, _ := b.ucpPair()
		b.cut()
		writeErr := finish(t, func() error { return write(c, data(100_000, 1)) })
		require.ErrorIs(t, c.Wait(patient(t)), ucs.ErrPeerFailed)
		closeErr := atOnce(t, c.Close)
		require.Error(t, errors.Join(writeErr, closeErr), "no call reported the loss")
	})
}

func TestCloseDoesNotWaitForAStoppedPeer(t *testing.T) {
	on(t, onSocket|acrossProcesses, func(t *testing.T, b *bed) {
		s := b.serverProgram(func(l net.Listener, link *testenv.Link) {
			conns := []net.Conn{b.accept(l), b.accept(l), b.accept(l)}
			link.Send("accepted")
			for _, c := range conns {
				require.NoError(t, readToEnd(c, data(testenv.Receive[int](link), 1)))
			}
			link.Send("read")
		})(anyPort)
		quiet, short, full := b.dial(s.address), b.dial(s.address), b.dial(s.address)
		testenv.Receive[string](s.Link)
		s.Stop()
		require.NoError(t, atOnce(t, func() error { return write(short, data(100, 1)) }))
		written := writeUntilFull(t, full)
		for _, c := range []net.Conn{quiet, short, full} {
			require.NoError(t, atOnce(t, c.Close))
		}
		s.Resume()
		for _, size := range []int{0, 100, len(written)} {
			s.Send(size)
		}
		require.NoError(t, finish(t, func() error { testenv.Receive[string](s.Link); return nil }))
	})
}

func TestAnHTTPClientTimesOutOnAStoppedServer(t *testing.T) {
	on(t, onSocket|acrossProcesses, func(t *testing.T, b *bed) {
		s := b.httpProgram()(anyPort)
		client := b.httpClient()
		require.NoError(t, finish(t, func() error { return post(client, s.address, 1) }))
		s.Stop()
		hasty := &http.Client{Transport: client.Transport, Timeout: 200 * time.Millisecond}
		for range 3 { // on the idle connection, and then on new ones
			require.ErrorIs(t, atOnce(t, func() error { return post(hasty, s.address, 2) }), context.DeadlineExceeded)
		}
		s.Resume()
		require.NoError(t, finish(t, func() error { return post(client, s.address, 3) }))
	})
}

func TestAnHTTPServerShutsDownDespiteStoppedClients(t *testing.T) {
	on(t, onSocket|acrossProcesses, func(t *testing.T, b *bed) {
		peer := testenv.NewProgram(t, func(link *testenv.Link) {
			address := testenv.Receive[string](link)
			for i := range 3 {
				require.NoError(t, post(b.httpClient(), address, i))
			}
			link.Send("idle")
		}).Start()
		l, s := b.listen(anyPort), &http.Server{Handler: http.HandlerFunc(echoBody)}
		served := start(func() error { return s.Serve(l) })
		peer.Send(l.Addr().String())
		testenv.Receive[string](peer.Link)
		peer.Stop()
		require.NoError(t, atOnce(t, func() error { return s.Shutdown(context.Background()) }))
		require.ErrorIs(t, within(t, moment, served), http.ErrServerClosed)
	})
}

func TestCloseCutsNoTransferOnASlowLink(t *testing.T) {
	on(t, onSocket|onTCP|ownNetwork, func(t *testing.T, b *bed) {
		b.config.CloseTimeout = scaled(time.Second, 0)
		const transfers = 24
		size, l := scaled(128*kib, mib), b.listen(anyPort)
		var clients, servers [transfers]net.Conn
		for i := range transfers {
			clients[i], servers[i] = b.connect(l)
		}
		b.limitRate("7mbit")
		sent := start(func() error {
			return together(transfers, func(i int) error { return errors.Join(write(clients[i], data(size, i)), clients[i].Close()) })
		})
		require.NoError(t, finish(t, func() error {
			return together(transfers, func(i int) error { return readToEnd(servers[i], data(size, i)) })
		}))
		require.NoError(t, within(t, patience, sent))
	})
}

func TestCloseCutsNoTransferToASlowReader(t *testing.T) {
	on(t, onSocket|onAll, func(t *testing.T, b *bed) {
		b.config.CloseTimeout = scaled(300*time.Millisecond, 0)
		client, server := b.pair()
		written := writeUntilFull(t, client)
		require.NoError(t, atOnce(t, client.Close))
		time.Sleep(scaled(time.Second, 15*time.Second))
		require.NoError(t, finish(t, func() error { return readToEnd(server, written) }))
	})
}

func TestAWriterNeverSeesEOF(t *testing.T) {
	on(t, onSocket|onAll, func(t *testing.T, b *bed) {
		l, all := b.listen(anyPort), data(scaled(32*mib, 64*mib), 1)
		for range scaled(3, 50) {
			client, server := b.connect(l)
			closed := start(func() error {
				got := make([]byte, mib)
				_, err := io.ReadFull(server, got)
				return errors.Join(err, same(all[:mib], got), server.Close())
			})
			err := finish(t, func() error {
				_, err := io.Copy(client, bytes.NewReader(all))
				return err
			})
			require.True(t, isReset(err), err)
			require.NotErrorIs(t, err, io.EOF)
			require.NotErrorIs(t, err, ucs.ErrPeerFailed)
			require.NoError(t, within(t, patience, closed))
		}
	})
}

func TestACleanCloseIsNeverAFailure(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		l := b.listen(anyPort)
		rounds := light(scaled(100, 5000))
		if b.kind == onSoftRoCE {
			rounds /= 10
		}
		for round := range rounds {
			first, second := b.connect(l)
			ctx := patient(t)
			if round%2 == 0 {
				first, second = second, first
			}
			closer, c := first.(*ucp.Conn), second.(*ucp.Conn)
			closed := start(func() error { return errors.Join(closer.Send(ctx, 1, data(100, round)), closer.Close()) })
			require.NoError(t, receive(ctx, c, 1, data(100, round)))
			for _, err := range []error{receive(ctx, c, 1, nil), c.Wait(ctx)} {
				require.ErrorIs(t, err, ucp.ErrPeerClosed)
				require.NotErrorIs(t, err, ucs.ErrPeerFailed)
			}
			sendErr := c.Send(ctx, 1, nil)
			require.ErrorIs(t, sendErr, ucp.ErrPeerClosed)
			require.NotErrorIs(t, sendErr, io.EOF)
			require.Equal(t, io.EOF, readByte(c))
			require.NoError(t, errors.Join(within(t, patience, closed), c.Close()))
		}
	})
}

func TestTheCollectorClosesADroppedConn(t *testing.T) {
	on(t, onSocket|acrossProcesses, func(t *testing.T, b *bed) {
		const count = 10
		s := b.serverProgram(func(l net.Listener, link *testenv.Link) {
			serve(l, func(c net.Conn) { echo(c); link.Send("ended") })
		})(anyPort)
		requirePing(t, b.dial(s.address)) // and it keeps what connections share
		before := descriptors(t)
		for range count {
			c, err := b.dialFunc()(patient(t), "tcp", s.address)
			require.NoError(t, err)
			requirePing(t, c)
		}
		ended := start(func() error {
			for range count {
				testenv.Receive[string](s.Link)
			}
			return nil
		})
		eventually(t, func() error {
			runtime.GC()
			return unless(len(ended) > 0, "the peer has not seen the connections end")
		})
		eventually(t, func() error {
			return unless(descriptors(t) < before+count, "each connection has left a descriptor")
		})
	})
}

func descriptors(t *testing.T) int {
	all, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(all) - 1 // the listing's own
}

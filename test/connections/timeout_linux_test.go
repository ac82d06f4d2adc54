package connections

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
)

func TestOneRecvTimesOutAmongManyOnABusyLink(t *testing.T) {
	on(t, onTCP|ownNetwork, func(t *testing.T, b *bed) {
		// At either scale the link is busy for about four seconds.
		b.config.CancelTimeout = scaled(200*time.Millisecond, 0)
		count, size := scaled(16, 64), scaled(2*mib, 8*mib)
		sender, c := b.ucpPair()
		b.limitRate(scaled("64mbit", "1gbit"))
		ctx, last := patient(t), uint64(count)
		sent := start(func() error {
			return together(count+1, func(i int) error { return sender.Send(ctx, uint64(i), data(size, i)) })
		})
		received := start(func() error {
			return together(count, func(i int) error { return receive(ctx, c, uint64(i), data(size, i)) })
		})
		time.Sleep(300 * time.Millisecond)

		buf := make([]byte, size)
		require.ErrorIs(t, atOnce(t, func() error {
			_, err := c.Recv(timeout(t, 100*time.Millisecond), last, ucp.ExactTag, buf)
			return err
		}), context.DeadlineExceeded)
		clear(buf)
		require.NoError(t, within(t, patience, received))
		require.NoError(t, receive(ctx, c, last, data(size, count)), "a Recv that times out takes no message")
		require.NoError(t, within(t, patience, sent))
		require.NoError(t, same(make([]byte, size), buf), "a buffer was written after its call returned")
	})
}

func TestCallsTimeOutAloneWhileThePeerIsStopped(t *testing.T) {
	on(t, acrossProcesses, func(t *testing.T, b *bed) {
		b.config.CancelTimeout = scaled(200*time.Millisecond, 0)
		const size = 2 * mib
		s := b.serverProgram(func(l net.Listener, link *testenv.Link) {
			c := b.accept(l).(*ucp.Conn)
			memory, err := c.Register(data(size, 1), ucp.RemoteRead)
			require.NoError(t, err)
			link.Send(share(t, c, memory))
			go echo(c)
			for { // and send back each message that arrives after all
				tag, message, err := c.RecvNew(context.Background(), 0, ucp.AnyTag, size)
				if err != nil || c.Send(context.Background(), tag, message) != nil {
					return
				}
			}
		})(anyPort)
		c := b.dial(s.address).(*ucp.Conn)
		remote := open(t, c, testenv.Receive[[]byte](s.Link))
		requirePing(t, c)
		s.Stop()
		bystander := start(func() error { return ping(c) })

		got, long, short := make([]byte, size), data(size, 2), data(100, 3)
		brief := func(call func(context.Context) error) error {
			return atOnce(t, func() error { return call(timeout(t, 100*time.Millisecond)) })
		}
		require.ErrorIs(t, brief(func(ctx context.Context) error { return c.SendSync(ctx, 3, short) }), context.DeadlineExceeded)
		require.ErrorIs(t, brief(func(ctx context.Context) error { return receive(ctx, c, 9, nil) }), context.DeadlineExceeded)
		// These two may need nothing of the peer's process.
		if err := brief(func(ctx context.Context) error { return c.Send(ctx, 2, long) }); err != nil {
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		if err := brief(func(ctx context.Context) error { return remote.Get(ctx, got, 0) }); err != nil {
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		for _, buf := range [][]byte{got, long, short} {
			clear(buf)
		}
		time.Sleep(scaled(500*time.Millisecond, 3*time.Second))
		s.Resume()

		require.NoError(t, within(t, patience, bystander))
		requireBytes(t, remote, data(size, 1))
		require.NoError(t, c.Send(patient(t), 4, data(100, 4)))
		for tag := uint64(0); tag != 4; {
			var message []byte
			var err error
			tag, message, err = c.RecvNew(patient(t), 0, ucp.AnyTag, size)
			require.NoError(t, err)
			require.NoError(t, same(data(map[uint64]int{2: size, 3: 100, 4: 100}[tag], int(tag)), message), "a message arrives whole or not at all")
		}
		require.NoError(t, same(make([]byte, size), got), "a buffer was written after its call returned")
	})
}

func TestAStoppedPeerIsNotDead(t *testing.T) {
	on(t, onSocket|acrossProcesses, func(t *testing.T, b *bed) {
		b.config.Keepalive = scaled(slowly(200*time.Millisecond), 0)
		s := b.echoProgram()(anyPort)
		quiet, waiting, full := b.dial(s.address), b.dial(s.address), b.dial(s.address)
		for _, c := range []net.Conn{quiet, waiting, full} {
			requirePing(t, c)
		}
		s.Stop()
		want := data(scaled(8*mib, 64*mib), 1)
		if b.kind == onSoftRoCE {
			want = want[:2*mib]
		}
		pinged := start(func() error { return ping(waiting) })
		written := start(func() error { return errors.Join(write(full, want), closeWrite(full)) })
		time.Sleep(scaled(4*time.Second, 27*time.Second))
		s.Resume()
		require.NoError(t, finish(t, func() error { return readToEnd(full, want) }))
		require.NoError(t, errors.Join(within(t, patience, pinged), within(t, patience, written)))
		requirePing(t, quiet)
	})
}

func TestAHugeGetObeysItsDeadline(t *testing.T) {
	on(t, onSHM|onTCP, func(t *testing.T, b *bed) {
		size := light(scaled(64*mib, 1024*mib))
		c, server := b.ucpPair()
		remote := open(t, c, share(t, server, allocate(t, server, size, 1)))
		for _, blocks := range []int{1, 8192} {
			deadline := 5 * time.Millisecond
			eventually(t, func() error {
				buf, spans := make([]byte, size), make([]ucp.Span, blocks)
				for i := range spans {
					spans[i] = ucp.Span{Buf: buf[i*size/blocks:][:size/blocks], Offset: int64(i * size / blocks)}
				}
				err := finish(t, func() error {
					if blocks == 1 {
						return remote.Get(timeout(t, deadline), buf, 0)
					}
					return remote.GetAll(timeout(t, deadline), spans)
				})
				if err == nil {
					deadline = max(deadline/2, time.Millisecond)
					return errors.New("it went on past its deadline")
				}
				require.ErrorIs(t, err, context.DeadlineExceeded)
				began, finished := same(data(64, 1), buf[:64]) == nil, same(make([]byte, 64), buf[size-64:]) != nil
				if !began { // the machine is busy
					deadline *= 2
				}
				return unless(began && !finished, "it did not end half way: began is %t, finished is %t", began, finished)
			})
		}
		got := make([]byte, kib)
		require.NoError(t, remote.Get(patient(t), got, 0))
		require.NoError(t, same(data(kib, 1), got))
	})
}

// undisturbed checks that pings on each connection go on while work runs. It sets them
// against the work's own length, which makes it independent of the machine's speed.
func undisturbed(conns []net.Conn, work func() error) error {
	began := time.Now()
	var took time.Duration
	worked := start(func() error {
		defer func() { took = time.Since(began) }()
		return work()
	})
	var longest time.Duration
	for last := began; len(worked) == 0 || last.Equal(began); {
		for _, c := range conns {
			if err := ping(c); err != nil {
				return err
			}
		}
		longest = max(longest, time.Since(last))
		last = time.Now()
		time.Sleep(200 * time.Microsecond)
	}
	err := <-worked
	// Some work, such as freeing huge pages, is too quick to hold anybody up.
	return errors.Join(err, unless(longest < took/2 || took < 2*time.Millisecond, "a ping waited %v for work that took %v", longest, took))
}

func TestHugeOperationsHoldNobodyElseUp(t *testing.T) {
	on(t, onSHM|onTCP, func(t *testing.T, b *bed) {
		b.config.Workers = 1
		size, l := light(scaled(128*mib, 2048*mib)), b.listen(anyPort)
		first, firstServer := b.connect(l)
		second, secondServer := b.connect(l)
		go echo(firstServer)
		go echo(secondServer)
		c, server, conns := first.(*ucp.Conn), firstServer.(*ucp.Conn), []net.Conn{first, second}

		var allocated, closed bool
		eventually(t, func() error {
			var memory *ucp.Memory
			allocateErr := undisturbed(conns, func() (err error) {
				memory, err = server.Allocate(size, ucp.RemoteAll)
				return err
			})
			require.NotNil(t, memory, allocateErr)
			fill(memory.Bytes(), 1)
			share(t, server, memory)
			closeErr := undisturbed(conns, memory.Close)
			allocated, closed = allocated || allocateErr == nil, closed || closeErr == nil
			return unless(allocated && closed, "Allocate: %v; Close: %v", allocateErr, closeErr)
		})

		memory, buf := allocate(t, server, size, 2), make([]byte, size)
		remote := open(t, c, share(t, server, memory))
		eventually(t, func() error { return undisturbed(conns, func() error { return remote.Get(patient(t), buf, 0) }) })
		require.NoError(t, same(memory.Bytes(), buf))
	})
}

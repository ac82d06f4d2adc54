package ucp_test

import (
	"context"
	"errors"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/mlx5"
)

// slowFirmware is a driver that calls wait before everything that would take a card's
// firmware, or its kernel driver, a long time.
type slowFirmware struct {
	devx.Driver
	wait func()
}

func slowDown(wait func()) func(*mlx5.Hardware) {
	return func(hardware *mlx5.Hardware) {
		open := hardware.Sim
		hardware.Sim = func() (devx.Driver, error) {
			driver, err := open()
			return slowFirmware{driver, wait}, err
		}
	}
}

func (f slowFirmware) StartCounters() (uint32, uint16) {
	return f.Driver.(devx.AgedDriver).StartCounters()
}

func (f slowFirmware) Command(in, out []byte) error {
	f.wait()
	return f.Driver.Command(in, out)
}

func (f slowFirmware) Create(in, out []byte) (devx.Handle, error) {
	f.wait()
	return f.Driver.Create(in, out)
}

func (f slowFirmware) Modify(h devx.Handle, in, out []byte) error {
	f.wait()
	return f.Driver.Modify(h, in, out)
}

func (f slowFirmware) Query(h devx.Handle, in, out []byte) error {
	f.wait()
	return f.Driver.Query(h, in, out)
}

func (f slowFirmware) Destroy(h devx.Handle) error {
	f.wait()
	return f.Driver.Destroy(h)
}

func (f slowFirmware) RegisterUMEM(pages []byte) (devx.Handle, uint32, error) {
	f.wait()
	return f.Driver.RegisterUMEM(pages)
}

func (f slowFirmware) RegisterMemory(pd devx.Handle, b []byte, addr uint64, access devx.Access) (devx.Handle, uint32, error) {
	f.wait()
	return f.Driver.RegisterMemory(pd, b, addr, access)
}

func (f slowFirmware) Prefetch(pd devx.Handle, key uint32, addr uint64, n int, write bool) error {
	f.wait()
	return f.Driver.(devx.PagingDriver).Prefetch(pd, key, addr, n, write)
}

func (f slowFirmware) Subscribe(channel *os.File, h devx.Handle, event devx.EventType, cookie uint64) error {
	f.wait()
	return f.Driver.Subscribe(channel, h, event, cookie)
}

func (f slowFirmware) Port(num int) (devx.PortAttr, error) {
	f.wait()
	return f.Driver.Port(num)
}

func (f slowFirmware) ResolveMAC(pd devx.Handle, route devx.Route) ([6]byte, error) {
	f.wait()
	return f.Driver.ResolveMAC(pd, route)
}

// A bystander keeps a connection busy, and holds each firmware command until it has finished
// a whole exchange. A command that the exchange has to wait for therefore fails the test.
type bystander struct {
	tb        testing.TB
	exchanges chan struct{}
	holding   atomic.Bool
	paused    atomic.Bool // it holds nothing for now
	held      atomic.Int64
}

func (b *bystander) hold() {
	if !b.holding.Load() || b.paused.Load() {
		return
	}
	b.held.Add(1)
	for range 2 { // the first may have been over already
		select {
		case <-b.exchanges:
		case <-time.After(10 * time.Second):
			b.holding.Store(false)
			b.tb.Errorf("a connection waits for this firmware command:\n%s", debug.Stack())
			return
		}
	}
}

// run sends messages and reads memory, until stop is called.
func (b *bystander) run(client, server *ucp.Conn) (stop func()) {
	remote, memory := share(b.tb, client, server, 100)
	ctx, got := testbed.Context(b.tb), make([]byte, len(memory))
	testbed.Fill(memory, 1)
	require.NoError(b.tb, remote.Get(ctx, got, 0))
	go echo(server)
	b.holding.Store(true)
	var running sync.WaitGroup
	running.Go(func() {
		defer close(b.exchanges)
		for err := error(nil); b.holding.Load() && assert.NoError(b.tb, err); {
			clear(got)
			err = errors.Join(remote.Get(ctx, got[:50], 0), client.Send(ctx, 1, memory[50:]))
			if err == nil {
				_, err = client.Recv(ctx, 1, ucp.ExactTag, got[50:])
			}
			assert.Equal(b.tb, memory, got)
			select {
			case b.exchanges <- struct{}{}:
			case <-time.After(time.Millisecond):
			}
		}
	})
	return func() {
		b.holding.Store(false)
		running.Wait()
	}
}

func TestNoConnectionWaitsForTheFirmwareWorkOfAnother(t *testing.T) {
	testenv.CheckLeaks(t)
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		by := &bystander{tb: t, exchanges: make(chan struct{})}
		for _, h := range []*modelHost{a, b} {
			h.config.Workers = 1
			h.changeHardware(slowDown(by.hold))
		}
		ctx, dialer, l := testbed.Context(t), &ucp.Dialer{Config: a.config}, listen(t, b.config)
		defer by.run(connect(t, dialer, l))()
		holds := func(what string, do func()) {
			before := by.held.Load()
			do()
			require.Eventually(t, func() bool { return by.held.Load() > before }, 10*time.Second, time.Millisecond, what)
		}

		var client, server *ucp.Conn
		holds("connecting", func() { client, server = connect(t, dialer, l) })
		holds("an eager ring", func() {
			for before := by.held.Load(); by.held.Load() == before && !t.Failed(); {
				requireMessages(t, client, server)
			}
		})
		const size = 1 << 20
		memory, data := must(ucp.Allocate(size, ucp.RemoteAll)), testbed.Bytes(size, 2)
		var remote *ucp.Remote
		holds("a transfer", func() {
			remote = must(client.Open(ctx, must(memory.Descriptor())))
			require.NoError(t, remote.Put(ctx, data, 0))
			testbed.SameBytes(t, data, memory.Bytes())
		})
		holds("a long Send", func() {
			sent, got := start(func() error { return client.Send(ctx, 3, data) }), make([]byte, size)
			must(server.Recv(ctx, 3, ucp.ExactTag, got))
			require.NoError(t, <-sent)
			testbed.SameBytes(t, data, got)
		})
		holds("closing a Memory under a transfer", func() {
			failed := start(func() (err error) {
				for err == nil {
					err = remote.Put(ctx, data[:1000], 0)
				}
				return err
			})
			require.NoError(t, memory.Close())
			require.ErrorIs(t, <-failed, ucs.ErrRemoteAccess)
		})
		holds("the peer's closing", func() {
			require.NoError(t, client.Close())
			_, err := server.Recv(ctx, 4, ucp.ExactTag, nil)
			require.ErrorIs(t, err, ucp.ErrPeerClosed)
			require.NoError(t, server.Close())
		})
	}, mlx5sim.Config{RoCE: true})
}

// The card refuses an access to memory that has closed, and the lane has to be replaced.
func TestMessagesDoNotWaitWhileALaneOfTheirConnectionIsReplaced(t *testing.T) {
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		by := &bystander{tb: t, exchanges: make(chan struct{})}
		a.changeHardware(slowDown(by.hold))
		b.changeHardware(slowDown(by.hold))
		ctx := testbed.Context(t)
		client, server := connectHosts(t, a, b)
		// The server makes the accesses, so the bystander's own lane stays.
		memory := must(ucp.Allocate(100, ucp.RemoteAll))
		remote := must(server.Open(ctx, must(memory.Descriptor())))
		other, want := share(t, server, client, 100)
		defer by.run(client, server)()
		by.paused.Store(true) // since it cannot get through a card that stands still
		b.adapters[0].SetFaults(mlx5sim.Faults{Stall: true})
		refused := start(func() error { return remote.Put(ctx, make([]byte, 100), 0) })
		time.Sleep(20 * time.Millisecond)
		require.NoError(t, memory.Close())
		by.paused.Store(false)
		b.adapters[0].SetFaults(mlx5sim.Faults{})
		require.ErrorIs(t, <-refused, ucs.ErrRemoteAccess)
		require.NoError(t, other.Put(ctx, testbed.Bytes(100, 3), 0))
		testbed.SameBytes(t, testbed.Bytes(100, 3), want)
	})
}

func TestNoMessageOvertakesTheEndOfALaneWhosePutWasGivenUp(t *testing.T) {
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		var firmware sync.RWMutex
		b.changeHardware(slowDown(func() { firmware.RLock(); defer firmware.RUnlock() }))
		ctx := testbed.Context(t)
		client, server := connectHosts(t, a, b)
		remote, _ := share(t, client, server, 100)
		firmware.Lock()
		release := sync.OnceFunc(firmware.Unlock)
		defer release()
		a.adapters[0].SetFaults(mlx5sim.Faults{HoldResponses: true})
		hurried, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		require.ErrorContains(t, remote.Put(hurried, make([]byte, 100), 0), "may still write")
		a.adapters[0].SetFaults(mlx5sim.Faults{})

		sent := start(func() error { return client.Send(ctx, 1, nil) })
		received := start(func() error { _, err := server.Recv(ctx, 1, ucp.ExactTag, nil); return err })
		time.Sleep(50 * time.Millisecond)
		require.Empty(t, received)
		release()
		require.NoError(t, errors.Join(<-sent, <-received))
	})
}

func TestMessagesPassATransferThatIsHeld(t *testing.T) {
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		const size = 8 << 20
		client, server := connectHosts(t, a, b)
		remote, memory := share(t, client, server, size)
		got := make([]byte, len(testbed.Fill(memory, 1)))
		a.adapters[0].SetFaults(mlx5sim.Faults{HoldResponses: true})
		transfer := must(client.StartTransfer(ucp.TransferConfig{Remote: remote, Spans: []ucp.Span{{Buf: got}}}))
		for range 20 {
			requireMessages(t, client, server)
			time.Sleep(time.Millisecond)
		}
		require.Empty(t, transfer.Done())
		a.adapters[0].SetFaults(mlx5sim.Faults{})
		require.NoError(t, transfer.Wait(testbed.Context(t)))
		testbed.SameBytes(t, memory, got)
	})
}

package ucp_test

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

func needPaging(t *testing.T) {
	device := must(devx.Open(must(testbed.Model(t, mlx5sim.Config{}).Adapter.Open())))
	require.NoError(t, device.Close())
	if !device.Caps().OnDemand {
		testenv.Missing(t, "Linux 5.14 or later, on which the model can page on demand")
	}
}

func TestMemoryThatCannotBeLockedIsPagedOnDemand(t *testing.T) {
	needPaging(t)
	const size = 1 << 18
	ctx, want := testbed.Context(t), testbed.Bytes(size, 1)
	client, server, _, b := modelPair(t, mlx5sim.Config{})
	file := must(os.Create(filepath.Join(t.TempDir(), "shared")))
	must(file.Write(want))
	mapped := must(syscall.Mmap(int(file.Fd()), 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED))
	m := must(ucp.Register(mapped, ucp.RemoteAll))
	defer func() {
		require.NoError(t, m.Close())
		require.NoError(t, syscall.Munmap(mapped))
		require.NoError(t, file.Close())
	}()
	refused := b.adapters[0].Fail(mlx5sim.Failure{Call: "CREATE_MKEY", Errno: syscall.ENOMEM})
	descriptor := must(server.Share(ctx, m))
	require.True(t, refused())
	require.NoError(t, server.Path().Fallback)
	remote, got := must(client.Open(ctx, descriptor)), make([]byte, size)
	require.NoError(t, remote.Get(ctx, got, 0))
	testbed.SameBytes(t, want, got)
	require.NotZero(t, b.adapters[0].Stats().PageFaults)
	requireNothingServed(t, server)

	// Pages that are not locked can go away. That fails the accesses to them, and no others.
	require.NoError(t, file.Truncate(size/2))
	require.Error(t, remote.Get(ctx, got[:100], size-100))
	require.NoError(t, ctx.Err())
	clear(got)
	require.NoError(t, remote.Get(ctx, got[:size/2], 0))
	testbed.SameBytes(t, want[:size/2], got[:size/2])
	requireMessages(t, client, server)
}

func TestGoSlicesMoveWithoutAKeyOfTheirOwn(t *testing.T) {
	needPaging(t)
	const size = 1 << 20
	for _, paging := range []bool{true, false} {
		ctx := testbed.Context(t)
		client, server, a, _ := modelPair(t, mlx5sim.Config{NoODP: !paging})
		remote, memory := share(t, client, server, size)
		require.NoError(t, remote.Put(ctx, testbed.Bytes(size, 1), 0))
		asked, got := a.adapters[0].Fail(mlx5sim.Failure{Call: "CREATE_MKEY"}), make([]byte, size)
		require.NoError(t, remote.Get(ctx, got, 0))
		testbed.SameBytes(t, testbed.Bytes(size, 1), got)
		testbed.SameBytes(t, memory, got)
		require.Equal(t, !paging, asked())
		require.Equal(t, paging, a.adapters[0].Stats().PageFaults > 0)
		requireNothingServed(t, server)
	}
}

func TestOnlyADMABufIsRegisteredAsOne(t *testing.T) {
	for _, fd := range []int{-1, int(os.Stdin.Fd())} {
		_, err := ucp.RegisterDMABuf(fd, 0, 1, ucp.RemoteRead)
		require.ErrorIs(t, err, ucs.ErrInvalid)
		require.ErrorContains(t, err, "is not a dma-buf")
	}
}

// Each of the calls that are counted is a system call on a card, and most run a firmware command.
func TestALongSendAsksTheDriverForNothingWhereAWindowWillDo(t *testing.T) {
	needPaging(t)
	const size, sends = 1 << 20, 3
	for name, c := range map[string]struct {
		model    mlx5sim.Config
		inMemory bool
		calls    int64 // for each Send
	}{
		"GoSlice":              {calls: 0},
		"GoSliceWithoutPaging": {model: mlx5sim.Config{NoODP: true}, calls: 2},
		"PartOfAMemory":        {model: mlx5sim.Config{NoODP: true}, inMemory: true, calls: 0},
		"WithoutWindows":       {model: mlx5sim.Config{NoWindows: true}, inMemory: true, calls: 2},
	} {
		t.Run(name, func(t *testing.T) {
			onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
				var calls atomic.Int64
				a.changeHardware(slowDown(func() { calls.Add(1) }))
				ctx, all, got := testbed.Context(t), testbed.Bytes(size+sends+1, 1), make([]byte, size)
				client, server := connectHosts(t, a, b)
				if c.inMemory {
					m := must(ucp.Register(all, 0))
					defer func() { require.NoError(t, m.Close()) }()
				}
				send := func(data []byte) {
					sent := start(func() error { return client.Send(ctx, 1, data) })
					must(server.Recv(ctx, 1, ucp.ExactTag, got))
					require.NoError(t, <-sent)
					testbed.SameBytes(t, data, got)
				}
				// The first opens the lanes, of which the second may come later.
				send(all[:size])
				require.Eventually(t, func() bool { return server.Counters().Lanes == 3 }, 10*time.Second, time.Millisecond)
				before := calls.Load()
				for i := range sends {
					send(all[1+i:][:size])
				}
				require.Equal(t, sends*c.calls, calls.Load()-before)
				require.EqualValues(t, 1+sends, server.Counters().Pulled)
			}, c.model)
		})
	}
}

package ucp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/churn"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// exchangeUntil writes and reads all of a memory, checked, until done holds of the rails.
func exchangeUntil(tb testing.TB, ctx context.Context, c *ucp.Conn, remote *ucp.Remote, memory []byte, done func([]ucp.Rail) bool) {
	got := make([]byte, len(memory))
	for seed := uint64(0); seed == 0 || !done(c.Path().Rails); seed++ {
		data := testbed.Bytes(len(memory), seed)
		require.NoError(tb, remote.PutAll(ctx, []ucp.Span{{Buf: data}}), c.Path())
		testbed.SameBytes(tb, data, memory)
		require.NoError(tb, remote.Get(ctx, got, 0), c.Path())
		testbed.SameBytes(tb, data, got)
	}
}

// allCarry returns a condition that count rails have carried more than they have by now.
func allCarry(c *ucp.Conn, count int) func([]ucp.Rail) bool {
	before := map[string]uint64{}
	for _, r := range c.Path().Rails {
		before[r.Device] = r.Bytes
	}
	return func(rails []ucp.Rail) bool {
		return len(slices.DeleteFunc(rails, func(r ucp.Rail) bool { return r.Bytes == before[r.Device] })) >= count
	}
}

func TestARailThatFailsIsReplacedAndTakenBack(t *testing.T) {
	testenv.CheckLeaks(t)
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		ctx := testbed.Context(t)
		client, server := connectHosts(t, a, b)
		remote, memory := share(t, client, server, 8<<20)
		exchangeUntil(t, ctx, client, remote, memory, allCarry(client, 4))
		for _, adapter := range []*mlx5sim.Adapter{a.adapters[2], b.adapters[1], b.adapters[0]} { // the last has the link
			adapter.SetFaults(mlx5sim.Faults{Unreachable: true})
			exchangeUntil(t, ctx, client, remote, memory, func(rails []ucp.Rail) bool {
				return slices.ContainsFunc(rails, func(r ucp.Rail) bool { return r.Err != nil })
			})
			requireMessages(t, client, server)
			adapter.SetFaults(mlx5sim.Faults{})
			exchangeUntil(t, ctx, client, remote, memory, allCarry(client, 4))
		}
		requireNothingServed(t, server)
		require.ErrorContains(t, client.Path().Fallback, "messages go over TCP")
	}, make([]mlx5sim.Config, 4)...)
}

func TestTheStreamSurvivesTheFailureOfItsDevice(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server, a, _ := modelPair(t, make([]mlx5sim.Config, 2)...)
	data := testbed.Bytes(4<<20, 1)
	var writes []<-chan error
	for _, c := range []*ucp.Conn{client, server} {
		writes = append(writes, start(func() (err error) {
			for piece := range slices.Chunk(data, 50_000) {
				if _, err = c.Write(piece); err != nil {
					break
				}
			}
			return err
		}))
	}
	for i := range 8 {
		if i == 2 {
			a.adapters[0].SetFaults(mlx5sim.Faults{Unreachable: true})
		}
		for _, c := range []*ucp.Conn{client, server} {
			got := make([]byte, len(data)/8)
			_, err := io.ReadFull(c, got)
			require.NoError(t, err)
			testbed.SameBytes(t, data[i*len(got):][:len(got)], got)
		}
	}
	require.NoError(t, errors.Join(<-writes[0], <-writes[1]))
	require.Error(t, server.Path().Fallback)
	require.NoError(t, client.Shutdown(testbed.Context(t)))
}

// On DC, the card goes on acknowledging messages for an endpoint that has failed.
func TestNothingIsLostThatIsSentToAnEndThatHasJustFailed(t *testing.T) {
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		ctx := testbed.Context(t)
		client, server := connectHosts(t, a, b)
		b.adapters[0].SetFaults(mlx5sim.Faults{Unreachable: true})
		sent := start(func() error { return server.Send(ctx, 2, []byte("cut off")) })
		require.Eventually(t, func() bool { return b.adapters[0].Stats().ErrorCompletions > 0 }, 10*time.Second, time.Millisecond)
		time.Sleep(20 * time.Millisecond) // for its teardown, but not for the detour
		b.adapters[0].SetFaults(mlx5sim.Faults{})
		requireMessages(t, client, server)
		require.NoError(t, <-sent)
		_, got, err := client.RecvNew(ctx, 2, ucp.ExactTag, 10)
		require.NoError(t, err)
		require.Equal(t, "cut off", string(got))
	}, make([]mlx5sim.Config, 2)...)
}

func TestRailsFindTheirWayAcrossSeparateNetworks(t *testing.T) {
	fabric := newModelFabric(t)
	on := func(networks ...uint8) (models []mlx5sim.Config) {
		for _, n := range networks {
			models = append(models, mlx5sim.Config{Networks: [2]uint8{n}})
		}
		return models
	}
	a, b := newModelHost(t, fabric, on(1, 2, 3)...), newModelHost(t, fabric, on(1, 3, 2)...)
	client, server := connect(t, &ucp.Dialer{Config: a.config}, listen(t, b.config))
	remote, memory := share(t, client, server, 8<<20)
	exchangeUntil(t, testbed.Context(t), client, remote, memory, allCarry(client, 3))
}

func TestAShortTransferTakesTheRailNearItsMemory(t *testing.T) {
	ctx := testbed.Context(t)
	local, err := ucp.Allocate(128<<10, 0)
	require.NoError(t, err)
	defer func() { require.NoError(t, local.Close()) }()
	node, known := mem.NodeOf(local.Bytes())
	if !known {
		testenv.Missing(t, "a kernel that tells on which NUMA node memory is")
	}
	// The far adapter has the link, since the peer's address is in its subnet.
	fabric := newModelFabric(t)
	models := []mlx5sim.Config{{RoCE: true, NUMANode: node + 1}, {RoCE: true, NUMANode: node}}
	a, b := newModelHost(t, fabric, models...), newModelHost(t, fabric, models...)
	require.NoError(t, a.adapters[0].SetAddresses(1, netip.MustParsePrefix("127.0.0.2/8")))
	client, server := connect(t, &ucp.Dialer{Config: a.config}, listen(t, b.config))
	require.Equal(t, "sim", client.Path().Device.Name)
	remote, memory := share(t, client, server, 8<<20)
	exchangeUntil(t, ctx, client, remote, memory, allCarry(client, 2))
	for near := uint64(0); near < 10; { // the first may find the memory registered with the far one only
		before := client.Path().Rails[1].Bytes
		require.NoError(t, remote.Get(ctx, local.Bytes(), 0))
		if client.Path().Rails[1].Bytes > before {
			near++
		} else {
			require.Zero(t, near)
		}
	}
	testbed.SameBytes(t, memory[:local.Len()], local.Bytes())
}

func onInterfaces(names string) ucp.Config {
	return ucp.Config{Transports: []uct.Transport{tcp.Transport{Addresses: []netip.Addr{netip.MustParseAddr("127.0.0.1")}}}, Devices: map[string]string{"tcp": names}}
}

func TestNamedInterfacesAreRails(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx := testbed.Context(t)
	client, server := pair(t, onInterfaces("lo, any"))
	remote, memory := share(t, client, server, 2<<20)
	exchangeUntil(t, ctx, client, remote, memory, allCarry(client, 2))
	requireNothingServed(t, server)
	require.NoError(t, remote.Get(ctx, make([]byte, 100), 0))
	require.EqualValues(t, 1, server.Counters().ServedGets.Count, "a short access keeps to the link")
}

func TestAPeerWithoutRailsServesTheTransfer(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := connect(t, &ucp.Dialer{Config: onInterfaces("lo,any")}, listen(t, onInterfaces("lo")))
	remote, memory := share(t, client, server, 2<<20)
	exchangeUntil(t, testbed.Context(t), client, remote, memory, func([]ucp.Rail) bool { return true })
	require.Contains(t, client.Path().String(), "does not name several interfaces")
}

func TestRailsDoNotGoAroundTLSUnasked(t *testing.T) {
	config := onInterfaces("lo,any")
	config.TLS = new(tls.Config)
	_, err := config.Listen(anyPort)
	require.ErrorIs(t, err, ucs.ErrInvalid)
}

func TestChurnWhileRailsAreCut(t *testing.T) {
	testenv.CheckLeaks(t)
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		a.config.CancelTimeout = time.Minute
		client, server := connectHosts(t, a, b)
		adapters := slices.Concat(a.adapters, b.adapters)
		churn.RunWithCuts(t, client, server, 3, testbed.Soak(time.Second), len(adapters), 60*time.Millisecond, func(i int, cut bool) {
			adapters[i].SetFaults(mlx5sim.Faults{Unreachable: cut, HoldWrites: true, Delay: 3})
		})
	}, make([]mlx5sim.Config, 4)...)
}

func TestEachConnectionHasAWorkerOnEveryRail(t *testing.T) {
	const connections = 3
	fabric, models := newModelFabric(t), make([]mlx5sim.Config, 2)
	a, b := newModelHost(t, fabric, models...), newModelHost(t, fabric, models...)
	a.config.Workers = connections + 1
	dialer, l := &ucp.Dialer{Config: a.config}, listen(t, b.config)
	for range connections {
		client, server := connect(t, dialer, l)
		remote, memory := share(t, client, server, 4<<20)
		exchangeUntil(t, testbed.Context(t), client, remote, memory, allCarry(client, 2))
	}
	for _, adapter := range a.adapters {
		require.Equal(t, connections, adapter.Objects().SharedQueues)
	}
}

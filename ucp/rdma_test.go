package ucp_test

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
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
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
	"github.com/gouct/gouct/uct/tcp"
)

// A modelHost is some model adapters, and the settings that use them all and then TCP.
type modelHost struct {
	adapters []*mlx5sim.Adapter
	config   ucp.Config
}

func newModelFabric(tb testing.TB) *mlx5sim.Fabric {
	fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{Seed: 1})
	tb.Cleanup(func() { require.NoError(tb, fabric.Violations()) })
	return fabric
}

func newModelHost(tb testing.TB, fabric *mlx5sim.Fabric, models ...mlx5sim.Config) *modelHost {
	h := new(modelHost)
	var opens []func() (devx.Driver, error)
	var names []string
	for i, model := range models {
		adapter, err := fabric.NewAdapter(model)
		require.NoError(tb, err)
		h.adapters = append(h.adapters, adapter)
		opens = append(opens, func() (devx.Driver, error) { return h.adapters[i].Open() })
		names = append(names, strings.TrimSuffix(mlx5.SimDevice+strconv.Itoa(i), "0"))
	}
	transport := mlx5.Transport{Hardware: mlx5.Hardware{Sim: opens[0], MoreSims: opens[1:]}, RC: rc.Config{SendQueue: 64}}
	h.config.Transports = []uct.Transport{transport, tcp.Transport{}}
	h.config.Devices = map[string]string{transport.Name(): strings.Join(names, ",")}
	return h
}

// changeHardware edits the hardware of the host's RDMA transport.
func (h *modelHost) changeHardware(change func(*mlx5.Hardware)) {
	switch t := h.config.Transports[0].(type) {
	case mlx5.Transport:
		change(&t.Hardware)
		h.config.Transports[0] = t
	case mlx5.DC:
		change(&t.Hardware)
		h.config.Transports[0] = t
	}
}

// useDC puts dc_mlx5 in the place of rc_mlx5.
func (h *modelHost) useDC() {
	t := h.config.Transports[0].(mlx5.Transport)
	dc := mlx5.DC{Hardware: t.Hardware, RC: t.RC}
	h.config.Transports[0], h.config.Devices[dc.Name()] = dc, h.config.Devices[t.Name()]
	delete(h.config.Devices, t.Name())
}

// onRCAndDC runs a test on two hosts with such adapters, by default one each, on both transports.
func onRCAndDC(t *testing.T, test func(t *testing.T, a, b *modelHost), models ...mlx5sim.Config) {
	if len(models) == 0 {
		models = []mlx5sim.Config{{}}
	}
	for _, name := range []string{"RC", "DC"} {
		t.Run(name, func(t *testing.T) {
			fabric := newModelFabric(t)
			a, b := newModelHost(t, fabric, models...), newModelHost(t, fabric, models...)
			if name == "DC" {
				a.useDC()
				b.useDC()
			}
			test(t, a, b)
		})
	}
}

// modelPair connects two hosts with such adapters.
func modelPair(tb testing.TB, models ...mlx5sim.Config) (client, server *ucp.Conn, a, b *modelHost) {
	fabric := newModelFabric(tb)
	a, b = newModelHost(tb, fabric, models...), newModelHost(tb, fabric, models...)
	client, server = connectHosts(tb, a, b)
	return client, server, a, b
}

func connectHosts(tb testing.TB, a, b *modelHost) (client, server *ucp.Conn) {
	client, server = connect(tb, &ucp.Dialer{Config: a.config}, listen(tb, b.config))
	require.Equal(tb, a.config.Transports[0].Name(), client.Path().Transport, client.Path())
	return client, server
}

func requireNothingServed(tb testing.TB, server *ucp.Conn) {
	c := server.Counters()
	require.Zero(tb, c.ServedGets.Count+c.ServedPuts.Count+c.ServedAtomics)
}

func requireMessages(tb testing.TB, client, server *ucp.Conn) {
	ctx, want, got := testbed.Context(tb), testbed.Bytes(1000, 7), make([]byte, 1000)
	for _, ends := range [][2]*ucp.Conn{{client, server}, {server, client}} {
		require.NoError(tb, ends[0].Send(ctx, 1, want))
		_, err := ends[1].Recv(ctx, 1, ucp.ExactTag, got)
		require.NoError(tb, err)
		testbed.SameBytes(tb, want, got)
	}
}

func TestRemoteAccessOnRDMANeedsNoCPU(t *testing.T) {
	for name, model := range map[string]mlx5sim.Config{
		"Plain": {}, "NoMaskedAtomics": {NoMaskedAtomics: true},
		"AdaptiveRouting": {AdaptiveRouting: true}, "Reordering": {AdaptiveRouting: true, NoForcedOrder: true, RelaxedKeysOnly: true},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			ctx := testbed.Context(t)
			client, server, _, b := modelPair(t, model)
			b.adapters[0].SetFaults(mlx5sim.Faults{HoldWrites: true})
			remote, memory := share(t, client, server, 3<<20)
			for i, size := range []int{1, 5000, 300_000, 3<<20 - 8} {
				data, got := testbed.Bytes(size, uint64(i)), make([]byte, size)
				require.NoError(t, remote.Put(ctx, data, 8))
				require.NoError(t, client.Flush(ctx))
				testbed.SameBytes(t, data, memory[8:][:size])
				require.NoError(t, remote.Get(ctx, got, 8))
				testbed.SameBytes(t, data, got)
			}
			copy(memory, []byte{0xff, 0, 0, 0, 0xff, 0, 0, 0})
			old, err := remote.Atomic(ctx, uct.Atomic{Op: uct.AtomicXor, Size: 4, Value: 0x10f}, 4)
			require.NoError(t, err)
			require.EqualValues(t, 0xff, old)
			old, err = remote.FetchAdd(ctx, 0, 1)
			require.NoError(t, err)
			require.EqualValues(t, 0x1f0_0000_00ff, old)
			_, err = remote.FetchAdd(ctx, 4, 1)
			require.ErrorIs(t, err, ucs.ErrInvalid)
			requireNothingServed(t, server)
		})
	}
}

// Whatever is copied travels in messages of 8 KiB or in as many reads and writes.
func TestNoCPUCopiesBulkOnRDMA(t *testing.T) {
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		const size, pieces = 4 << 20, 4 << 20 / (8 << 10)
		ctx := testbed.Context(t)
		client, server := connectHosts(t, a, b)
		remote, memory := share(t, client, server, size)
		requests := func() (n uint64) {
			for _, s := range []mlx5sim.Stats{a.adapters[0].Stats(), b.adapters[0].Stats()} {
				n += s.Sends + s.Reads + s.Writes
			}
			return n
		}
		for name, move := range map[string]func(from, to []byte) error{
			"Put": func(from, to []byte) error { defer func() { copy(to, memory) }(); return remote.Put(ctx, from, 0) },
			"Get": func(from, to []byte) error { copy(memory, from); return remote.Get(ctx, to, 0) },
			"GetAll": func(from, to []byte) error {
				copy(memory, from)
				var spans []ucp.Span
				for i, block := range slices.Backward(slices.Collect(slices.Chunk(to, 128<<10))) {
					spans = append(spans, ucp.Span{Buf: block, Offset: int64(i * len(block))})
				}
				return remote.GetAll(ctx, spans)
			},
			"Send": func(from, to []byte) error {
				sent := start(func() error { return client.Send(ctx, 1, from) })
				_, err := server.Recv(ctx, 1, ucp.ExactTag, to)
				return errors.Join(err, <-sent)
			},
			"Write": func(from, to []byte) error {
				read := start(func() error { _, err := io.ReadFull(server, to); return err })
				_, err := client.Write(from)
				return errors.Join(err, <-read)
			},
		} {
			// A Write copies if the reader is slow to answer, as it may be on a busy machine.
			fewest := uint64(pieces)
			for try := 0; try < 10 && fewest >= pieces/8; try++ {
				from, to, before := testbed.Bytes(size, uint64(len(name)+try)), make([]byte, size), requests()
				require.NoError(t, move(from, to), name)
				testbed.SameBytes(t, from, to)
				fewest = requests() - before
			}
			require.Less(t, fewest, uint64(pieces/8), name)
		}
	})
}

func TestAtomicsOnDCNeedNoCPU(t *testing.T) {
	fabric := newModelFabric(t)
	a, b := newModelHost(t, fabric, mlx5sim.Config{}), newModelHost(t, fabric, mlx5sim.Config{})
	a.useDC()
	b.useDC()
	client, server := connectHosts(t, a, b)
	remote, memory := share(t, client, server, 8)
	for i := range 3 {
		require.EqualValues(t, 5*i, must(remote.FetchAdd(testbed.Context(t), 0, 5)))
	}
	require.Equal(t, []byte{15, 0, 0, 0, 0, 0, 0, 0}, memory)
	requireNothingServed(t, server)
}

func TestSpansShareADoorbellAndACompletion(t *testing.T) {
	const count, size = 1024, 16 << 10
	ctx := testbed.Context(t)
	client, server, a, _ := modelPair(t, mlx5sim.Config{})
	remote, memory := share(t, client, server, count*size)
	local, err := ucp.Allocate(count*size, 0)
	require.NoError(t, err)
	defer func() { require.NoError(t, local.Close()) }()
	spans := make([]ucp.Span, count)
	for i := range spans {
		at := int64((count - 1 - i) * size)
		spans[i] = ucp.Span{Memory: local, MemoryOffset: at, Len: size, Offset: at}
	}
	for direction, from := range map[ucp.Direction][]byte{ucp.Get: memory, ucp.Put: local.Bytes()} {
		testbed.Fill(from, uint64(direction))
		transfer, err := client.NewTransfer(ucp.TransferConfig{Direction: direction, Remote: remote, Spans: spans})
		require.NoError(t, err)
		// Rounds are shorter on a rail that seems very slow, as on a busy machine.
		completions := uint64(count)
		for try := 0; try < 10 && completions > count/16; try++ {
			before := a.adapters[0].Stats().Completions
			require.NoError(t, errors.Join(transfer.Start(), transfer.Wait(ctx)))
			completions = a.adapters[0].Stats().Completions - before
		}
		require.LessOrEqual(t, completions, uint64(count/16))
		testbed.SameBytes(t, memory, local.Bytes())
	}
	require.Equal(t, 3, client.Counters().Lanes, "the link's queue pair, and two for bulk")
}

func TestLongWritesReachAnyReaderOnRDMA(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server, _, _ := modelPair(t, mlx5sim.Config{})
	data := testbed.Bytes(9<<20+5, 1)
	written := start(func() error {
		for piece := range slices.Chunk(data, 3<<20) {
			if _, err := client.Write(piece); err != nil {
				return err
			}
		}
		return client.CloseWrite()
	})
	// Reads of all sizes, which now and then give up at once or pause.
	var got []byte
	buf := make([]byte, 2<<20)
	for i := 0; ; i++ {
		require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Duration(1+i%7*i)*50*time.Microsecond)))
		n, err := server.Read(buf[:[]int{2 << 20, 300_000, 1 << 20, 1 << 20, 100_000}[i/3%5]])
		got = append(got, buf[:n]...)
		if errors.Is(err, io.EOF) {
			break
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			require.NoError(t, err)
		}
	}
	require.NoError(t, <-written)
	testbed.SameBytes(t, data, got)
}

func TestALongWriteThatTimesOutCountsWhatArrives(t *testing.T) {
	client, server, _, _ := modelPair(t, mlx5sim.Config{})
	var got []byte
	read := start(func() error {
		for buf := make([]byte, 1<<20); ; {
			n, err := server.Read(buf)
			got = append(got, buf[:n]...)
			if err != nil {
				return err
			}
		}
	})
	var want []byte
	for i := range 12 {
		data := testbed.Bytes(2<<20, uint64(i))
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(20*time.Microsecond<<i)))
		n, err := client.Write(data)
		require.True(t, err == nil || errors.Is(err, os.ErrDeadlineExceeded), err)
		want = append(want, data[:n]...)
		clear(data)
	}
	require.NoError(t, client.CloseWrite())
	require.Equal(t, io.EOF, <-read)
	testbed.SameBytes(t, want, got)
}

func TestALentMessageArrivesIfAndOnlyIfItsSendSucceeds(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx := testbed.Context(t)
	client, server, _, _ := modelPair(t, mlx5sim.Config{})
	const size, last = 1 << 20, 99
	var want, got []uint64
	sent := start(func() error {
		for tag := range uint64(24) {
			data := testbed.Bytes(size, tag)
			hurried, cancel := context.WithTimeout(ctx, 20*time.Microsecond<<(tag/2))
			if client.Send(hurried, tag, data) == nil {
				want = append(want, tag)
			}
			cancel()
			clear(data)
		}
		want = append(want, last)
		return client.Send(ctx, last, testbed.Bytes(size, last))
	})
	buf := make([]byte, size)
	for i := 0; !slices.Contains(got, last); i++ {
		hurried, cancel := context.WithTimeout(ctx, 50*time.Microsecond<<(i%13))
		message, err := server.Recv(hurried, 0, ucp.AnyTag, buf)
		cancel()
		require.NoError(t, ctx.Err())
		if err == nil {
			got = append(got, message.Tag)
			testbed.SameBytes(t, testbed.Bytes(size, message.Tag), buf)
		}
	}
	require.NoError(t, <-sent)
	require.Equal(t, want, got)
}

func TestMemoryThatCannotBeRegisteredIsServed(t *testing.T) {
	ctx := testbed.Context(t)
	client, server, _, b := modelPair(t, mlx5sim.Config{NoODP: true})
	refused := b.adapters[0].Fail(mlx5sim.Failure{Call: "CREATE_MKEY", Errno: syscall.ENOMEM})
	m, err := ucp.Register(testbed.Bytes(100_000, 1), ucp.RemoteAll)
	require.NoError(t, err)
	defer func() { require.NoError(t, m.Close()) }()
	descriptor, err := server.Share(ctx, m)
	require.NoError(t, err)
	require.True(t, refused())
	require.ErrorIs(t, server.Path().Fallback, syscall.ENOMEM)
	remote, err := client.Open(ctx, descriptor)
	require.NoError(t, err)
	got := make([]byte, m.Len())
	require.NoError(t, remote.Get(ctx, got, 0))
	testbed.SameBytes(t, m.Bytes(), got)
	if client.Path().Fallback != nil { // or a second has passed, and it has been registered after all
		require.Contains(t, client.Path().String(), "served by its owner's CPU")
		require.EqualValues(t, len(got), server.Counters().ServedGets.Bytes)
	}
}

func TestAnAccessThatTheDeviceRefusesCostsItsSpanAlone(t *testing.T) {
	testenv.CheckLeaks(t)
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		const size = 4096
		ctx := testbed.Context(t)
		client, server := connectHosts(t, a, b)
		kept, keptBytes := share(t, client, server, 2*size)
		testbed.Fill(keptBytes, 1)
		evicted, err := ucp.Allocate(size, ucp.RemoteAll)
		require.NoError(t, err)
		descriptor, err := evicted.Descriptor()
		require.NoError(t, err)
		gone, err := client.Open(ctx, descriptor)
		require.NoError(t, err)

		// The reads are posted before the memory closes, and run after.
		a.adapters[0].SetFaults(mlx5sim.Faults{Stall: true})
		got := make([]byte, 3*size)
		transfer, err := client.StartTransfer(ucp.TransferConfig{Remote: kept, Spans: []ucp.Span{
			{Buf: got[:size]}, {Buf: got[2*size:], Remote: gone}, {Buf: got[size : 2*size], Offset: size},
		}})
		require.NoError(t, err)
		time.Sleep(20 * time.Millisecond)
		require.NoError(t, evicted.Close())
		a.adapters[0].SetFaults(mlx5sim.Faults{})
		require.ErrorIs(t, transfer.Wait(ctx), ucs.ErrRemoteAccess)
		require.ErrorIs(t, transfer.Result(1), ucs.ErrRemoteAccess)
		require.NoError(t, errors.Join(transfer.Result(0), transfer.Result(2)))
		testbed.SameBytes(t, keptBytes, got[:2*size])
		require.NoError(t, kept.Get(ctx, got[:size], size))
		testbed.SameBytes(t, keptBytes[size:], got[:size])
		requireMessages(t, client, server)
	})
}

func TestACanceledTransferWritesNothingAfterItsEnd(t *testing.T) {
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		const size = 200_000
		ctx := testbed.Context(t)
		client, server := connectHosts(t, a, b)
		remote, memory := share(t, client, server, size)
		testbed.Fill(memory, 1)
		local, err := ucp.Register(make([]byte, size), 0)
		require.NoError(t, err)
		defer func() { require.NoError(t, local.Close()) }()
		require.NoError(t, remote.Get(ctx, local.Bytes(), 0))
		a.adapters[0].SetFaults(mlx5sim.Faults{HoldResponses: true})
		hurried, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, remote.Get(hurried, local.Bytes(), 0), context.DeadlineExceeded)
		clear(local.Bytes())
		a.adapters[0].SetFaults(mlx5sim.Faults{})
		got := make([]byte, size)
		require.NoError(t, remote.Get(ctx, got, 0))
		testbed.SameBytes(t, memory, got)
		testbed.SameBytes(t, make([]byte, size), local.Bytes())
	})
}

func TestNoDialWaitsForAResend(t *testing.T) {
	for _, atOnce := range []int{1, 16} {
		fabric := newModelFabric(t)
		a, b := newModelHost(t, fabric, mlx5sim.Config{RoCE: true}), newModelHost(t, fabric, mlx5sim.Config{RoCE: true})
		dialer, l := &ucp.Dialer{Config: a.config}, listen(t, b.config)
		var dials sync.WaitGroup
		for i := range atOnce {
			dials.Go(func() {
				for n := i; n < 100; n += atOnce {
					c, err := dialer.Dial(testbed.Context(t), l.Addr().String())
					if assert.NoError(t, err) {
						assert.Equal(t, "rc_mlx5", c.Path().Transport, c.Path())
						assert.NoError(t, c.Close())
					}
				}
			})
		}
		dials.Wait()
		require.Zero(t, a.adapters[0].Stats().Timeouts+b.adapters[0].Stats().Timeouts)
	}
}

func TestDialChoosesTheDeviceThatReachesThePeer(t *testing.T) {
	onNetwork := func(n uint8) mlx5sim.Config { return mlx5sim.Config{RoCE: true, Networks: [2]uint8{n}} }
	t.Run("ByItsAddress", func(t *testing.T) {
		fabric := newModelFabric(t)
		a, b := newModelHost(t, fabric, onNetwork(0), onNetwork(0), onNetwork(0)), newModelHost(t, fabric, onNetwork(0), onNetwork(0))
		require.NoError(t, a.adapters[2].SetAddresses(1, netip.MustParsePrefix("127.0.0.2/8")))
		require.NoError(t, b.adapters[1].SetAddresses(1, netip.MustParsePrefix("127.0.0.1/8")))
		client, server := connect(t, &ucp.Dialer{Config: a.config}, listen(t, b.config))
		require.Equal(t, []string{"sim2", "sim1"}, []string{client.Path().Device.Name, server.Path().Device.Name})
	})
	t.Run("ByTrying", func(t *testing.T) {
		fabric := newModelFabric(t)
		a, b := newModelHost(t, fabric, onNetwork(1), onNetwork(3)), newModelHost(t, fabric, onNetwork(2), onNetwork(4), onNetwork(3))
		client, server := connect(t, &ucp.Dialer{Config: a.config}, listen(t, b.config))
		require.Equal(t, []string{"sim1", "sim2"}, []string{client.Path().Device.Name, server.Path().Device.Name}, client.Path())
		requireMessages(t, client, server)
	})
}

func TestASlowAddressHoldsUpNoOtherConnection(t *testing.T) {
	fabric := newModelFabric(t)
	roce := mlx5sim.Config{RoCE: true}
	a, b, c := newModelHost(t, fabric, roce), newModelHost(t, fabric, roce), newModelHost(t, fabric, roce)
	a.config.Workers = 1
	dialer := &ucp.Dialer{Config: a.config}
	client, server := connect(t, dialer, listen(t, b.config))
	a.adapters[0].SetFaults(mlx5sim.Faults{ResolveDelay: 500 * time.Millisecond})
	l, began, echoes := listen(t, c.config), time.Now(), 0
	dialed := start(func() error {
		slow, err := dialer.Dial(testbed.Context(t), l.Addr().String())
		if err == nil {
			err = slow.Close()
		}
		return err
	})
	for ; len(dialed) == 0; time.Sleep(time.Millisecond) {
		requireMessages(t, client, server)
		if since := time.Since(began); since > 100*time.Millisecond && since < 500*time.Millisecond {
			echoes++
		}
	}
	require.NoError(t, <-dialed)
	require.Positive(t, echoes)
}

func TestRDMAComesBackAfterAnyChange(t *testing.T) {
	fabric := newModelFabric(t)
	roce := mlx5sim.Config{RoCE: true}
	a, b := newModelHost(t, fabric, roce), newModelHost(t, fabric, roce)
	dialer, l := &ucp.Dialer{Config: a.config}, listen(t, b.config)
	expect := func(transport string) { // and each connection stays open, and keeps its device so
		t.Helper()
		client, server := connect(t, dialer, l)
		require.Equal(t, transport, client.Path().Transport, client.Path())
		requireMessages(t, client, server)
	}
	first, second := netip.MustParsePrefix("10.9.0.1/8"), netip.MustParsePrefix("10.9.0.2/8")
	require.NoError(t, b.adapters[0].SetAddresses(1, first))
	expect("rc_mlx5")
	require.NoError(t, b.adapters[0].SetAddresses(1, second))
	expect("rc_mlx5")
	require.NoError(t, errors.Join(b.adapters[0].SetAddresses(1), b.adapters[0].SetAddresses(1, first, second)))
	expect("rc_mlx5")
	require.NoError(t, b.adapters[0].SetLink(1, false))
	expect("tcp")
	require.NoError(t, b.adapters[0].SetLink(1, true))
	expect("rc_mlx5")
	require.NoError(t, b.adapters[0].Unplug())
	expect("tcp")
	var err error
	b.adapters[0], err = fabric.NewAdapter(roce)
	require.NoError(t, err)
	expect("rc_mlx5")
}

// One op is one span of a get. The model only retires entries, so the time is that of
// software, the model's included. test/ucp/instructions counts ucp's share.
func BenchmarkTransferSpan(b *testing.B) {
	const count, size = 4480, 256
	h := newModelHost(b, newModelFabric(b), mlx5sim.Config{})
	deep := h.config.Transports[0].(mlx5.Transport)
	deep.RC.SendQueue = 512 // as where locked memory is plentiful
	h.config.Transports[0] = deep
	client, server := pair(b, h.config)
	remote, _ := share(b, client, server, count*size)
	local, slice := must(ucp.Allocate(count*size, 0)), make([]byte, count*size)
	defer func() { require.NoError(b, local.Close()) }()
	var inMemory, byOffset, inSlice []ucp.Span
	for at := 0; at < count*size; at += size {
		offset := int64(count*size - size - at)
		inMemory = append(inMemory, ucp.Span{Buf: local.Bytes()[at:][:size], Offset: offset})
		byOffset = append(byOffset, ucp.Span{Memory: local, MemoryOffset: int64(at), Len: size, Offset: offset})
		inSlice = append(inSlice, ucp.Span{Buf: slice[at:][:size], Offset: offset})
	}
	ctx, prepared := b.Context(), must(client.NewTransfer(ucp.TransferConfig{Remote: remote, Spans: inMemory}))
	firstRun := func(spans []ucp.Span) func() error {
		return func() error {
			return must(client.StartTransfer(ucp.TransferConfig{Remote: remote, Spans: spans})).Wait(ctx)
		}
	}
	for name, get := range map[string]func() error{
		"Restarted":        func() error { return errors.Join(prepared.Start(), prepared.Wait(ctx)) },
		"FirstRun":         firstRun(inMemory),
		"FirstRunByOffset": firstRun(byOffset),
		"GetAll":           func() error { return remote.GetAll(ctx, inMemory) },
		"GetAllToGoSlices": func() error { return remote.GetAll(ctx, inSlice) },
	} {
		b.Run(name, func(b *testing.B) {
			require.NoError(b, get())
			h.adapters[0].SetFaults(mlx5sim.Faults{RetireOnly: true})
			defer h.adapters[0].SetFaults(mlx5sim.Faults{})
			b.ReportAllocs()
			b.ResetTimer()
			for range b.N / count {
				if err := get(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func TestAClosedConnectionsPeerWritesNothingByRDMA(t *testing.T) {
	onRCAndDC(t, func(t *testing.T, a, b *modelHost) {
		ctx := testbed.Context(t)
		client, server := connectHosts(t, a, b)
		remote, memory := share(t, client, server, 100)
		// Its adapter stands still with the put posted, and takes no goodbye either.
		a.adapters[0].SetFaults(mlx5sim.Faults{Stall: true, RNR: true})
		put := start(func() error { return remote.Put(ctx, testbed.Bytes(100, 1), 0) })
		time.Sleep(20 * time.Millisecond)
		require.NoError(t, server.Close())
		a.adapters[0].SetFaults(mlx5sim.Faults{RNR: true})
		time.Sleep(20 * time.Millisecond)
		a.adapters[0].SetFaults(mlx5sim.Faults{})
		require.Error(t, <-put)
		testbed.SameBytes(t, make([]byte, 100), memory)
	})
}

func TestABusyPeerEarnsAnEagerRingUnlessTheyAreOff(t *testing.T) {
	const enough = 4000
	for _, off := range []bool{false, true} {
		h := newModelHost(t, newModelFabric(t), mlx5sim.Config{})
		h.config.NoEagerRings = off
		ctx := testbed.Context(t)
		client, server := pair(t, h.config)
		got := make([]byte, 200)
		for i := uint64(0); off && i < enough || !off && server.Counters().ByRing == 0; i++ {
			require.NoError(t, client.Send(ctx, i, testbed.Bytes(len(got), i)))
			_, err := server.Recv(ctx, i, ucp.ExactTag, got)
			require.NoError(t, err)
			testbed.SameBytes(t, testbed.Bytes(len(got), i), got)
		}
		require.Equal(t, off, server.Counters().ByRing == 0)
	}
}

func TestAPreparedTransferNoticesWhatHasClosedSince(t *testing.T) {
	ctx := testbed.Context(t)
	client, server, _, _ := modelPair(t, mlx5sim.Config{})
	remote, memory := share(t, client, server, 200)
	other, _ := share(t, client, server, 100)
	local, err := ucp.Allocate(100, 0)
	require.NoError(t, err)
	got := make([]byte, 200)
	transfer, err := client.NewTransfer(ucp.TransferConfig{Remote: remote, Spans: []ucp.Span{
		{Memory: local, Len: 100}, {Buf: got[:100], Offset: 100}, {Buf: got[100:], Remote: other},
	}})
	require.NoError(t, err)
	run := func(seed uint64) error {
		testbed.Fill(memory, seed)
		err := errors.Join(transfer.Start(), transfer.Wait(ctx))
		testbed.SameBytes(t, memory[100:], got[:100])
		return err
	}
	for seed := range uint64(3) {
		require.NoError(t, run(seed))
		testbed.SameBytes(t, memory[:100], local.Bytes())
	}
	require.EqualValues(t, 9, client.Counters().Got.Count)
	require.NoError(t, other.Close())
	require.ErrorIs(t, run(3), ucs.ErrClosed)
	require.NoError(t, transfer.Result(0))
	require.NoError(t, local.Close())
	require.ErrorIs(t, run(4), ucs.ErrClosed)
	require.ErrorIs(t, transfer.Result(0), ucs.ErrClosed)
}

package ucp_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

func requireEcho(t *testing.T, client *ucp.Conn) {
	ctx, want := testbed.Context(t), testbed.Bytes(100, 1)
	require.NoError(t, client.Send(ctx, 1, want))
	_, got, err := client.RecvNew(ctx, 1, ucp.ExactTag, 100)
	require.NoError(t, err)
	testbed.SameBytes(t, want, got)
}

func TestDialFallsBackAndSaysWhy(t *testing.T) {
	withTCP := func(bed testbed.Bed) ucp.Config {
		config := on(bed, ucp.Config{ConnectTimeout: 5 * time.Second})
		config.Transports = append(config.Transports, tcp.Transport{})
		return config
	}
	for name, test := range map[string]struct {
		reason string
		spoil  func(bed testbed.Bed, dialer, listener *ucp.Config)
	}{
		"the listener lacks it": {"not configured", func(_ testbed.Bed, _, listener *ucp.Config) {
			*listener = ucp.Config{Transports: []uct.Transport{tcp.Transport{}}}
		}},
		"the dialer has no such device": {"nonesuch", func(_ testbed.Bed, dialer, _ *ucp.Config) {
			dialer.Devices["rc_mlx5"] = "nonesuch"
		}},
		"one queue pair will not connect": {"INIT2RTR", func(bed testbed.Bed, _, _ *ucp.Config) {
			bed.Adapter.Fail(mlx5sim.Failure{Call: "INIT2RTR_QP", Errno: syscall.EINVAL})
		}},
		"nothing gets through": {"", func(bed testbed.Bed, _, _ *ucp.Config) {
			bed.Adapter.SetFaults(mlx5sim.Faults{Stall: true})
		}},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			bed := testbed.Model(t, mlx5sim.Config{})
			dialer, listener := withTCP(bed), withTCP(bed)
			test.spoil(bed, &dialer, &listener)
			client, server := connect(t, &ucp.Dialer{Config: dialer}, listen(t, listener))
			for _, path := range []ucp.Path{client.Path(), server.Path()} {
				require.Equal(t, "tcp", path.Transport)
				require.Len(t, path.Rejected, 1)
				require.Contains(t, path.String(), "not rc_mlx5: ")
				require.Contains(t, path.String(), test.reason)
			}
			go echo(server)
			requireEcho(t, client)
		})
	}
}

func TestDialListsWhatItTriedWhenNothingWorks(t *testing.T) {
	testenv.CheckLeaks(t)
	l := listen(t, on(testbed.Named(t, "tcp"), ucp.Config{}))
	d := ucp.Dialer{Config: on(testbed.Named(t, "rc_mlx5"), ucp.Config{})}
	_, err := d.Dial(t.Context(), l.Addr().String())
	require.ErrorIs(t, err, ucs.ErrUnreachable)
	require.ErrorContains(t, err, "not rc_mlx5: at the peer")
}

func TestStrangersDoNotHoldUpAccept(t *testing.T) {
	testenv.CheckLeaks(t)
	var log bytes.Buffer
	l := listen(t, ucp.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	const greeting = "gouct ucp 3\n"
	zeros := strings.Repeat("\x00", 11) // an empty note
	for junk, refused := range map[string]bool{
		"":                                false,
		"gouct u":                         false,
		"GET / HTTP/1.1\r\n":              true,
		greeting:                          false,
		greeting + "\xff" + zeros[1:]:     true, // no such kind of note
		greeting + zeros[2:] + "\xff\xff": true, // too long a note
		greeting + zeros:                  true, // no Hello
	} {
		stranger, err := net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		defer func() { require.NoError(t, stranger.Close()) }()
		_, err = io.WriteString(stranger, junk)
		require.NoError(t, err)
		if refused {
			_, _ = io.ReadAll(stranger) // returns once it is shut out, by a close or a reset
		}
	}
	client, server := connect(t, new(ucp.Dialer), l)
	go echo(server)
	requireEcho(t, client)
	require.NoError(t, l.Close())
	require.Contains(t, log.String(), "does not speak ucp")
	require.Contains(t, log.String(), "ucp: connected")
	requireEcho(t, client) // it outlives its listener
	_, err := l.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
}

// A dawdler holds every other handshake up, just after that has let its dialer go.
type dawdler struct {
	slog.Handler
	records atomic.Int64
}

func (*dawdler) Enabled(_ context.Context, level slog.Level) bool { return level == slog.LevelInfo }

func (d *dawdler) Handle(context.Context, slog.Record) error {
	time.Sleep(time.Duration(d.records.Add(1)%2) * 10 * time.Millisecond)
	return nil
}

func TestAcceptKeepsTheOrderOfDials(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		const count = 8
		ctx, l := testbed.Context(t), listen(t, on(bed, ucp.Config{Logger: slog.New(&dawdler{Handler: slog.DiscardHandler})}))
		d, clients := &ucp.Dialer{Config: on(bed, ucp.Config{})}, []*ucp.Conn{}
		for range count {
			c, err := d.Dial(ctx, l.Addr().String())
			require.NoError(t, err)
			clients = append(clients, c)
		}
		for _, client := range clients {
			server, err := l.AcceptConn(ctx)
			require.NoError(t, err)
			assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
			defer func() { assert.NoError(t, errors.Join(client.Close(), server.Close())) }()
		}
	})
}

func TestDialGivesUpOnASilentServer(t *testing.T) {
	testenv.CheckLeaks(t)
	silent, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	defer cancel()
	_, err = ucp.Dial(ctx, silent.Addr().String())
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.NoError(t, silent.Close())
}

// A crowdedListener has no descriptor for a second connection until it is told.
type crowdedListener struct {
	net.Listener
	accepted, room atomic.Bool
}

func (l *crowdedListener) Accept() (net.Conn, error) {
	if l.accepted.Swap(true) && !l.room.Load() {
		return nil, syscall.EMFILE
	}
	return l.Listener.Accept()
}

func TestADialThatWasTooBusyToSpeakTriesAgain(t *testing.T) {
	t.Parallel()
	socket, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	crowded := &crowdedListener{Listener: socket}
	listener, err := ucp.Config{}.NewListener(crowded)
	require.NoError(t, err)
	defer func() { require.NoError(t, listener.Close()) }()
	dialer := &ucp.Dialer{DialSocket: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil && !crowded.room.Load() {
			_, _ = conn.Read(make([]byte, 1)) // until the listener gives up on it
			crowded.room.Store(true)
		}
		return conn, err
	}}
	client, server := connect(t, dialer, listener)
	requireMessages(t, client, server)
	require.Empty(t, dialer.Totals().Failures)
}

func TestBadSettingsAreNamed(t *testing.T) {
	testenv.CheckLeaks(t)
	for want, config := range map[string]ucp.Config{
		"Window is 100":       {Window: 100},
		"negative":            {CloseTimeout: -1},
		`names "rc_mlx"`:      {Devices: map[string]string{"rc_mlx": "mlx5_0"}},
		"Workers is -1":       {Workers: -1},
		"Transports is empty": {Transports: []uct.Transport{}},
		"listed twice":        {Transports: []uct.Transport{tcp.Transport{}, tcp.Transport{}}},
	} {
		_, err := config.Listen(anyPort)
		require.ErrorIs(t, err, ucs.ErrInvalid)
		require.ErrorContains(t, err, want)
	}
}

func stackInUse() int {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.StackInuse)
}

func TestAThousandQuietConnectionsAreCheap(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		config, count := on(bed, ucp.Config{Workers: 2}), 1000
		if raceorder.Enabled {
			count = 100
		}
		d, l := &ucp.Dialer{Config: config}, listen(t, config)
		for range config.Workers { // whose queues all connections share
			connect(t, d, l)
		}
		before := testenv.HeapInUse() + stackInUse()
		var conns []*ucp.Conn
		for range count {
			client, err := d.Dial(t.Context(), l.Addr().String())
			require.NoError(t, err)
			server, err := l.AcceptConn(t.Context())
			require.NoError(t, err)
			conns = append(conns, client, server)
			require.NoError(t, client.Send(t.Context(), 1, []byte("hello")))
			_, got, err := server.RecvNew(t.Context(), 1, ucp.ExactTag, 10)
			require.NoError(t, err)
			require.Equal(t, "hello", string(got))
		}
		time.Sleep(100 * time.Millisecond) // until each has a goroutine that listens to it
		each := (testenv.HeapInUse() + stackInUse() - before) / len(conns)
		t.Log("bytes of heap and stack for each end:", each)
		if bed.Adapter == nil { // the model's own records are on the heap too
			require.Less(t, each, 14<<10)
		} else {
			require.Less(t, each, 22<<10)
		}
		var closing sync.WaitGroup
		for _, c := range conns {
			closing.Go(func() { assert.NoError(t, c.Close()) })
		}
		closing.Wait()
	}, "shm", "tcp", "rc_mlx5")
}

//go:build guest

package ucp_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

func TestUCPThroughTheKernel(t *testing.T) {
	roce := guest.Model{Config: mlx5sim.Config{RoCE: true}}
	guest.Machine{}.WithModels(roce).Run(t, func(t *testing.T) {
		t.Run("DialPicksMLX5", func(t *testing.T) { testDial(t, "", "rc_mlx5") })
		t.Run("AThousandConnectionsFitTheUsualLimit", testThousand)
		t.Run("AClosedMemoryStaysClosed", testClosedKey)
		t.Run("DialPicksVerbs", func(t *testing.T) { testDial(t, "ip link set sim0 down\n"+guest.SoftRoCE, "rc_verbs") })
		t.Run("DialFallsBackWhenThePortIsDown", testPortDown)
	})
}

const (
	usualMemlock = 8 << 20
	shareTag     = 1
	memorySize   = 1 << 18
)

// startServer starts an echo server with the default settings. It runs as another
// user, so it shares no memory with the test.
func startServer(t *testing.T) (_ *guest.Process, address string) {
	server, link := guest.Spawn(t, func(t *testing.T, link *guest.Link) {
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: usualMemlock, Max: usualMemlock}))
		require.NoError(t, syscall.Setuid(65534))
		l, err := ucp.Listen("127.0.0.1:0")
		require.NoError(t, err)
		memory, err := l.Allocate(memorySize, ucp.RemoteAll)
		require.NoError(t, err)
		link.Send([]byte(l.Addr().String()))
		for {
			c, err := l.AcceptConn(t.Context())
			require.NoError(t, err)
			go echo(t.Context(), c, memory)
		}
	})
	return server, string(link.Receive())
}

func echo(ctx context.Context, c *ucp.Conn, memory *ucp.Memory) {
	defer func() { _ = c.Close() }()
	for {
		tag, data, err := c.RecvNew(ctx, 0, ucp.AnyTag, 1<<20)
		if err == nil && tag == shareTag {
			data, err = c.Share(ctx, memory)
		}
		if err != nil || c.Send(ctx, tag, data) != nil {
			return
		}
	}
}

func dial(t *testing.T, address, transport string) *ucp.Conn {
	c, err := ucp.Dial(t.Context(), address)
	require.NoError(t, err)
	require.Equal(t, transport, c.Path().Transport, c.Path())
	return c
}

func call(t *testing.T, c *ucp.Conn, tag uint64, request []byte) []byte {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.NoError(t, c.Send(ctx, tag, request))
	_, answer, err := c.RecvNew(ctx, tag, ucp.ExactTag, 1<<20)
	require.NoError(t, err)
	return answer
}

func random(b []byte) []byte {
	_, _ = rand.Read(b) // never fails
	return b
}

func requireEcho(t *testing.T, c *ucp.Conn, data []byte) {
	require.True(t, string(random(data)) == string(call(t, c, 2, data)), "%d bytes came back changed", len(data))
}

func exercise(t *testing.T, c *ucp.Conn) {
	ctx := t.Context()
	local, err := c.Allocate(memorySize, ucp.RemoteRead)
	require.NoError(t, err)
	remote, err := c.Open(ctx, call(t, c, shareTag, nil))
	require.NoError(t, err)
	for _, size := range []int{8, 5000, 40_000, memorySize} {
		for _, data := range [][]byte{make([]byte, size), local.Bytes()[:size]} {
			requireEcho(t, c, data)
			_, err := remote.WriteAt(data, 0)
			want := string(data)
			require.NoError(t, errors.Join(err, remote.Get(ctx, random(data), 0)))
			require.True(t, want == string(data))
		}
	}
	_, err = remote.WriteAt([]byte{0xff, 0, 0, 0, 0xff, 0, 0, 0}, 0)
	require.NoError(t, err)
	old, err := remote.Atomic(ctx, uct.Atomic{Op: uct.AtomicXor, Size: 4, Value: 0x10f}, 4) // which verbs lacks
	require.NoError(t, err)
	require.EqualValues(t, 0xff, old)
	old, err = remote.FetchAdd(ctx, 0, 1)
	require.NoError(t, err)
	require.EqualValues(t, 0x1f0_0000_00ff, old)
	require.NoError(t, errors.Join(c.Close(), local.Close()))
}

func testDial(t *testing.T, setup, transport string) {
	_, address := startServer(t)
	guest.Shell(t, setup)
	c := dial(t, address, transport)
	t.Log(c.Path())
	require.Equal(t, "shm", c.Path().Rejected[0].Transport)
	exercise(t, c)
}

// A connection takes an emulated machine some 50 ms, so this makes a tenth of them,
// and checks what ten times their locked memory would come to.
func testThousand(t *testing.T) {
	server, address := startServer(t)
	pinned := func() (kiB int) {
		_, err := fmt.Sscanf(guest.Shell(t, fmt.Sprintf("grep VmPin /proc/%d/status", server.Process.Pid)), "VmPin: %d", &kiB)
		require.NoError(t, err)
		return kiB
	}
	conns := []*ucp.Conn{dial(t, address, "rc_mlx5")}
	first := pinned()
	for range 100 {
		conns = append(conns, dial(t, address, "rc_mlx5"))
	}
	more := pinned() - first
	t.Logf("locked: %d KiB for the first connection, %d KiB for 100 more", first, more)
	require.Positive(t, more)
	require.Less(t, first+10*more, usualMemlock>>10)
	for _, c := range conns {
		requireEcho(t, c, make([]byte, 8))
		require.NoError(t, c.Close())
	}
}

func testPortDown(t *testing.T) {
	_, address := startServer(t)
	guest.Shell(t, "ip link set v0 down; ip link set v1 down")
	c := dial(t, address, "tcp")
	t.Log(c.Path())
	require.Regexp(t, `not rc_verbs: .*down`, c.Path().String())
	exercise(t, c)
}

// testClosedKey runs under Linux's mlx5 driver, which gives the next memory the same key.
func testClosedKey(t *testing.T) {
	config := ucp.Config{Transports: []uct.Transport{mlx5.Transport{}}}
	dialer, l := &ucp.Dialer{Config: config}, listen(t, config)
	a, _ := connect(t, dialer, l, "rc_mlx5")
	b, server := connect(t, dialer, l, "rc_mlx5")
	for seed := range byte(10) {
		old, closed := share(t, a, 4096)
		require.NoError(t, closed.Close())
		fresh, memory := share(t, b, 4096)
		exchange(t, fresh, seed)
		require.ErrorIs(t, old.Get(t.Context(), make([]byte, 8), 0), ucs.ErrRemoteAccess)
		_, err := old.WriteAt(make([]byte, 8), 0)
		require.ErrorIs(t, err, ucs.ErrRemoteAccess)
		require.Equal(t, pattern(4096, seed), memory.Bytes())
	}
	require.Zero(t, server.Counters().ServedGets.Count)
}

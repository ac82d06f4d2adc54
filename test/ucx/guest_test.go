//go:build guest

package ucx_test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
)

// machine has UCX, the peer, and NIXL if the host has it.
func machine(t *testing.T, setup string) guest.Machine {
	m := guest.Machine{Setup: setup, Shares: map[string]string{}, Timeout: 8 * time.Minute}
	m.Setup += fmt.Sprintf("\nexport GOUCT_UCX=%q UCX_MEM_EVENTS=n\n", newest(t))
	if python := os.Getenv("GOUCT_NIXL"); python != "" {
		prefix := filepath.Dir(filepath.Dir(python))
		m.Shares[prefix] = prefix
		m.Setup += fmt.Sprintf("export GOUCT_NIXL=%q\n", python)
	}
	m.Host = func(t *testing.T, dir string) {
		require.NoError(t, exec.Command("cp", newest(t).build(t, "testdata/peer.c"), filepath.Join(dir, "peer")).Run())
	}
	return m.WithUCX(t)
}

func sent(t *testing.T, netdev string) int {
	text, err := os.ReadFile("/sys/class/net/" + netdev + "/statistics/tx_bytes")
	require.NoError(t, err)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	return n
}

const bulk = 2<<20 + 5

// requireOffTCP fails if as much as a tenth of one bulk transfer goes by TCP during f.
func requireOffTCP(t *testing.T, f func()) {
	t.Helper()
	before := sent(t, "lo")
	f()
	require.Less(t, sent(t, "lo")-before, bulk/10)
}

// An rcSetup says which cards each side has, and how UCX drives its own.
type rcSetup struct {
	ours, theirs, transport string
	rails                   int // at least, between worker addresses
}

func (r rcSetup) env() []string {
	return []string{"UCX_TLS=tcp," + r.transport, "UCX_NET_DEVICES=lo," + r.theirs}
}

func (r rcSetup) config() ucx.Config {
	return ucx.Config{Cards: strings.Split(r.ours, ","), ConnectTimeout: time.Minute}
}

// run checks that bulk moves by RDMA, whoever moves it, over some ways to connect.
func (r rcSetup) run(t *testing.T, names ...string) {
	t.Run(r.ours+" to "+r.transport, func(t *testing.T) {
		process := newest(t).startPeer(t, r.env()...)
		port := process.do("listen", "127.0.0.1", 0)
		for _, name := range names {
			s := newPair(t, process, r.config())
			s.port = port
			ways[name](s)
			t.Logf("%s: %s", name, s.conn.Path())
			if strings.Contains(name, "connect") {
				require.GreaterOrEqual(t, strings.Count(s.conn.Path(), r.transport), r.rails)
			}
			s.exchangeAll(0, 8, 20_000)

			memory, remote := s.share(bulk + oddOffset)
			before := s.conn.Counters()
			requireOffTCP(t, func() {
				s.exchangeMemory(memory, remote, bulk)
				s.begin("tag-recv", 1, bulk, 1, bulk)
				require.NoError(t, s.conn.Send(s.ctx, 1, pattern(bulk, 1)))
				s.end()
				s.begin("tag-send", 1, bulk, 2, 0)
				_, err := s.worker.Recv(s.ctx, 1, ucx.ExactTag, memory.Bytes())
				require.NoError(t, err)
				requireSame(t, pattern(bulk, 2), memory.Bytes()[:bulk])
				s.end()
			})
			after := s.conn.Counters()
			require.EqualValues(t, 2*bulk, after.RDMAWritten-before.RDMAWritten)
			require.GreaterOrEqual(t, after.RDMARead-before.RDMARead, uint64(bulk))
			if name == names[0] {
				s.exchangeDeviceMemory(t, remote, !strings.HasPrefix(r.ours, "rxe")) // Soft-RoCE takes no dma-bufs
			}
			s.do("close")
			require.NoError(t, s.worker.Close())
		}
	})
}

// refusals checks that a card keeps a peer to what was registered.
func (r rcSetup) refusals(t *testing.T) {
	t.Run("refusals on "+r.ours, func(t *testing.T) {
		for name, way := range map[string]func(a, b *pair){"address": joinByAddress, "listener": joinByListener} {
			a, b := newPair(t, &peer{tb: t}, r.config()), newPair(t, &peer{tb: t}, r.config())
			way(a, b)
			memory, err := b.worker.Register(pattern(bulk, 1), ucx.RemoteRead)
			require.NoError(t, err)
			remote, err := a.conn.Open(memory.Address(), bulk, memory.Key())
			require.NoError(t, err)
			got := make([]byte, bulk)
			requireOffTCP(t, func() {
				require.NoError(t, remote.Get(a.ctx, got, 0), name)
				requireSame(t, memory.Bytes(), got)
				sendErr := make(chan error, 1)
				go func() { sendErr <- a.conn.Send(a.ctx, 1, got) }()
				_, message, err := b.worker.RecvNew(b.ctx, 1, ucx.ExactTag, bulk)
				require.NoError(t, err)
				requireSame(t, got, message)
				require.NoError(t, <-sendErr)
			})
			require.ErrorIs(t, remote.Put(a.ctx, pattern(bulk, 2), 0), ucs.ErrRemoteAccess)
			<-b.conn.Done()
			require.ErrorIs(t, b.conn.Err(), ucs.ErrPeerFailed)
			require.NotErrorIs(t, b.conn.Err(), io.EOF)
			requireSame(t, pattern(bulk, 1), memory.Bytes())
		}
	})
}

func joinByAddress(a, b *pair) {
	var err error
	a.conn, err = a.worker.Connect(a.ctx, unhex(a.tb, b.address()))
	require.NoError(a.tb, err)
	b.conn, err = b.worker.Connect(b.ctx, unhex(a.tb, a.address()))
	require.NoError(a.tb, err)
}

func joinByListener(a, b *pair) {
	listener, err := b.worker.Listen("127.0.0.1:0")
	require.NoError(a.tb, err)
	a.conn, err = a.worker.Dial(a.ctx, listener.Addr().String())
	require.NoError(a.tb, err)
	b.conn, err = listener.AcceptConn(b.ctx)
	require.NoError(a.tb, err)
}

var everyWay = []string{"we connect first", "it connects first", "both connect at once", "we dial", "it dials"}

func TestRCLanesOnSoftRoCE(t *testing.T) {
	machine(t, guest.SoftRoCE).Run(t, func(t *testing.T) {
		setup := rcSetup{"rxe0", "rxe1:1", "rc_verbs", 1} // their MTUs differ
		setup.run(t, everyWay...)
		require.Greater(t, sent(t, "v0"), 3*bulk*len(everyWay))
		require.Greater(t, sent(t, "v1"), 3*bulk*len(everyWay))
		setup.refusals(t)

		t.Run("without tcp", func(t *testing.T) {
			s := newPair(t, newest(t).startPeer(t, "UCX_TLS=rc", "UCX_NET_DEVICES=rxe1:1"), setup.config())
			require.ErrorContains(t, s.connect(), "add tcp to its UCX_TLS")
		})
	})
}

func TestRCLanesOnTheModel(t *testing.T) {
	busy := func(t *testing.T, stats mlx5sim.Stats) {
		t.Logf("%d writes, %d reads, %d sends", stats.Writes, stats.Reads, stats.Sends)
		require.NotZero(t, stats.Writes)
		require.NotZero(t, stats.Reads)
	}
	models := []guest.Model{{Check: busy}, {Check: busy}, {Check: busy, Config: mlx5sim.Config{RoCE: true}}}
	machine(t, "").WithModels(models...).Run(t, func(t *testing.T) {
		one := rcSetup{"mlx5_0", "mlx5_1:1", "rc_mlx5", 1}
		two := rcSetup{"mlx5_1,mlx5_0", "mlx5_0:1,mlx5_1:1", "rc_mlx5", 2}
		one.run(t, "it connects first", "we dial")
		two.run(t, everyWay...)
		rcSetup{"mlx5_2", "mlx5_2:1", "rc_verbs", 1}.run(t, "we connect first")
		two.refusals(t)
		one.deviceMemoryKeys(t)
		one.deviceMemoryOfAgents(t)

		t.Run("NIXL", func(t *testing.T) {
			for _, setup := range []rcSetup{one, two} {
				const size = 2 << 20
				s := newAgents(t, size, setup.config().Cards, setup.env()...)
				s.pythonAddsUs()
				python := s.addPython()
				requireOffTCP(t, func() {
					for _, block := range []int{16 << 10, size} {
						s.pythonTransfers(block)
						s.weTransfer(python, block)
					}
				})
				conn, err := python.Conn(patience(t))
				require.NoError(t, err)
				t.Log(conn.Path(), conn.Counters())
				require.Equal(t, ucx.Counters{RDMARead: 2 * size, RDMAWritten: 4 * size}, conn.Counters())
			}
		})
	})
}

package tls

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/launchtest"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/tcp"
)

// capture returns a function that gives all packets of this network namespace since its last call.
func capture(t *testing.T) func() []byte {
	everything := int(binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL)))
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, everything)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Close(fd)) })
	require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 256<<20))
	require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1))
	return func() (all []byte) {
		packet := make([]byte, 1<<17)
		for n, err := unix.Read(fd, packet); err == nil; n, err = unix.Read(fd, packet) {
			all = append(all, packet[:n]...)
		}
		stats, err := unix.GetsockoptTpacketStats(fd, unix.SOL_PACKET, unix.PACKET_STATISTICS)
		require.NoError(t, err)
		require.Zero(t, stats.Drops)
		return all
	}
}

// leaked returns the kinds of which a piece shows in packets.
func leaked(packets []byte, secrets map[string][]byte) (kinds []string) {
	const piece, pieces = 8, 64
	for kind, secret := range secrets {
		for at := 0; at+piece <= len(secret); at += max(len(secret)/pieces, 1) {
			// Pieces with zeros are lengths and flags, which any header may hold.
			if p := secret[at:][:piece]; bytes.Count(p, []byte{0}) < 2 && bytes.Contains(packets, p) {
				kinds = append(kinds, kind)
				break
			}
		}
	}
	return kinds
}

func TestACaptureHoldsNoPayloadAndNoKey(t *testing.T) {
	t.Parallel()
	testenv.Alone(t, true, func(t *testing.T) {
		packets := capture(t)
		run := func(dialer, listener ucp.Config, size int) []string {
			dialer.Transports, listener.Transports = tcpOnly, tcpOnly
			active := withHandlers(&listener)
			client, server := connect(t, &ucp.Dialer{Config: dialer}, listen(t, listener))
			secrets := exercise(t, client, server, active, size)
			return leaked(packets(), secrets)
		}
		require.Len(t, run(ucp.Config{}, ucp.Config{}, 100), 7, "without TLS the capture shows everything")

		plain, oneDevice := ucp.Config{TLS: named("a")}, ucp.Config{TLS: named("a"), Devices: map[string]string{"tcp": "lo"}}
		require.Empty(t, run(plain, plain, 100))
		require.Empty(t, run(oneDevice, oneDevice, 1<<20))

		// Rails in clear text need the consent of both.
		rails := ucp.Config{TLS: named("a"), Transports: tcpOnly, Devices: map[string]string{"tcp": "lo,lo2"}}
		_, err := rails.Listen(anyPort)
		require.ErrorContains(t, err, "cannot be encrypted")
		rails.Unencrypted = []string{"tcp"}
		require.Empty(t, run(rails, oneDevice, 1<<20))
		require.Empty(t, run(oneDevice, rails, 1<<20))

		members := newMeshes(t, plain.TLS, plain.TLS)
		secret, _, _ := strings.Cut(members[1].Address(), "@")
		message := random(100)
		require.NoError(t, members[0].Conn(1).Send(patient(t), 1, message))
		_, got, err := members[1].Conn(0).RecvNew(patient(t), 1, ucp.ExactTag, 100)
		require.NoError(t, err)
		require.Equal(t, message, got)
		require.Empty(t, leaked(packets(), map[string][]byte{"the mesh's secret": []byte(secret), "message": message}))
	})
}

func newMeshes(t *testing.T, keys ...*tls.Config) (members []*ucp.Mesh) {
	for rank, key := range keys {
		m, err := ucp.NewMesh(anyPort, ucp.MeshConfig{
			Config: ucp.Config{Transports: tcpOnly, TLS: key}, Rank: rank, Size: len(keys),
			Lookup: func(_ context.Context, rank int) (string, error) { return members[rank].Address(), nil },
		})
		require.NoError(t, err)
		t.Cleanup(func() { _ = m.Close() })
		members = append(members, m)
	}
	return members
}

func TestABadCertificateReachesNothing(t *testing.T) {
	t.Parallel()
	good, otherName := named("good"), named("good")
	otherName.ServerName = "elsewhere.example"
	for name, c := range map[string]struct {
		dialer, listener *tls.Config
		says             string
	}{
		"the dialer has none":     {presenting(nil), good, "certificate required"},
		"the dialer's is foreign": {presenting(issue("x", future, foreign)), good, "unknown certificate authority"},
		"the dialer's is expired": {presenting(issue("x", past, ours)), good, "expired certificate"},
		"the dialer has no TLS":   {nil, good, "the peer requires TLS"},

		"the listener has none":     {good, presenting(nil), "tls:"},
		"the listener's is foreign": {good, presenting(issue("x", future, foreign)), "unknown authority"},
		"the listener's is expired": {good, presenting(issue("x", past, ours)), "has expired"},
		"the listener is another":   {otherName, good, "elsewhere.example"},
		"the listener has no TLS":   {good, nil, "the peer does not use TLS"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var handled atomic.Int32
			l := listen(t, ucp.Config{TLS: c.listener, Handlers: map[uint16]ucp.Handler{1: func(*ucp.Conn, []byte) { handled.Add(1) }}})
			d := &ucp.Dialer{Config: ucp.Config{TLS: c.dialer}}
			const tries = 10
			for range tries {
				_, err := d.Dial(patient(t), l.Addr().String())
				require.ErrorContains(t, err, c.says)
			}
			failures := map[ucp.Failure]uint64{{Stage: ucp.Connecting, Reason: "tls"}: tries}
			require.Equal(t, failures, d.Totals().Failures)
			require.Eventually(t, func() bool { return fmt.Sprint(l.Totals().Failures) == fmt.Sprint(failures) }, patience, time.Millisecond)
			require.Empty(t, l.Totals().Transports, "no connection began")

			members := newMeshes(t, c.dialer, c.listener)
			require.ErrorContains(t, members[0].Conn(1).SendActive(patient(t), 1, nil), c.says)
			require.Empty(t, members[1].Totals().Transports)
			require.Zero(t, handled.Load())
		})
	}
}

func TestEachEndSeesTheOthersCertificate(t *testing.T) {
	t.Parallel()
	for _, transports := range [][]uct.Transport{nil, tcpOnly} {
		l := listen(t, ucp.Config{Transports: transports, TLS: named("server")})
		client, server := connect(t, &ucp.Dialer{Config: ucp.Config{Transports: transports, TLS: named("client")}}, l)
		require.Equal(t, "server", client.TLS().PeerCertificates[0].Subject.CommonName)
		require.Equal(t, "client", server.TLS().PeerCertificates[0].Subject.CommonName)
	}
}

func TestRDMAIsUsedOnlyIfBothEndsNameIt(t *testing.T) {
	t.Parallel()
	adapter, err := mlx5sim.NewFabric(mlx5sim.FabricConfig{Seed: 1}).NewAdapter(mlx5sim.Config{})
	require.NoError(t, err)
	config := func(unencrypted ...string) ucp.Config {
		return ucp.Config{
			TLS: named("a"), Unencrypted: unencrypted, Devices: map[string]string{"rc_mlx5": mlx5.SimDevice},
			Transports: []uct.Transport{mlx5.Transport{Hardware: mlx5.Hardware{Sim: adapter.Open}}, tcp.Transport{}},
		}
	}
	for _, ends := range [][2]ucp.Config{{config(), config()}, {config("rc_mlx5"), config()}, {config(), config("rc_mlx5")}, {config("rc_mlx5"), config("rc_mlx5")}} {
		active := withHandlers(&ends[1])
		client, server := connect(t, &ucp.Dialer{Config: ends[0]}, listen(t, ends[1]))
		exercise(t, client, server, active, 2<<20)
		if len(ends[0].Unencrypted)+len(ends[1].Unencrypted) == 2 {
			require.Equal(t, "rc_mlx5", client.Path().Transport)
			continue
		}
		require.Equal(t, "tcp", client.Path().Transport)
		require.Contains(t, client.Path().String(), "Config.Unencrypted")
		require.Zero(t, adapter.Stats())
	}
}

// A meddler flips a bit in what it writes, once it is told to.
type meddler struct {
	net.Conn
	now *atomic.Bool
}

func (m meddler) Write(b []byte) (int, error) {
	if m.now.Load() {
		b = slices.Clone(b)
		b[len(b)-1] ^= 1
	}
	return m.Conn.Write(b)
}

func TestAChangedByteEndsTheConnection(t *testing.T) {
	t.Parallel()
	config, now := ucp.Config{Transports: tcpOnly, TLS: named("a")}, new(atomic.Bool)
	client, server := connect(t, &ucp.Dialer{Config: config, DialSocket: func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := dialWrapped(ctx, network, address)
		return meddler{c, now}, err
	}}, listen(t, config))
	now.Store(true)
	_, err := client.Write([]byte("pay 1"))
	require.NoError(t, err)
	n, err := server.Read(make([]byte, 10))
	require.Zero(t, n)
	require.ErrorContains(t, err, "bad record MAC")
	require.False(t, errors.Is(err, io.EOF))
}

func TestAJobsRanksAuthenticateEachOther(t *testing.T) {
	t.Parallel()
	const ranks, variable = 3, "GOUCT_TEST_RANK"
	if os.Getenv(variable) == "" {
		out, err := launchtest.Job{Ranks: ranks, Command: []string{os.Args[0], "-test.run=^" + t.Name() + "$"}, Env: []string{variable + "=1"}}.Mpiexec(t)
		require.NoError(t, err, out)
		require.Equal(t, ranks, strings.Count(out, "PASS"), out)
		return
	}
	job, err := ucp.JobConfig{Config: ucp.Config{TLS: named(os.Getenv("PMI_RANK"))}, Host: "127.0.0.1"}.Join(patient(t))
	require.NoError(t, err)
	next := (job.Rank() + 1) % ranks
	require.NoError(t, job.Conn(next).Send(patient(t), 1, nil))
	require.Equal(t, fmt.Sprint(next), job.Conn(next).TLS().PeerCertificates[0].Subject.CommonName)
	require.NoError(t, job.Barrier(patient(t)))
	require.NoError(t, job.Close())
}

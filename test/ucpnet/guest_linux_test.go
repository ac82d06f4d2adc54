//go:build guest

package ucpnet

import (
	"crypto/rand"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucpnet"
)

func TestRDMAThroughTheKernel(t *testing.T) {
	roce := guest.Model{Config: mlx5sim.Config{RoCE: true}}
	guest.Machine{}.WithModels(roce, roce).Run(t, func(t *testing.T) {
		t.Run("Pod", testPod)
		t.Run("MLX5", func(t *testing.T) { testRDMA(t, "", "10.1.0.1", "rc_mlx5", "ip link set sim0 down") })
		t.Run("SoftRoCE", func(t *testing.T) {
			testRDMA(t, guest.SoftRoCE, "10.0.0.2", "rc_verbs", "ip link set v0 down; ip link set v1 down")
		})
	})
}

// testRDMA serves as another user, who shares no memory with the test, and who has the limit
// on locked memory of a usual container.
func testRDMA(t *testing.T, setUp, host, transport, cut string) {
	_, link := guest.Spawn(t, func(t *testing.T, link *guest.Link) {
		link.Receive()
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 8 << 20, Max: 8 << 20}))
		require.NoError(t, syscall.Setuid(nobody))
		fast, plain := listen(t, ":0"), listenPlain(t, ":0")
		go serve(fast, "fast")
		go serve(plain, "slow")
		link.Send([]byte(fast.Addr().String()[len("[::]"):]))
		link.Send([]byte(plain.Addr().String()[len("[::]"):]))
		link.Receive()
	})
	guest.Shell(t, "ip link set lo up\n"+setUp+"chmod a+rw /dev/infiniband/uverbs*")
	link.Send([]byte("ready"))
	fast, plain := host+string(link.Receive()), host+string(link.Receive())

	d := newDialer()
	for range 2 {
		start := time.Now()
		c := dial(t, d, fast)
		t.Logf("%v, in %v", ucpnet.Path(c), time.Since(start))
		requirePath(t, transport, c)
		require.Equal(t, "fast", visit(t, c))
		sent, got := make([]byte, 200<<10), make([]byte, 200<<10)
		_, _ = rand.Read(sent)
		_, err := c.Write(sent)
		require.NoError(t, err)
		_, err = io.ReadFull(c, got)
		require.NoError(t, err)
		require.True(t, string(sent) == string(got))
		require.NoError(t, c.Close())
	}
	start := time.Now()
	c := dial(t, d, plain)
	t.Logf("%v, in %v", ucpnet.Path(c), time.Since(start))
	requirePath(t, "tcp", c)
	require.Equal(t, "slow", visit(t, c))
	require.Contains(t, ucpnet.Path(c).String(), "does not use ucpnet", "the peer's kernel has said so")

	// The address is this machine's own, so TCP still reaches it.
	guest.Shell(t, cut)
	c = dial(t, new(ucpnet.Dialer), fast)
	t.Log(ucpnet.Path(c))
	requirePath(t, "tcp", c)
	require.Equal(t, "fast", visit(t, c))
}

// testPod gives a network namespace the interface of the second card, as SR-IOV does. The
// models pass no Ethernet frames, so TCP takes a veth pair, and the neighbours are static.
func testPod(t *testing.T) {
	program := testenv.NewProgram(t, func(link *testenv.Link) {
		link.Send(job{User: nobody, Listen: ":7000"}.run(t))
	})
	pod := testenv.NewHost(t)
	mac := func(name string) string {
		return strings.TrimSpace(guest.Shell(t, "cat /sys/class/net/"+name+"/address"))
	}
	ours, theirs := mac("sim0"), mac("sim1")
	const connect = `ip link set %[1]s up; ip link set %[2]s up; ip link set lo up
		ip route add %[4]s dev %[1]s; ip neighbour add %[4]s lladdr %[5]s dev %[1]s
		ip address add 10.2.0.%[6]d/24 dev %[2]s; ip route add %[4]s via 10.2.0.%[7]d src %[3]s table 20; ip rule add pref 200 ipproto tcp lookup 20
		`
	guest.Shell(t, fmt.Sprintf("modprobe veth; ip link set sim1 netns %[1]s; ip link add node type veth peer name eth0 netns %[1]s\n", pod)+
		fmt.Sprintf(connect, "sim0", "node", "10.1.0.1", "10.1.1.1", theirs, 1, 2))
	pod.Shell(t, "ip address add 10.1.1.1/24 dev sim1\n"+connect, "sim1", "eth0", "10.1.1.1", "10.1.0.1", ours, 2, 1)
	var server *testenv.Peer
	require.NoError(t, pod.Do(func() error { server = program.Start(); return nil }))
	name := testenv.Receive[string](server.Link)

	c := dial(t, newDialer(), "10.1.1.1:7000")
	requirePath(t, "rc_mlx5", c)
	require.Equal(t, name, visit(t, c))
}

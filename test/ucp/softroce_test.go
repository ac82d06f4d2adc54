//go:build guest

package ucp_test

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/churn"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
	"github.com/gouct/gouct/uct/verbs"
)

// secondWire adds rxe2 and rxe3 to guest.SoftRoCE, on a wire of their own.
const secondWire = `
ip -batch - <<'IP'
link add v2 mtu 4200 type veth peer name v3 mtu 4200
address add 10.0.1.1/24 dev v2
address add 10.0.1.2/24 dev v3
link set v2 up
link set v3 up
rule add pref 12 iif lo from 10.0.1.1 to 10.0.1.2 lookup 12
rule add pref 13 iif lo from 10.0.1.2 to 10.0.1.1 lookup 13
route add 10.0.1.2 dev v2 table 12
route add 10.0.1.1 dev v3 table 13
IP
rdma link add rxe2 type rxe netdev v2
rdma link add rxe3 type rxe netdev v3
`

func TestUCPOnSoftRoCE(t *testing.T) {
	guest.Machine{Setup: guest.SoftRoCE + secondWire}.Run(t, func(t *testing.T) {
		t.Run("NoDialWaitsForAResend", testNoResend)
		t.Run("AKilledPeerIsNoticedAtOnce", testKill)
		t.Run("BulkIsPulled", testPull)
		t.Run("RailsFailAndComeBack", testRails)
		t.Run("ChurnWhileRailsAreCut", testChurn)
		t.Run("RDMAComesBackWithItsAddress", testAddressChange)
	})
}

// onDevices returns settings for the named Soft-RoCE devices, and then TCP.
func onDevices(names string) ucp.Config {
	return ucp.Config{Transports: []uct.Transport{verbs.Transport{}, tcp.Transport{}}, Devices: map[string]string{"rc_verbs": names}}
}

func testNoResend(t *testing.T) {
	resends := func() string {
		return guest.Shell(t, "cd /sys/class/infiniband; sleep 0.1; cat rxe[01]/ports/1/hw_counters/completer_retry_err")
	}
	dialer, l := &ucp.Dialer{Config: onDevices("rxe0")}, listen(t, onDevices("rxe1"))
	clean := func(atOnce int) bool {
		var dials sync.WaitGroup
		before := resends()
		for i := range atOnce {
			dials.Go(func() {
				for n := i; n < 100; n += atOnce {
					c, err := dialer.Dial(t.Context(), l.Addr().String())
					if assert.NoError(t, err) {
						assert.Equal(t, "rc_verbs", c.Path().Transport, c.Path())
						t.Cleanup(func() { _ = c.Close() })
					}
				}
			})
		}
		dials.Wait()
		after := resends()
		t.Logf("100 dials, %d at once: the resends went from %q to %q", atOnce, before, after)
		return before == after
	}
	// A guest that stands still for a second resends too, so a hundred get a second chance.
	for _, atOnce := range []int{1, 16} {
		passed := clean(atOnce)
		require.True(t, passed || clean(atOnce))
	}
}

func testKill(t *testing.T) {
	config := onDevices("rxe0")
	config.Keepalive = time.Second
	peer, link := guest.Spawn(t, func(t *testing.T, link *guest.Link) {
		l := listen(t, onDevices("rxe1"))
		link.Send([]byte(l.Addr().String()))
		c, err := l.AcceptConn(t.Context())
		require.NoError(t, err)
		_, err = c.Write([]byte("last words"))
		require.NoError(t, err)
		link.Send([]byte("written"))
		require.NoError(t, c.Wait(t.Context()))
	})
	c, err := (&ucp.Dialer{Config: config}).Dial(t.Context(), string(link.Receive()))
	require.NoError(t, err)
	defer func() { _ = c.Close() }()
	require.Equal(t, "rc_verbs", c.Path().Transport, c.Path())
	link.Receive()
	require.NoError(t, peer.Process.Kill())
	start := time.Now()
	// The device would take longer than this to give up, and would not report an exit.
	got, err := io.ReadAll(c)
	require.NoError(t, err)
	require.Equal(t, "last words", string(got))
	require.ErrorIs(t, c.Wait(t.Context()), ucs.ErrPeerFailed)
	t.Log("noticed after", time.Since(start))
}

func testPull(t *testing.T) {
	client, server := connect(t, &ucp.Dialer{Config: onDevices("rxe0")}, listen(t, onDevices("rxe1")), "rc_verbs")
	want, got := pattern(2<<20, 1), make([]byte, 2<<20)
	sent := make(chan error)
	go func() { sent <- client.Send(t.Context(), 1, want) }()
	_, err := server.Recv(t.Context(), 1, ucp.ExactTag, got)
	require.NoError(t, errors.Join(err, <-sent))
	require.True(t, string(want) == string(got))
	require.EqualValues(t, 1, server.Counters().Pulled)
}

func share(t *testing.T, client *ucp.Conn, size int) (*ucp.Remote, *ucp.Memory) {
	memory, err := ucp.Allocate(size, ucp.RemoteAll)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, memory.Close()) })
	descriptor, err := memory.Descriptor()
	require.NoError(t, err)
	remote, err := client.Open(t.Context(), descriptor)
	require.NoError(t, err)
	return remote, memory
}

// setWire cuts or restores the wire at v0 or v2. The ports stay up, so nothing tells the
// devices.
func setWire(t *testing.T, n int, cut bool) {
	verb := map[bool]string{true: "add", false: "del"}[cut]
	guest.Shell(t, fmt.Sprintf("ip rule %s pref 5 iif v%d blackhole; ip rule %[1]s pref 5 iif v%[3]d blackhole", verb, n, n+1))
}

func testRails(t *testing.T) {
	client, server := connect(t, &ucp.Dialer{Config: onDevices("rxe0:1,rxe2:1")}, listen(t, onDevices("rxe1:1,rxe3:1")), "rc_verbs")
	remote, _ := share(t, client, 3<<20)
	wires := map[string]int{"rxe0:1": 0, "rxe2:1": 2}
	first := client.Path().Device.Name
	second := strings.NewReplacer("0", "2", "2", "0").Replace(first)
	exchangeUntil(t, client, remote, second, false)
	for _, device := range []string{second, first} { // the first also has the link
		start := time.Now()
		setWire(t, wires[device], true)
		exchangeUntil(t, client, remote, device, true)
		t.Log(time.Since(start), client.Path())
		setWire(t, wires[device], false)
		exchangeUntil(t, client, remote, device, false)
	}
	c := server.Counters()
	require.Zero(t, c.ServedGets.Count+c.ServedPuts.Count)
}

func testChurn(t *testing.T) {
	config := onDevices("rxe0:1,rxe2:1")
	config.CancelTimeout = time.Minute
	client, server := connect(t, &ucp.Dialer{Config: config}, listen(t, onDevices("rxe1:1,rxe3:1")), "rc_verbs")
	churn.RunWithCuts(t, client, server, 1, 12*time.Second, 2, 2*time.Second, func(rail int, cut bool) { setWire(t, 2*rail, cut) })
}

func testAddressChange(t *testing.T) {
	dialer, l := &ucp.Dialer{Config: onDevices("rxe0")}, listen(t, onDevices("rxe1"))
	connect(t, dialer, l, "rc_verbs")
	// Another address takes its place in the device's table meanwhile.
	guest.Shell(t, `ip address del 10.0.0.2/24 dev v1; sleep 0.3; ip address add fd00::7/64 dev v1 nodad; sleep 0.3
		ip address add 10.0.0.2/24 dev v1; ip route replace 10.0.0.1 dev v1 table 11; sleep 0.3`)
	client, _ := connect(t, dialer, l, "rc_verbs")
	remote, _ := share(t, client, 100_000)
	exchange(t, remote, 1)
}

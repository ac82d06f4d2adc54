package ucx_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucx"
)

// With two links UCX spreads a message over two sockets. Which side has the lower
// address decides who dials a lane, so that differs between the links.
func TestAPeerOnAnotherHost(t *testing.T) {
	t.Parallel()
	testenv.Alone(t, true, func(t *testing.T) {
		host := testenv.NewHost(t)
		for link, ours := range []int{1, 2} {
			name := fmt.Sprint("eth", link)
			guest.Shell(t, fmt.Sprintf(`ip link add %[1]s up type veth peer name %[1]s netns %[2]s
				ip address add 10.0.%[3]d.%[4]d/24 dev %[1]s; ip address add fd00:%[3]d::%[4]d/64 dev %[1]s nodad`, name, host, link, ours))
			host.Configure(t, name, link, 3-ours)
			host.Shell(t, "until ip link show %s | grep -q 'state UP'; do sleep 0.05; done", name)
		}
		for _, r := range append(releasesIn(t, "GOUCT_UCX"), releasesIn(t, "GOUCT_UCX_OLD")[0]) {
			for link, settings := range []string{"UCX_MAX_RNDV_RAILS=2", "UCX_MAX_EAGER_RAILS=2 UCX_ADDRESS_VERSION=v2", "UCX_TCP_AF_PRIO=inet6"} {
				// UCX finds its interfaces in /sys.
				process := startPeer(t, command(t, append(strings.Fields(settings), "UCX_NET_DEVICES=all"), "nsenter", "--net="+string(host),
					"unshare", "--mount", "sh", "-c", "mount -t sysfs sys /sys && exec "+r.build(t, "testdata/peer.c")))
				port := process.do("listen", "0.0.0.0", 0)
				for name, connect := range ways {
					if link == 2 && strings.Contains(name, "dial") {
						continue // the peer's commands take IPv4
					}
					t.Log(r, settings, name)
					s := newPair(t, process, ucx.Config{Interfaces: []string{"lo", "eth0", "eth1"}})
					s.ip, s.peerIP, s.port = fmt.Sprintf("10.0.%d.%d", link, 1+link), fmt.Sprintf("10.0.%d.%d", link, 2-link), port
					connect(s)
					s.exchangeAll(8, 200_000, 1<<20)
					s.do("close")
				}
			}
		}
	})
}

package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A Host is the path of a network namespace that a test has made. The test's
// child processes can use it too.
type Host string

const threadNamespace = "/proc/thread-self/ns/net"

// NewHost returns an empty host, which ends with the test. It needs root.
func NewHost(tb testing.TB) Host {
	NeedRoot(tb)
	NeedProgram(tb, "ip")
	var ns *os.File
	require.NoError(tb, elsewhere(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		ns, err = os.Open(threadNamespace)
		return err
	}))
	tb.Cleanup(func() { require.NoError(tb, ns.Close()) })
	return Host(fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.Fd()))
}

// Switched returns hosts whose eth0 share the bridge br0, and the host that has
// the bridge. There, portN leads to hosts[N].
func Switched(tb testing.TB, count int) (bridge Host, hosts []Host) {
	bridge = NewHost(tb)
	bridge.Shell(tb, "ip link add br0 up type bridge")
	for n := range count {
		h := NewHost(tb)
		bridge.Shell(tb, "ip link add port%d up master br0 type veth peer name eth0 netns %s", n, h)
		h.Configure(tb, "eth0", 0, n+1)
		hosts = append(hosts, h)
	}
	return bridge, hosts
}

// elsewhere runs f in the namespace that leave takes this thread to.
func elsewhere(leave, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	if err = leave(); err == nil {
		err = errors.Join(f(), unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
	}
	return errors.Join(err, home.Close())
}

// Do runs f on the host. The goroutines that f starts are not there.
func (h Host) Do(f func() error) error {
	return elsewhere(func() error {
		ns, err := os.Open(string(h))
		if err != nil {
			return err
		}
		return errors.Join(unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET), ns.Close())
	}, f)
}

// Shell runs a script on the host, fails the test if any of its commands fails,
// and returns its output.
func (h Host) Shell(tb testing.TB, format string, args ...any) string {
	tb.Helper()
	var out []byte
	err := h.Do(func() (err error) {
		out, err = exec.Command("sh", "-ec", fmt.Sprintf(format, args...)).CombinedOutput()
		return err
	})
	require.NoError(tb, err, "%s", out)
	return string(out)
}

// Configure gives an interface the addresses 10.0.subnet.n and fd00:subnet::n.
func (h Host) Configure(tb testing.TB, name string, subnet, n int) {
	h.Shell(tb, `ip address add 10.0.%[2]d.%[3]d/24 dev %[1]s; ip address add fd00:%[2]d::%[3]d/64 dev %[1]s nodad
		echo 0 >/proc/sys/net/ipv6/conf/%[1]s/accept_dad; ip link set %[1]s up; ip link set lo up`, name, subnet, n)
}

// Package guest runs tests on a real Linux kernel with RDMA drivers, in a QEMU
// guest that test/guest/setup has built.
//
// A test passes its body to [Machine.Run]. On the host that builds the test
// binary afresh, boots the guest and runs the same test there, where Run calls
// the body. [AsUser] and [Spawn] do likewise with a new process.
package guest

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

const insideVar = "GOUCT_GUEST"

// Inside reports whether this process runs in the guest.
func Inside() bool { return os.Getenv(insideVar) != "" }

// Machine describes one boot of the guest. The module's source is at /src,
// read-only, and the test runs as root in its package's folder there.
type Machine struct {
	// Setup is a shell script that runs first, and must succeed. What it
	// exports, the test inherits.
	Setup string
	// Commands are packages to build and put on the guest's PATH, relative to
	// the module's root, such as "./cmd/uct_perf".
	Commands []string
	// Shares maps folders of the guest to the host's, read-only.
	Shares map[string]string
	// Host, if set, runs on the host before the boot, and may start what the
	// guest needs there. dir is the writable folder that both the guest and
	// QEMU see as /mnt; clean-ups run after the guest has stopped.
	Host func(t *testing.T, dir string)
	// QEMUArgs are added to QEMU's command line.
	QEMUArgs []string
	// Timeout bounds the whole boot. 0 means ten minutes.
	Timeout time.Duration
}

// Run runs body in the guest and relays its output. The test fails if the body
// does, or if the kernel logs a stack trace. Run must be all that the test
// does, since the rest would happen twice.
func (m Machine) Run(t *testing.T, body func(t *testing.T)) {
	t.Helper()
	if Inside() {
		body(t)
		return
	}
	testenv.NeedRoot(t)
	module := filepath.Dir(goCommand(t, "", "env", "GOMOD"))
	if exec.Command(filepath.Join(module, "test/guest/setup"), "--check").Run() != nil {
		testenv.Missing(t, "an up-to-date guest: run test/guest/setup as root")
	}
	bin, dir := t.TempDir(), shortTempDir(t)
	goCommand(t, "", "test", "-c", "-vet=off", "-tags=guest", "-ldflags=-s", "-o", filepath.Join(bin, "guest.test"), ".")
	if len(m.Commands) > 0 {
		goCommand(t, module, append([]string{"build", "-ldflags=-s", "-o", bin}, m.Commands...)...)
	}
	if m.Host != nil {
		m.Host(t, dir)
	}

	timeout := cmp.Or(m.Timeout, 10*time.Minute)
	args := []string{"-d", dir, "-t", strconv.Itoa(int(timeout.Seconds())), "-s", module + ":/src", "-s", bin + ":/opt/bin"}
	for inGuest, onHost := range m.Shares {
		args = append(args, "-s", onHost+":"+inGuest)
	}
	args = append(args, m.script(t, module, timeout))
	vm := exec.Command(filepath.Join(module, "test/guest/vm"), append(args, m.QEMUArgs...)...)
	vm.Stdout, vm.Stderr = t.Output(), t.Output()
	vm.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := vm.Run(); err != nil {
		t.Fatalf("in the guest: %v", err)
	}
}

func (m Machine) script(t *testing.T, module string, timeout time.Duration) string {
	wd, err := os.Getwd()
	require.NoError(t, err)
	pkg, err := filepath.Rel(module, wd)
	require.NoError(t, err)
	// The inner timeout comes first, so that a hang prints its goroutines.
	args := append(testenv.RerunArgs(t), "-test.timeout="+(timeout*4/5).String())
	for i, arg := range args {
		args[i] = quote(arg)
	}
	return fmt.Sprintf(`export %s=1 CI=true PATH=/usr/local/bin:$PATH
set -e
install -m 755 /opt/bin/* /usr/local/bin/
%s
set +e
chmod -f a+rw /dev/infiniband/uverbs* /dev/infiniband/rdma_cm
cd %s && guest.test %s || { dmesg | tail -n 20; exit 1; }
! dmesg | grep -B 25 -A 25 'Call Trace:'`, insideVar, m.Setup, quote(filepath.Join("/src", pkg)), strings.Join(args, " "))
}

func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

// shortTempDir leaves room for a socket's name, which has at most 107 bytes.
func shortTempDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "guest") //nolint:usetesting // t.TempDir's paths are too long
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, os.Chmod(dir, 0o777))
	return dir
}

// goCommand runs the go command as the guest needs it, and returns its output.
func goCommand(t *testing.T, dir string, args ...string) string {
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Stderr = dir, t.Output()
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH=amd64", "GOFLAGS=-buildvcs=false")
	out, err := cmd.Output()
	require.NoError(t, err, "%v", cmd)
	return strings.TrimSpace(string(out))
}

// Shell runs a script, fails the test if any of its commands fails, and returns
// its output.
func Shell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.Command("bash", "-eo", "pipefail", "-c", script).CombinedOutput()
	require.NoError(t, err, "%s\n%s", script, out)
	return string(out)
}

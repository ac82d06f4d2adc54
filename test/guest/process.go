package guest

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

// These name the test that a process was started to run.
const (
	userVar = "GOUCT_GUEST_USER"
	peerVar = "GOUCT_GUEST_PEER"
)

// AsUser runs body in a new process, as an ordinary user who may lock memlock
// bytes. Like [Machine.Run], it must be all that its test does.
func AsUser(t *testing.T, memlock int, body func(t *testing.T)) {
	t.Helper()
	if os.Getenv(userVar) == t.Name() {
		require.NotZero(t, os.Geteuid())
		body(t)
		return
	}
	args := []string{fmt.Sprintf("--memlock=%d", memlock), "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", os.Args[0]}
	cmd := exec.CommandContext(t.Context(), "prlimit", append(args, testenv.RerunArgs(t)...)...)
	cmd.Env = append(os.Environ(), userVar+"="+t.Name(), "HOME=/tmp")
	cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
	if err := cmd.Run(); err != nil {
		t.Fatalf("as an ordinary user: %v", err)
	}
}

// Process is a program that a test has started, and that ends with the test.
type Process struct {
	*exec.Cmd
	t      *testing.T
	output bytes.Buffer
}

// Start starts a program.
func Start(t *testing.T, name string, args ...string) *Process {
	t.Helper()
	return start(t, exec.CommandContext(t.Context(), name, args...))
}

func start(t *testing.T, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{Cmd: cmd, t: t}
	cmd.Stdout, cmd.Stderr = &p.output, &p.output
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		if cmd.ProcessState == nil {
			_ = cmd.Wait() // the test's context has killed it
			if t.Failed() {
				t.Logf("%v:\n%s", cmd, &p.output)
			}
		}
	})
	return p
}

// Succeed waits for the program, fails the test unless it exits with status 0,
// and returns its output.
func (p *Process) Succeed() string {
	p.t.Helper()
	require.NoError(p.t, p.Wait(), "%v:\n%s", p.Cmd, &p.output)
	return p.output.String()
}

// Link carries short messages between a test and the peer that it spawned.
type Link struct {
	t   *testing.T
	in  *bufio.Reader
	out io.Writer
}

// Send sends one message.
func (l *Link) Send(b []byte) {
	_, err := fmt.Fprintf(l.out, "%q\n", b)
	require.NoError(l.t, err)
}

// Receive waits for one message.
func (l *Link) Receive() []byte {
	var b []byte
	_, err := fmt.Fscanf(l.in, "%q\n", &b)
	require.NoError(l.t, err, "the other process has gone")
	return b
}

// Spawn runs peer in a second process, which the test may kill. It must be the
// first thing that the test does. In that process it does not return.
func Spawn(t *testing.T, peer func(t *testing.T, link *Link)) (*Process, *Link) {
	t.Helper()
	if os.Getenv(peerVar) == t.Name() {
		peer(t, &Link{t, bufio.NewReader(os.Stdin), os.NewFile(3, "link")})
		t.SkipNow() // the rest of the test is the other process's
	}
	fromPeer, peerOut, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { _ = fromPeer.Close() })
	defer func() { _ = peerOut.Close() }()
	cmd := exec.CommandContext(t.Context(), os.Args[0], testenv.RerunArgs(t)...)
	cmd.Env = append(os.Environ(), peerVar+"="+t.Name())
	cmd.ExtraFiles = []*os.File{peerOut}
	toPeer, err := cmd.StdinPipe()
	require.NoError(t, err)
	return start(t, cmd), &Link{t, bufio.NewReader(fromPeer), toPeer}
}

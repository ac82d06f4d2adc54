package testenv

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// These name the test that a process was started to run.
const (
	aloneVariable = "GOUCT_TEST_ALONE"
	peerVariable  = "GOUCT_TEST_PEER"
)

// RerunArgs makes a test binary run t alone. What this binary's -run asks of t's
// subtests still holds.
func RerunArgs(t *testing.T) []string {
	levels := strings.Split(t.Name(), "/")
	for i, name := range levels {
		levels[i] = "^" + regexp.QuoteMeta(name) + "$"
	}
	if asked := strings.Split(flag.Lookup("test.run").Value.String(), "/"); len(asked) > len(levels) {
		levels = append(levels, asked[len(levels):]...)
	}
	return []string{"-test.run=" + strings.Join(levels, "/"), fmt.Sprintf("-test.v=%t", testing.Verbose())}
}

// rerun is verbose, since a process that exits or is killed prints no summary.
func rerun(t *testing.T, variable string) *exec.Cmd {
	cmd := exec.Command(os.Args[0], append(RerunArgs(t), "-test.v=true")...)
	cmd.Env = append(os.Environ(), variable+"="+t.Name(), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// indented keeps another process's results from being read as this one's.
func indented(output []byte) string { return "| " + strings.ReplaceAll(string(output), "\n", "\n| ") }

// Alone runs body in a new process, where it may crash, change limits, or count
// descriptors while other tests run. With ownNetwork, which needs root, the process
// and its peers have a loopback interface of their own. Alone must be all that its
// test does.
func Alone(t *testing.T, ownNetwork bool, body func(t *testing.T)) {
	t.Helper()
	if os.Getenv(aloneVariable) == t.Name() {
		if ownNetwork && os.Getenv(peerVariable) == "" {
			require.NoError(t, exec.Command("ip", "link", "set", "lo", "up").Run())
		}
		body(t)
		return
	}
	cmd := rerun(t, aloneVariable)
	if ownNetwork {
		NeedRoot(t)
		NeedProgram(t, "ip")
		cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNET
	}
	output, err := cmd.CombinedOutput()
	switch {
	case err != nil:
		t.Fatalf("%v:\n%s", err, indented(output))
	case bytes.Contains(output, []byte("--- SKIP")):
		t.Skip(indented(output))
	case testing.Verbose():
		t.Log(indented(output))
	}
}

// A Link carries values, as JSON, between a test and its peer.
type Link struct {
	t   *testing.T
	in  *json.Decoder
	out io.Writer
}

// Send sends a value. It may be called from any goroutine.
func (l *Link) Send(value any) {
	encoded, err := json.Marshal(value)
	require.NoError(l.t, err)
	_, _ = l.out.Write(append(encoded, '\n')) // Receive tells that the other end has gone
}

// Next waits for a value, and reports false if the other end has gone instead.
func (l *Link) Next(value any) bool { return l.in.Decode(value) == nil }

// Receive waits for a value, and fails the test if the other end has gone.
func Receive[T any](l *Link) (value T) {
	l.t.Helper()
	require.True(l.t, l.Next(&value), "the other process has gone")
	return value
}

// A Program is a part of a test that runs in other processes.
type Program struct{ t *testing.T }

// NewProgram defines the one program of a test. A peer runs the test again up to
// this call, so nothing with an effect may come before it. There it calls body, and
// then lives on until the test ends.
func NewProgram(t *testing.T, body func(link *Link)) Program {
	if os.Getenv(peerVariable) != t.Name() {
		return Program{t}
	}
	require.NoError(t, unix.SetNonblock(3, true)) // so that waiting takes no thread
	fromTest := os.NewFile(3, "link")
	body(&Link{t, json.NewDecoder(fromTest), os.NewFile(4, "link")})
	_, _ = io.Copy(io.Discard, fromTest)
	t.SkipNow() // the rest of the test is the other process's
	return Program{}
}

// A Peer is a process that runs a Program. The test fails if it does.
type Peer struct {
	*Link
	cmd    *exec.Cmd
	output bytes.Buffer
}

// Start starts a peer, which ends with the test.
func (p Program) Start() *Peer {
	t := p.t
	t.Helper()
	peerIn, toPeer, inErr := os.Pipe()
	fromPeer, peerOut, outErr := os.Pipe()
	require.NoError(t, errors.Join(inErr, outErr))
	peer := &Peer{Link: &Link{t, json.NewDecoder(fromPeer), toPeer}, cmd: rerun(t, peerVariable)}
	peer.cmd.Stdout, peer.cmd.Stderr, peer.cmd.ExtraFiles = &peer.output, &peer.output, []*os.File{peerIn, peerOut}
	require.NoError(t, errors.Join(peer.cmd.Start(), peerIn.Close(), peerOut.Close()))
	t.Cleanup(func() {
		if peer.cmd.ProcessState == nil {
			peer.Kill()
		}
		_, _ = toPeer.Close(), fromPeer.Close()
	})
	return peer
}

// Stop returns when all the peer's threads have stopped.
func (p *Peer) Stop() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	var err error = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, p.cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
	}
	require.NoError(p.t, err)
}

// Resume undoes Stop.
func (p *Peer) Resume() { require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGCONT)) }

// Kill returns when the peer is dead.
func (p *Peer) Kill() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Kill())
	p.Wait()
}

// complaint matches what a peer prints of a failure, though it is killed before it can exit.
var complaint = regexp.MustCompile(`Error Trace:|DATA RACE`)

// Wait waits for a peer that exits by itself.
func (p *Peer) Wait() {
	p.t.Helper()
	err := p.cmd.Wait()
	killed := p.cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL
	if err != nil && !killed || complaint.Match(p.output.Bytes()) {
		p.t.Errorf("the peer failed (%v):\n%s", err, indented(p.output.Bytes()))
	}
}

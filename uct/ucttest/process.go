package ucttest

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/uct"
)

// A Process says how to run a peer in a copy of the test binary, whose TestMain
// must call ServePeer.
type Process struct {
	// Arg is passed to the function given to ServePeer.
	Arg string
	// Prepare, if set, may change the command, to give it namespaces for one.
	Prepare func(*exec.Cmd)
}

const peerVariable = "GOUCT_TEST_PEER"

// The child reads calls from its standard input, and answers on this descriptor.
const answerFD = 3

// greeting is the first thing that a child reads.
type greeting struct {
	Arg       string
	Keepalive time.Duration
}

// ServePeer returns at once in a test process. In a child that the rig started,
// it serves the parent on the domain that open returns, and exits.
func ServePeer(open func(arg string) (*uct.Domain, error)) {
	if os.Getenv(peerVariable) == "" {
		return
	}
	if err := serve(open, gob.NewDecoder(os.Stdin), gob.NewEncoder(os.NewFile(answerFD, "answers"))); err != nil {
		fmt.Fprintln(os.Stderr, "peer process:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func serve(open func(string) (*uct.Domain, error), in *gob.Decoder, out *gob.Encoder) error {
	var hello greeting
	if err := in.Decode(&hello); err != nil {
		return err
	}
	var n *Node
	err := answer(out, func() any {
		n = newNode(panicker{}, func() (*uct.Domain, error) { return open(hello.Arg) }, uct.InterfaceConfig{Keepalive: hello.Keepalive})
		return None{}
	})
	for err == nil && n != nil {
		n.background()
		var index int
		if in.Decode(&index) != nil {
			return n.close() // the parent has finished
		}
		n.foreground()
		err = answer(out, func() any { return remotes[index](n, in) })
	}
	return err
}

// answer sends why run failed, or an empty string and its result.
func answer(out *gob.Encoder, run func() any) (err error) {
	defer func() {
		if failure := recover(); failure != nil {
			err = out.Encode(fmt.Sprintf("%v\n%s", failure, debug.Stack()))
		}
	}()
	result := run()
	return errors.Join(out.Encode(""), out.Encode(result))
}

// panicker turns a child's failed assertion into the failure of its call.
type panicker struct{}

func (panicker) Errorf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
func (panicker) FailNow()                          { panic("failed") }

// A child is a peer process, as its parent sees it.
type child struct {
	cmd            *exec.Cmd
	calls, answers *os.File
	out            *gob.Encoder
	in             *gob.Decoder
	killed, ended  bool
}

func startChild(t testing.TB, p *Process, keepalive time.Duration) *child {
	require.Empty(t, os.Getenv(peerVariable), "TestMain must call ucttest.ServePeer")
	stdin, calls, err := os.Pipe()
	require.NoError(t, err)
	answers, answering, err := os.Pipe()
	require.NoError(t, err)

	cmd := exec.Command("/proc/self/exe", "-test.run=^$")
	// The race detector would otherwise sleep for a second at each exit.
	cmd.Env = append(os.Environ(), peerVariable+"=1", "GORACE=atexit_sleep_ms=0")
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = stdin, os.Stderr, os.Stderr, []*os.File{answering}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if p.Prepare != nil {
		p.Prepare(cmd)
	}
	require.NoError(t, errors.Join(cmd.Start(), stdin.Close(), answering.Close()))

	c := &child{cmd: cmd, calls: calls, answers: answers, out: gob.NewEncoder(calls), in: gob.NewDecoder(answers)}
	t.Cleanup(func() { _ = c.close() }) // in case the greeting fails the test
	require.NoError(t, c.out.Encode(greeting{p.Arg, keepalive}))
	c.await(t, new(None))
	return c
}

func (c *child) call(t testing.TB, index int, arg, result any) {
	t.Helper()
	require.NoError(t, errors.Join(c.out.Encode(index), c.out.Encode(arg)), "calling the peer process")
	c.await(t, result)
}

func (c *child) await(t testing.TB, result any) {
	t.Helper()
	ctx, cancel := testenv.Patience(context.Background(), patience)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = c.answers.SetReadDeadline(time.Now()) })() // it may be closed by then
	var failure string
	require.NoError(t, c.in.Decode(&failure), "the peer process did not answer; does TestMain call ucttest.ServePeer?")
	if failure != "" {
		t.Fatalf("in the peer process: %s", failure)
	}
	require.NoError(t, c.in.Decode(result))
}

func (c *child) kill() {
	c.killed = true
	_ = c.cmd.Process.Kill() // fails only if it has ended
}

func (c *child) stop() error {
	if err := c.cmd.Process.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	for {
		var info unix.Siginfo
		if err := unix.Waitid(unix.P_PID, c.cmd.Process.Pid, &info, unix.WSTOPPED, nil); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func (c *child) resume() error { return c.cmd.Process.Signal(syscall.SIGCONT) }

func (c *child) close() error {
	if c.ended {
		return nil
	}
	c.ended = true
	_ = c.resume() // fails only if it has ended
	closed := c.calls.Close()
	ctx, cancel := testenv.Patience(context.Background(), patience)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = c.cmd.Process.Kill() })()
	exit := c.cmd.Wait()
	if c.killed {
		exit = nil
	}
	return errors.Join(exit, closed, c.answers.Close())
}

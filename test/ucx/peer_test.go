// Package ucx_test checks packages ucx and ucx/nixl against UCX and NIXL themselves.
//
// GOUCT_UCX names the folder of a UCX installation, and GOUCT_UCX_OLD a list of more,
// separated by colons. GOUCT_NIXL names a Python that can import nixl.
package ucx_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/guest"
)

var (
	programsDir string
	programs    sync.Map // of functions that build one, by its path
)

func TestMain(m *testing.M) {
	var err error
	if programsDir, err = os.MkdirTemp("", "ucx"); err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(programsDir) }()
	m.Run()
}

// A release is the folder of a UCX installation.
type release string

func releasesIn(tb testing.TB, variable string) (releases []release) {
	for _, dir := range filepath.SplitList(os.Getenv(variable)) {
		releases = append(releases, release(dir))
	}
	if len(releases) == 0 {
		testenv.Missing(tb, "UCX: run `micromamba create -p DIR -c conda-forge ucx`, and set %s=DIR", variable)
	}
	return releases
}

func newest(tb testing.TB) release { return releasesIn(tb, "GOUCT_UCX")[0] }

// onEachRelease runs body, in parallel, for each installation.
func onEachRelease(t *testing.T, body func(*testing.T, release)) {
	t.Parallel()
	run := func(t *testing.T, r release) {
		t.Run(filepath.Base(string(r)), func(t *testing.T) {
			t.Parallel()
			body(t, r)
		})
	}
	run(t, newest(t))
	t.Run("old", func(t *testing.T) {
		t.Parallel()
		for _, r := range releasesIn(t, "GOUCT_UCX_OLD") {
			run(t, r)
		}
	})
}

// build compiles a C program against the release, once, and returns its path.
func (r release) build(tb testing.TB, source string) string {
	name := strings.TrimSuffix(filepath.Base(source), ".c")
	if guest.Inside() {
		return filepath.Join("/mnt", name)
	}
	testenv.NeedProgram(tb, "gcc")
	path := filepath.Join(programsDir, hex.EncodeToString([]byte(filepath.Base(string(r))))+name)
	build, _ := programs.LoadOrStore(path, sync.OnceValues(func() ([]byte, error) {
		lib := filepath.Join(string(r), "lib")
		return exec.Command("gcc", "-O1", "-o", path, source, "-I"+filepath.Join(string(r), "include"),
			"-L"+lib, "-Wl,-rpath,"+lib, "-lucp", "-lucs", "-lpthread").CombinedOutput()
	}))
	out, err := build.(func() ([]byte, error))()
	require.NoError(tb, err, "%s", out)
	return path
}

// patience bounds a whole test, so that a hang fails it.
func patience(tb testing.TB) context.Context {
	limit := 2 * time.Minute
	if guest.Inside() {
		limit *= 3
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	tb.Cleanup(cancel)
	return ctx
}

// command prepares a program whose UCX stays on loopback, unless env says otherwise.
func command(tb testing.TB, env []string, path string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(patience(tb), path, args...)
	cmd.Env = append(os.Environ(), "UCX_TLS=tcp", "UCX_NET_DEVICES=lo", "UCX_SOCKADDR_TLS_PRIORITY=tcp",
		"UCX_LOG_FILE=stderr", "UCX_WARN_UNUSED_ENV_VARS=n", "UCX_HANDLE_ERRORS=bt")
	cmd.Env = append(cmd.Env, env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// A peer is a process that answers each line with a line: testdata/peer.c or agent.py.
type peer struct {
	tb       testing.TB
	cmd      *exec.Cmd
	commands io.WriteCloser
	answers  *bufio.Reader
	log      bytes.Buffer
	mayLog   bool // errors are expected
}

func (r release) startPeer(tb testing.TB, env ...string) *peer {
	return startPeer(tb, command(tb, env, r.build(tb, "testdata/peer.c")))
}

// complaint matches a warning or an error of UCX's, or an error of NIXL's.
const complaint = `UCX +(WARN|ERROR|FATAL)|(?m)^E\d{4} `

// startPeer fails the test if the process logs a warning or an error.
func startPeer(tb testing.TB, cmd *exec.Cmd) *peer {
	p := &peer{tb: tb, cmd: cmd}
	cmd.Stderr = &p.log
	var err error
	p.commands, err = cmd.StdinPipe()
	require.NoError(tb, err)
	answers, err := cmd.StdoutPipe()
	require.NoError(tb, err)
	p.answers = bufio.NewReader(answers)
	require.NoError(tb, cmd.Start())
	tb.Cleanup(func() {
		if tb.Failed() {
			p.kill()
		}
		assert.NoError(tb, p.commands.Close())
		err := cmd.Wait()
		if tb.Failed() {
			tb.Logf("the peer's log:\n%s", &p.log)
		} else if !p.mayLog {
			assert.NoError(tb, err)
			assert.NotRegexp(tb, complaint, p.log.String())
		}
	})
	return p
}

func (p *peer) kill() {
	p.mayLog = true
	_ = p.cmd.Process.Kill() // it may have ended
}

// begin gives a command, whose answer result or end then waits for.
func (p *peer) begin(words ...any) {
	p.tb.Helper()
	_, err := fmt.Fprintln(p.commands, words...)
	require.NoError(p.tb, err)
}

func (p *peer) result() (ok bool, answer string) {
	p.tb.Helper()
	line, err := p.answers.ReadString('\n')
	require.NoError(p.tb, err)
	status, answer, _ := strings.Cut(line, " ")
	return status == "ok", strings.TrimSpace(answer)
}

func (p *peer) end() string {
	p.tb.Helper()
	ok, answer := p.result()
	require.True(p.tb, ok, answer)
	return answer
}

func (p *peer) do(words ...any) string {
	p.tb.Helper()
	p.begin(words...)
	return p.end()
}

func unhex(tb testing.TB, text string) []byte {
	b, err := hex.DecodeString(text)
	require.NoError(tb, err)
	return b
}

// pattern returns the data that the peers make from a seed.
func pattern(size int, seed uint64) []byte {
	b := make([]byte, size+8)
	for i := 0; i < size; i += 8 {
		x := (seed*0x100000001b3 + uint64(i/8) + 1) * 0x9e3779b97f4a7c15
		binary.LittleEndian.PutUint64(b[i:], x^x>>29)
	}
	return b[:size]
}

func requireSame(tb testing.TB, want, got []byte) {
	tb.Helper()
	require.Equal(tb, len(want), len(got))
	require.True(tb, bytes.Equal(want, got), "wrong data in %d bytes", len(want))
}

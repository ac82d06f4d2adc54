package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/cmd/uct_perf/internal/report"
)

// beCommand makes the test binary act as uct_perf.
const beCommand = "UCT_PERF_TEST_BE_COMMAND"

var commandEnv = []string{beCommand + "=1", "GORACE=atexit_sleep_ms=0"}

func TestMain(m *testing.M) {
	if os.Getenv(beCommand) != "" {
		main()
	}
	os.Exit(m.Run())
}

type outcome struct {
	status         int
	stdout, stderr string
}

// perf runs a command line in this process.
func perf(line string) outcome {
	var stdout, stderr bytes.Buffer
	status := run(strings.Fields(line), &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.String()}
}

func succeed(t *testing.T, line string) string {
	t.Helper()
	o := perf(line)
	require.Zero(t, o.status, "uct_perf %s: %s", line, o.stderr)
	return o.stdout
}

func records(t *testing.T, text string) (all []report.Record) {
	t.Helper()
	for line := range strings.Lines(text) {
		var r report.Record
		require.NoError(t, json.Unmarshal([]byte(line), &r), line)
		all = append(all, r)
	}
	return all
}

func writeFile(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// A process is uct_perf on its own.
type process struct {
	*exec.Cmd
	stdout *bufio.Reader
	stderr bytes.Buffer
	wait   func() error
}

func start(t *testing.T, line string) *process {
	p := &process{Cmd: exec.Command(os.Args[0], strings.Fields(line)...)}
	p.Env, p.Stderr = append(os.Environ(), commandEnv...), &p.stderr
	stdout, err := p.StdoutPipe()
	require.NoError(t, err)
	p.stdout = bufio.NewReader(stdout)
	require.NoError(t, p.Start())
	p.wait = sync.OnceValue(p.Wait)
	t.Cleanup(func() { _, _ = p.Process.Kill(), p.wait() })
	return p
}

// await returns the rest of the next line that starts with prefix.
func (p *process) await(t *testing.T, prefix string) string {
	for {
		line, err := p.stdout.ReadString('\n')
		if err != nil {
			t.Fatalf("no line starts with %q: %v", prefix, p.finish())
		}
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			return rest
		}
	}
}

func (p *process) finish() outcome {
	rest, _ := io.ReadAll(p.stdout)
	_ = p.wait()
	return outcome{p.ProcessState.ExitCode(), string(rest), p.stderr.String()}
}

// startServer returns a server on loopback, and its address.
func startServer(t *testing.T, flags string) (*process, string) {
	p := start(t, "--listen 127.0.0.1 -p 0 "+flags)
	return p, strings.TrimSuffix(p.await(t, "Waiting for connection on "), "...\n")
}

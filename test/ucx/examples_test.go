package ucx_test

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var buildExamples = sync.OnceValues(func() ([]byte, error) {
	return exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s", "-o", programsDir, "../../examples/ucx/...", "../../examples/nixl").CombinedOutput()
})

func example(t *testing.T, name string) string {
	out, err := buildExamples()
	require.NoError(t, err, "%s", out)
	return filepath.Join(programsDir, name)
}

// example builds one of the programs whose source comes with UCX.
func (r release) example(t *testing.T, name string) string {
	return r.build(t, filepath.Join(string(r), "share/ucx/examples", name+".c"))
}

func run(t *testing.T, path string, args ...string) string {
	out, err := command(t, nil, path, args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.NotRegexp(t, complaint, string(out))
	return string(out)
}

// A server is a program whose output the test follows.
type server struct {
	t     *testing.T
	cmd   *exec.Cmd
	lines chan string
}

func startServer(t *testing.T, path string, args ...string) *server {
	s := &server{t, command(t, nil, "stdbuf", append([]string{"-oL", path}, args...)...), make(chan string, 1000)}
	out, err := s.cmd.StdoutPipe()
	require.NoError(t, err)
	s.cmd.Stderr = s.cmd.Stdout
	require.NoError(t, s.cmd.Start())
	go func() {
		defer close(s.lines)
		scanner := bufio.NewScanner(out)
		scanner.Buffer(nil, 16<<20)
		for scanner.Scan() {
			s.lines <- scanner.Text()
		}
	}()
	t.Cleanup(func() { _, _ = s.cmd.Process.Kill(), s.cmd.Wait() }) // it may have ended
	return s
}

// await returns the next line that has some text.
func (s *server) await(text string) string {
	for line := range s.lines {
		require.NotRegexp(s.t, complaint, line)
		if strings.Contains(line, text) {
			return line
		}
	}
	require.FailNow(s.t, "the server ended", "before it said %.100q", text)
	return ""
}

func (s *server) succeed() {
	for line := range s.lines {
		require.NotRegexp(s.t, complaint, line)
	}
	require.NoError(s.t, s.cmd.Wait())
}

var usedPorts sync.Map

// freePort is for programs that cannot choose one. It lies below the range that the
// kernel picks from, so that it stays free.
func freePort(t *testing.T) string {
	for port := 20000 + os.Getpid()%10000; port < 32768; port++ {
		if _, used := usedPorts.LoadOrStore(port, true); !used {
			if l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
				require.NoError(t, l.Close())
				return strconv.Itoa(port)
			}
		}
	}
	require.FailNow(t, "no port is free")
	return ""
}

// awaitListener does not connect, since UCX's servers would take that for their client.
func awaitListener(t *testing.T, port string) {
	number, err := strconv.Atoi(port)
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		sockets, err := os.ReadFile("/proc/net/tcp")
		return err == nil && strings.Contains(string(sockets), fmt.Sprintf(":%04X 00000000:0000 0A", number))
	}, time.Minute, 10*time.Millisecond)
}

// text is the string of some size that the examples send.
func text(size int) string { return strings.Repeat("ABCDEFGHIJKLMNOPQRSTUVWXYZ", size/26+1)[:size-1] }

func TestHelloWorld(t *testing.T) {
	onEachRelease(t, func(t *testing.T, r release) {
		ours, theirs := example(t, "hello"), r.example(t, "ucp_hello_world")
		for _, size := range []int{16, 1 << 20} {
			for _, c := range []struct{ server, client []string }{
				{[]string{ours, "-d", "lo", "-l", "127.0.0.1"}, []string{theirs}},
				{[]string{theirs}, []string{ours, "-d", "lo"}},
			} {
				port := freePort(t)
				flags := []string{"-p", port, "-s", strconv.Itoa(size)}
				server := startServer(t, c.server[0], append(c.server[1:], flags...)...)
				awaitListener(t, port)
				out := run(t, c.client[0], append(append(c.client[1:], flags...), "-n", "127.0.0.1")...)
				require.True(t, strings.Contains(out, text(size)+"\n"), "%.500s", out)
				server.succeed()
			}
		}
	})
}

func TestClientServer(t *testing.T) {
	onEachRelease(t, func(t *testing.T, r release) {
		ours, theirs := example(t, "clientserver"), r.example(t, "ucp_client_server")
		for api, size := range map[string]int{"stream": 100_000, "tag": 1 << 20, "am": 16} {
			for serverPath, clientPath := range map[string]string{ours: theirs, theirs: ours} {
				port := freePort(t)
				flags := []string{"-p", port, "-s", strconv.Itoa(size), "-c", api}
				server := startServer(t, serverPath, append(flags, "-l", "127.0.0.1")...)
				awaitListener(t, port)
				out := run(t, clientPath, append(flags, "-a", "127.0.0.1")...)
				require.True(t, strings.Contains(out, text(size)), "%.500s", out)
				server.await(text(size))
				require.NoError(t, server.cmd.Process.Kill()) // UCX's polls for ever
			}
		}
	})
}

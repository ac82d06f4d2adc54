//go:build linux

package ucp_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

const (
	serverVariable = "UCP_TEST_SERVER"
	// handlerVariable has the server answer active messages with tagged ones.
	handlerVariable = "UCP_TEST_HANDLER"
)

func TestMain(m *testing.M) {
	if network := os.Getenv(serverVariable); network != "" {
		fmt.Fprintln(os.Stderr, serve(network))
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// What a stream's first byte asks of the server.
const (
	echoStream = iota
	sinkStream
	echoTags
	echoByte // and nothing more
)

// serve is the server process. It ends with its parent.
func serve(network string) (err error) {
	var l net.Listener
	var handlers map[uint16]ucp.Handler
	if os.Getenv(handlerVariable) != "" {
		handlers = map[uint16]ucp.Handler{0: func(c *ucp.Conn, data []byte) {
			_ = c.Send(context.Background(), 0, data) // the client checks
		}}
	}
	switch network {
	case "ucp":
		l, err = ucp.Config{Handlers: handlers}.Listen(anyPort)
	case "unix":
		l, err = net.Listen(network, fmt.Sprintf("@gouct-test-%d", os.Getpid()))
	default:
		l, err = net.Listen(network, anyPort)
	}
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	for {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		go serveConn(c)
	}
}

func serveConn(c net.Conn) {
	defer func() { _ = c.Close() }()
	var mode [1]byte
	if _, err := c.Read(mode[:]); err != nil {
		return
	}
	switch mode[0] {
	case echoTags:
		echo(c.(*ucp.Conn))
		return
	case echoByte:
		_, _ = c.Write(mode[:]) // the client checks
		_, _ = c.Read(mode[:])
		return
	}
	for buf := make([]byte, 1<<20); ; {
		n, err := c.Read(buf)
		if err == nil && mode[0] == echoStream {
			_, err = c.Write(buf[:n])
		}
		if err != nil {
			return
		}
	}
}

type server struct {
	*os.Process
	network, address string
}

func startServer(tb testing.TB, network string, env ...string) server {
	cmd := exec.Command(os.Args[0])
	cmd.Env, cmd.Stderr = append(append(os.Environ(), env...), serverVariable+"="+network), os.Stderr
	_, err := cmd.StdinPipe()
	require.NoError(tb, err)
	out, err := cmd.StdoutPipe()
	require.NoError(tb, err)
	require.NoError(tb, cmd.Start())
	tb.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	address, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(tb, err)
	return server{cmd.Process, network, strings.TrimSpace(address)}
}

func (s server) connect(ctx context.Context, d *ucp.Dialer) (net.Conn, error) {
	if s.network == "ucp" {
		return d.DialContext(ctx, "", s.address)
	}
	return net.Dial(s.network, s.address)
}

func (s server) dial(tb testing.TB, d *ucp.Dialer, mode byte) net.Conn {
	c, err := s.connect(testbed.Context(tb), d)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = c.Close() })
	_, err = c.Write([]byte{mode})
	require.NoError(tb, err)
	return c
}

// eachDialer runs a test with the default settings, and with TCP alone.
func eachDialer(t *testing.T, config ucp.Config, test func(*testing.T, *ucp.Dialer)) {
	for name, transports := range map[string][]uct.Transport{"shm": nil, "tcp": {tcp.Transport{}}} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			config.Transports = transports
			test(t, &ucp.Dialer{Config: config})
		})
	}
}

func TestLocalPeersShareMemoryAndLearnOfADeath(t *testing.T) {
	eachDialer(t, ucp.Config{}, func(t *testing.T, d *ucp.Dialer) {
		ctx, s := testbed.Context(t), startServer(t, "ucp")
		c := s.dial(t, d, echoTags).(*ucp.Conn)
		require.True(t, strings.HasSuffix(t.Name(), c.Path().Transport), c.Path())
		requireEcho(t, c)
		calls := []<-chan error{
			start(func() error { _, err := c.Recv(ctx, 0, 0, nil); return err }),
			start(func() error { _, err := c.Write(make([]byte, 4<<20)); return err }),
			start(func() error { return c.Wait(ctx) }),
		}
		time.Sleep(20 * time.Millisecond) // so that they are asleep
		require.NoError(t, s.Kill())
		for _, call := range calls {
			err := <-call
			require.ErrorIs(t, err, ucs.ErrPeerFailed)
			require.NotErrorIs(t, err, io.EOF)
		}
		require.ErrorIs(t, c.Shutdown(ctx), ucs.ErrPeerFailed)
	})
}

func TestAStoppedPeerHoldsUpNeitherCancelNorClose(t *testing.T) {
	eachDialer(t, ucp.Config{CloseTimeout: 20 * time.Millisecond}, func(t *testing.T, d *ucp.Dialer) {
		s := startServer(t, "ucp")
		sender, waiter, filler := s.dial(t, d, echoTags).(*ucp.Conn), s.dial(t, d, echoTags).(*ucp.Conn), s.dial(t, d, echoTags)
		require.NoError(t, s.Signal(syscall.SIGSTOP))
		_, err := syscall.Wait4(s.Pid, nil, syscall.WUNTRACED, nil)
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, sender.Send(ctx, 1, make([]byte, 2<<20)), context.DeadlineExceeded)
		require.ErrorIs(t, waiter.Shutdown(ctx), context.DeadlineExceeded)
		require.NoError(t, filler.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
		_, err = filler.Write(make([]byte, 2<<20))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, filler.Close())
		require.NoError(t, s.Signal(syscall.SIGCONT))
		requireEcho(t, sender)
	})
}

// cpuTime returns how long the threads of a process have run.
func cpuTime(tb testing.TB, pid int) (total time.Duration) {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	require.NoError(tb, err)
	for _, thread := range threads {
		var ran time.Duration
		stats, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", pid, thread.Name()))
		require.NoError(tb, err)
		_, err = fmt.Sscan(string(stats), &ran)
		require.NoError(tb, err)
		total += ran
	}
	return total
}

func TestIdleConnectionsUseNoCPU(t *testing.T) {
	eachDialer(t, ucp.Config{}, func(t *testing.T, d *ucp.Dialer) {
		servers := []server{startServer(t, "ucp"), startServer(t, "ucp", "GOMAXPROCS=1"), startServer(t, "ucp", handlerVariable+"=1")}
		var leavers []net.Conn
		for _, s := range servers {
			c := s.dial(t, d, echoTags).(*ucp.Conn)
			requireEcho(t, c)
			require.NoError(t, c.SendActive(t.Context(), 0, nil))
			leavers = append(leavers, s.dial(t, d, echoStream))
		}
		requireIdle := func() {
			time.Sleep(200 * time.Millisecond)
			idle, before := testbed.Soak(300*time.Millisecond), []time.Duration{}
			for _, s := range servers {
				before = append(before, cpuTime(t, s.Pid))
			}
			time.Sleep(idle)
			for i, s := range servers {
				require.Less(t, cpuTime(t, s.Pid)-before[i], idle/100)
			}
		}
		requireIdle()
		for _, c := range leavers {
			require.NoError(t, c.Close())
		}
		requireIdle()
	})
}

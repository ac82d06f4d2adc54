package ucpnet

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucpnet"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/shm"
	"github.com/gouct/gouct/uct/tcp"
)

// These tests are the recipes of docs/deploying.md.

// A job is what a container does: it serves, or else it dials and reports.
type job struct {
	User      int
	Directory string
	AnyUser   bool
	UCP       bool // rather than ucpnet
	Listen    string
	Dial      string
}

func (j job) forUCP() ucp.Config {
	return ucp.Config{Transports: []uct.Transport{shm.Transport{Directory: j.Directory, AnyUser: j.AnyUser}, tcp.Transport{}}}
}

func (j job) run(t *testing.T) (report string) {
	require.NoError(t, syscall.Setuid(j.User))
	config := patient
	config.Directory, config.AnyUser = j.Directory, j.AnyUser
	var (
		l   net.Listener
		c   net.Conn
		err error
	)
	switch {
	case j.Listen != "" && j.UCP:
		l, err = j.forUCP().Listen(j.Listen)
	case j.Listen != "":
		l, err = config.Listen("tcp", j.Listen)
	case j.UCP:
		c, err = (&ucp.Dialer{Config: j.forUCP()}).Dial(t.Context(), j.Dial)
	default:
		c, err = (&ucpnet.Dialer{Config: config}).Dial("tcp", j.Dial)
	}
	require.NoError(t, err)
	if l != nil {
		go serve(l, fmt.Sprintf("%04d", os.Getpid()%10000))
		return fmt.Sprintf("%04d", os.Getpid()%10000)
	}
	return visit(t, c) + " " + ucpnet.Path(c).Transport
}

func TestContainers(t *testing.T) {
	t.Parallel()
	program := testenv.NewProgram(t, func(link *testenv.Link) { link.Send(testenv.Receive[job](link).run(t)) })
	_, pods := testenv.Switched(t, 3)
	run := func(pod int, j job) string {
		var container *testenv.Peer
		require.NoError(t, pods[pod].Do(func() error { container = program.Start(); return nil }))
		container.Send(j)
		return testenv.Receive[string](container.Link)
	}
	volume, err := os.MkdirTemp("", "volume") //nolint:usetesting // other users must reach it
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(volume)) })
	require.NoError(t, os.Chmod(volume, 0o777))

	for _, isUCP := range []bool{false, true} {
		port := map[bool]string{false: ":7000", true: ":7001"}[isUCP]
		first := run(0, job{UCP: isUCP, Listen: port, Directory: volume})
		second := run(1, job{UCP: isUCP, Listen: port, Directory: volume, AnyUser: true})
		for _, c := range []struct {
			name string
			pod  int
			job  job
			want string
		}{
			{"one network namespace", 0, job{Dial: "localhost"}, first + " shm"},
			{"nothing shared", 2, job{Dial: "10.0.0.1"}, first + " tcp"},
			{"a volume", 2, job{Dial: "10.0.0.1", Directory: volume}, first + " shm"},
			{"a volume, from a pod that has the port too", 0, job{Dial: "[fd00::2]", Directory: volume}, second + " shm"},
			{"another user, unasked", 2, job{Dial: "10.0.0.1", Directory: volume, User: nobody, AnyUser: true}, first + " tcp"},
			{"another user", 2, job{Dial: "10.0.0.2", Directory: volume, User: nobody, AnyUser: true}, second + " shm"},
		} {
			c.job.UCP, c.job.Dial = isUCP, c.job.Dial+port
			require.Equal(t, c.want, run(c.pod, c.job), "%s; ucp: %v", c.name, isUCP)
		}
		// A probe from the node connects and hangs up.
		require.NoError(t, pods[2].Do(func() error {
			probe, err := net.Dial("tcp", "10.0.0.1"+port)
			if err != nil {
				return err
			}
			return probe.Close()
		}))
	}
}

func TestASocketIsHandedOnWithoutLosingAConnection(t *testing.T) {
	t.Parallel()
	testenv.Alone(t, true, func(t *testing.T) {
		// Every third generation is a version without ucpnet, as in an upgrade and its rollback.
		const generations = 12
		current := listenPlain(t, anyPort)
		address := current.Addr().String()
		go serve(current, "0000")
		var (
			clients errgroup.Group
			visits  atomic.Int64
			stop    atomic.Bool
		)
		fast := newDialer()
		for _, d := range []dialer{fast, fast, new(net.Dialer)} {
			clients.Go(func() error {
				defer stop.Store(true)
				for !stop.Load() {
					c, err := d.Dial("tcp", address)
					if err != nil {
						return err
					}
					_, err = io.ReadFull(c, make([]byte, nameSize))
					if err := errors.Join(err, c.Close()); err != nil {
						return fmt.Errorf("over %v: %w", ucpnet.Path(c), err)
					}
					visits.Add(1)
				}
				return nil
			})
		}
		for generation := 1; generation <= generations; generation++ {
			file, err := current.(interface{ File() (*os.File, error) }).File()
			require.NoError(t, err)
			next, err := net.FileListener(file)
			require.NoError(t, errors.Join(err, file.Close()))
			if generation%3 != 0 {
				next = patient.Wrap(next)
			}
			go serve(next, fmt.Sprintf("%04d", generation))
			require.NoError(t, current.Close())
			current = next
			for until := visits.Load() + 100; visits.Load() < until && !stop.Load(); {
				time.Sleep(time.Millisecond)
			}
		}
		stop.Store(true)
		require.NoError(t, clients.Wait())
		require.NotZero(t, fast.Totals().Transports["shm"].Connections)
		require.NotZero(t, fast.Totals().Transports["tcp"].Connections)
	})
}

func TestAConnectionThatHasLeftASharedSocketIsStillAccepted(t *testing.T) {
	t.Parallel()
	l := patient.Wrap(listenPlain(t, anyPort))
	client := dial(t, newDialer(), l.Addr().String())
	requirePath(t, "shm", client)
	require.NoError(t, l.Close())
	requireCarries(t, client, accept(t, l))
	_, err := l.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
}

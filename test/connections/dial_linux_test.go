package connections

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

func TestManyDialsAtOnceAllWork(t *testing.T) {
	on(t, onSocket|onSHM|onTCP, func(t *testing.T, b *bed) {
		s := b.echoProgram()(anyPort)
		conns, dial, ctx := make([]net.Conn, light(scaled(1000, 9000))), b.dialFunc(), patient(t)
		require.NoError(t, together(len(conns), func(i int) (err error) {
			conns[i], err = dial(ctx, "tcp", s.address)
			return err
		}))
		require.NoError(t, finish(t, func() error { return together(len(conns), func(i int) error { return ping(conns[i]) }) }))
	})
}

func TestClosedConnsHoldNoPlaceInTheBacklog(t *testing.T) {
	on(t, scaled(onTCP, onSHM|onTCP|onModel), func(t *testing.T, b *bed) {
		const atATime = 5
		clients := light(4200) // more than a backlog
		var handled atomic.Int32
		b.config.Handlers = map[uint16]ucp.Handler{1: func(*ucp.Conn, []byte) { handled.Add(1) }}
		address, dial, ctx := b.listen(anyPort).Addr().String(), b.dialFunc(), t.Context()
		require.NoError(t, together(atATime, func(int) error {
			for range clients / atATime {
				c, err := dial(ctx, "tcp", address)
				if err != nil {
					return err
				}
				if err := errors.Join(c.(*ucp.Conn).SendActive(ctx, 1, nil), c.Close()); err != nil {
					return err
				}
			}
			return nil
		}))
		eventually(t, func() error {
			return unless(int(handled.Load()) == clients, "%d messages were handled", handled.Load())
		})
	})
}

// listeningPorts counts this process's TCP listeners.
func listeningPorts() (count int) {
	for fd := range 1024 {
		accepts, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN) // zero if it is no socket
		protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
		if accepts != 0 && (protocol == unix.IPPROTO_TCP || protocol == unix.IPPROTO_MPTCP) {
			count++
		}
	}
	return count
}

func TestAWrappedTCPTransportOpensOnePort(t *testing.T) {
	on(t, onTCP, func(t *testing.T, b *bed) {
		config := ucp.Config{Workers: 4, Transports: []uct.Transport{core.OnDevice(tcp.Transport{}, "lo")}}
		l, err := config.Listen(anyPort)
		require.NoError(t, err)
		go serve(l, echo)
		b.dialer = &ucp.Dialer{Config: config}
		for range 8 {
			requirePing(t, b.dial(l.Addr().String()))
		}
		require.Equal(t, 1, listeningPorts())
	})
}

// A group is a mesh of two.
type group struct {
	b         *bed
	mutex     sync.Mutex
	members   [2]*ucp.Mesh
	lookupErr error // is given once
}

func newGroup(b *bed) *group {
	g := &group{b: b}
	g.start(0)
	g.start(1)
	return g
}

func (g *group) start(rank int) {
	m, err := ucp.NewMesh(anyPort, ucp.MeshConfig{Config: g.b.configOf(rank), Rank: rank, Size: 2, Lookup: g.lookup})
	require.NoError(g.b.t, err)
	g.b.t.Cleanup(func() { _ = m.Close() })
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.members[rank] = m
}

func (g *group) lookup(_ context.Context, rank int) (string, error) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	err := g.lookupErr
	g.lookupErr = nil
	return g.members[rank].Address(), err
}

// greet has one rank connect by sending, and the other receive.
func (g *group) greet(from int) error {
	ctx, message := patient(g.b.t), data(100, int(pings.Add(1)))
	if err := g.members[from].Conn(1-from).Send(ctx, 1, message); err != nil {
		return err
	}
	return receive(ctx, g.members[1-from].Conn(from), 1, message)
}

func TestAMeshConnectsAgainAfterALookupFails(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		g, errLookup := newGroup(b), errors.New("the registry is restarting")
		g.lookupErr = errLookup
		if err := g.greet(0); err != nil {
			require.ErrorIs(t, err, errLookup)
		}
		require.NoError(t, g.greet(0))
	})
}

func TestAMeshConnectsAgainToARankThatRestarts(t *testing.T) {
	on(t, onAll, func(t *testing.T, b *bed) {
		g := newGroup(b)
		require.NoError(t, g.greet(0))
		for _, c := range [][2]int{{1, 0}, {1, 1}, {0, 0}, {0, 1}} {
			restarts, speaksFirst := c[0], c[1]
			old := g.members[1-restarts].Conn(restarts)
			require.NoError(t, g.members[restarts].Close())
			require.ErrorIs(t, old.Wait(patient(t)), ucp.ErrPeerClosed)
			g.start(restarts)
			require.NoError(t, g.greet(speaksFirst), "rank %d restarted, and %d spoke first", restarts, speaksFirst)
		}
	})
}

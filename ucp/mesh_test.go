package ucp_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

// A group is the members of a mesh, which look each other up in addresses.
type group struct {
	members   []*ucp.Mesh
	addresses []string
	lookups   atomic.Int32
}

func newGroup(t *testing.T, size int, config ucp.Config) *group {
	g := new(group)
	for rank := range size {
		m, err := ucp.NewMesh(anyPort, ucp.MeshConfig{Config: config, Rank: rank, Size: size,
			Lookup: func(_ context.Context, rank int) (string, error) {
				g.lookups.Add(1)
				return g.addresses[rank], nil
			}})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, m.Close()) })
		g.members, g.addresses = append(g.members, m), append(g.addresses, m.Address())
	}
	return g
}

// greet sends to a rank and checks what that sends back.
func (g *group) greet(ctx context.Context, from, to int) error {
	c := g.members[from].Conn(to)
	if err := c.Send(ctx, 1, []byte{byte(from), byte(to)}); err != nil {
		return err
	}
	_, got, err := c.RecvNew(ctx, 1, ucp.ExactTag, 2)
	if err == nil && string(got) != string([]byte{byte(to), byte(from)}) {
		err = errors.New("the greeting is from another connection")
	}
	return err
}

func TestCrossedConnectsMakeOneConnection(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		const size = 8
		ctx, g := testbed.Context(t), newGroup(t, size, on(bed, ucp.Config{}))
		var wg sync.WaitGroup
		for from := range size {
			for to := range size {
				if from != to {
					wg.Go(func() { assert.NoError(t, g.greet(ctx, from, to)) })
				}
			}
		}
		wg.Wait()
	})
}

func TestAMeshConnectsOnFirstUseOnly(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx, g := testbed.Context(t), newGroup(t, 3, ucp.Config{})
	c := g.members[2].Conn(0)
	require.Same(t, c, g.members[2].Conn(0))
	require.Equal(t, "not connected", c.Path().String())
	require.Zero(t, g.lookups.Load())

	m, err := g.members[2].Allocate(8, ucp.RemoteRead)
	require.NoError(t, err)
	copy(m.Bytes(), "lazy get")
	key, err := c.Share(ctx, m)
	require.NoError(t, err)
	remote, err := g.members[0].Conn(2).Open(ctx, key)
	require.NoError(t, err)
	got := make([]byte, 8)
	require.NoError(t, errors.Join(remote.Get(ctx, got, 0), m.Close()))
	require.Equal(t, "lazy get", string(got))
	require.Empty(t, g.members[1].Conn(0).Path().Transport)
	require.ErrorIs(t, g.members[1].Conn(1).Send(ctx, 1, nil), ucs.ErrInvalid)
	require.ErrorIs(t, g.members[1].Conn(3).Send(ctx, 1, nil), ucs.ErrInvalid)
}

func TestAMeshTriesEachHostAndRetriesABoundedNumberOfTimes(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx, g := testbed.Context(t), newGroup(t, 3, ucp.Config{})
	silent, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	defer func() { require.NoError(t, silent.Close()) }()
	_, wrongMember, _ := strings.Cut(g.addresses[2], "@")
	g.addresses[1] = strings.Replace(g.addresses[1], "@", "@"+silent.Addr().String()+","+wrongMember+",", 1)
	require.NoError(t, g.members[0].Conn(1).Send(ctx, 1, nil))

	rude, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	dials := 0
	hungUp := start(func() error {
		for ; ; dials++ {
			c, err := rude.Accept()
			if err != nil || c.Close() != nil {
				return err
			}
		}
	})
	g.addresses[2] = "secret@" + rude.Addr().String()
	err = g.members[0].Conn(2).Send(ctx, 1, nil)
	require.ErrorIs(t, err, ucs.ErrUnreachable)
	require.ErrorContains(t, err, "rank 2")
	require.NoError(t, rude.Close())
	require.ErrorIs(t, <-hungUp, net.ErrClosed)
	require.Equal(t, 6, dials)
}
